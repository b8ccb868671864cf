"""`fit()`, what follows it, and the other calls on a source."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl

from contenders.common import MAX_RUNS, build_column_getter, get_control_names, scan_input


def _open_data(path, keys, kind, extra):
    if kind == "path":
        return path
    if kind == "relation":
        import duckdb

        return duckdb.connect().read_parquet(path)
    if kind == "delta":
        directory = tempfile.mkdtemp(dir=Path(path).parents[1], prefix="scratch")
        scan_input(path).sink_delta(directory)
        return directory
    frame = scan_input(path).select(*keys, "x", "y", *extra).collect()
    return frame.to_pandas() if kind == "pandas" else frame


def prepare_fit(path, keys, kind="path", statistic="slope", controls=0, **options):
    import slopewise as sw

    extra = [options[name] for name in ("shared_effects",) if name in options]
    data, options = (
        _open_data(path, keys, kind, extra),
        options | dict(controls=get_control_names(controls)),
    )
    return lambda: sw.fit(data, "y", "x", keys, **options).table, build_column_getter(statistic)


def prepare_method(path, keys, step, statistic=None, refit=False, **options):
    """One more call on a fit. With `refit`, the fit is timed too."""
    import slopewise as sw

    new = pl.concat(
        [scan_input(path).select(keys).unique().with_columns(x=x) for x in (25, 40, 70)]
    ).collect()
    steps = dict(
        tidy=lambda f: f.tidy(),
        test=lambda f: f.test(slope=1, adjust="bh"),
        predict=lambda f: f.predict(new),
        augment=lambda f: (
            f.augment().select("fitted", "residual", "leverage", "studentized", "cooks_d").collect()
        ),
        diagnose=lambda f: f.diagnose(),
        summary=lambda f: str(f.summary()),
        interpret=lambda f: f.interpret(),
        compare=lambda f: f.compare(),
        shrink=lambda f: f.shrink(),
        pool=lambda f: f.pool(),
        vcov=lambda f: f.vcov(),
        report=lambda f: f.report(Path(tempfile.mkdtemp()) / "report.html"),
    )
    call = steps.get(step) or (lambda f: getattr(f.plot, step)().to_json())
    fitted = sw.fit(path, "y", "x", keys, **options)
    if refit:
        return lambda: call(sw.fit(path, "y", "x", keys, **options)), build_column_getter(statistic)
    # A copy, which has nothing cached.
    return lambda: call(sw.Fit(replace(fitted._estimates))), None


def prepare_contrast(path, keys, plot=False, statistic="se", **options):
    import slopewise as sw

    if plot:
        fitted = sw.contrast(path, "y", "k", keys)
        return lambda: fitted.plot().to_json(), None
    return (
        lambda: sw.contrast(path, "y", "k", keys, **options).table,
        statistic and build_column_getter(statistic),
    )


def prepare_many_categories(path, keys, categories=1_000, clusters=1_000):
    import slopewise as sw

    row = pl.col("t")
    frame = (
        scan_input(path).select("y", k=row.hash(1) % categories, c=row.hash(2) % clusters).collect()
    )
    return lambda: sw.contrast(frame, "y", "k", cluster="c").table, None


def prepare_moments(path, keys):
    import slopewise as sw

    state = Path(tempfile.mkdtemp()) / "state.parquet"

    def run():
        sw.moments(path, "y", "x", [*keys, "k"]).save(state)
        return sw.load(state).rollup(keys).fit().table

    return run, build_column_getter("slope")


def prepare_refresh(path, keys):
    """Each call finds one more file than the state has, the first call being the 100th."""
    import slopewise as sw

    first, *others = sorted(Path(path).parent.iterdir())
    directory = Path(tempfile.mkdtemp(dir=first.parent.parent, prefix="scratch"))
    (lake := directory / "lake").mkdir()
    for file in others:
        (lake / file.name).symlink_to(file)
    sw.refresh(directory / "state.parquet", lake, "y", "x", keys)
    arrivals = [shutil.copy(first, directory / f"new{i}.parquet") for i in range(MAX_RUNS)]

    def run():
        shutil.move(arrivals.pop(), lake)
        return sw.refresh(directory / "state.parquet", lake, "y", "x", keys).table

    return run, build_column_getter("slope")


def prepare_command(path, keys, code=None, verb=("fit", "--x", "x")):
    """A fresh process, from its start to its end."""
    out = str(Path(tempfile.mkdtemp()) / "out.parquet")
    ours = ["-m", "slopewise", *verb, path, "--y", "y", "--by", *keys, "--out", out]
    arguments = ["-c", code.format(path=path, out=out)] if code else ours
    return lambda: subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True
    ), None


def prepare_simulate(path, keys, peer=False):
    import numpy as np
    from scipy import stats

    import slopewise as sw

    x = stats.norm.rvs(4, 1, size=1_000, random_state=0)

    def run_numpy():
        y = 1 + 0.5 * x[:, None] + stats.norm.rvs(0, 2, size=(1_000, 10_000), random_state=1)
        design = np.column_stack([np.ones(1_000), x])
        return np.linalg.solve(design.T @ design, design.T @ y)

    def run_slopewise():
        return sw.simulate(
            n=1_000, reps=10_000, intercept=1, slope=0.5, x=x, error_sd=2, seed=1
        ).table

    return run_numpy if peer else run_slopewise, None
