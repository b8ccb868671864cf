"""`slr()` in each of Polars' contexts."""

import datetime as dt
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from references import assert_matches, compute_errors, fit_fractions, fit_ols
from scipy import stats

from slopewise import SlopewiseError, slr
from slopewise.expression.finisher import Finisher
from slopewise.numeric import listed_rows, student

CHOICES = pytest.mark.parametrize("options", [{}, {"se": "hc3", "weights": "w"}], ids=str)


@pytest.fixture(scope="module")
def days():
    random = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "day": [dt.date(2024, 1, 1) + dt.timedelta(i) for i in range(28)],
            "g": random.integers(0, 2, 28),
            **{name: random.lognormal(size=28) for name in "xyw"},
        }
    )


@pytest.fixture(params=["eager", "streaming", "in-memory"])
def run(request, days):
    if request.param == "eager":
        return lambda query: query(days).unnest("slr")
    return lambda query: query(days.lazy()).unnest("slr").collect(engine=request.param)


@CHOICES
def test_select(run, days, options):
    (row,) = run(lambda f: f.select(slr("y", "x", **options))).to_dicts()
    assert_matches(row, fit_ols(days, **options))


@CHOICES
def test_over(run, days, options):
    table = run(lambda f: f.with_columns(slr("y", "x", **options).over("g")))
    assert table["day"].equals(days["day"])
    for row in table.to_dicts():
        assert_matches(row, fit_ols(days.filter(g=row["g"]), **options))


@CHOICES
def test_group_by_dynamic(run, days, options):
    table = run(lambda f: f.group_by_dynamic("day", every="1w").agg(slr("y", "x", **options)))
    assert table.height == 4
    for week, row in enumerate(table.to_dicts()):
        assert_matches(row, fit_ols(days.slice(7 * week, 7), **options))


@CHOICES
def test_rolling(run, days, options):
    table = run(lambda f: f.rolling("day", period="9d").agg(slr("y", "x", **options)))
    assert table["status"].to_list()[:2] == ["too_few_rows"] * 2
    for start, row in enumerate(table.slice(8).to_dicts()):
        assert_matches(row, fit_ols(days.slice(start, 9), **options))


def test_expressions_and_the_key_as_inputs(run, days):
    fit = slr(pl.col("y") * 2, pl.col("x") - pl.col("g"))
    for row in run(lambda f: f.group_by("g").agg(fit)).to_dicts():
        group = days.filter(g=row["g"])
        assert_matches(row, fit_ols(group.with_columns(pl.col("y") * 2, pl.col("x") - row["g"])))


@pytest.fixture
def summaries(monkeypatch):
    """What Polars hands to the formulas, batch by batch."""
    seen, sums = [], Finisher._compute_sums
    monkeypatch.setattr(
        Finisher,
        "_compute_sums",
        lambda self, summary: seen.append(summary) or sums(self, summary),
    )
    return seen


def test_only_an_eager_call_lists_the_rows(days, summaries):
    """This fails if Polars changes how it plans an eager call. The results would stay right."""
    fit = slr("y", "x")

    def inner(batch):
        return days.lazy().select(fit).collect()["slr"].struct.field("slope")

    days.group_by("g").agg(fit)
    days.select(fit)
    days.lazy().group_by("g").agg(fit).collect(engine="in-memory")
    days.select(pl.col("x").map_batches(inner, pl.Float64))
    days.rolling("day", period="9d").agg(fit)
    days.group_by_dynamic("day", every="1w").agg(fit)
    days.select(fit.rolling("day", period="9d"))
    days.with_columns(slope=fit.struct.field("slope").rolling("day", period="9d"))
    days.select(fit.rolling("day", period=period) for period in ["9d"])
    assert ["y" in summary for summary in summaries] == [True] * 2 + [False] * 7


STREAM = """
import sys
import numpy as np, polars as pl
from polars.io.plugins import register_io_source
from slopewise import slr

def peak():
    return int(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1]) / 1024

def fit(batches, **options):
    def source(*_):
        # Each batch has memory of its own, so whatever holds the rows must grow.
        return (rows.with_columns(pl.col("x", "y", "z") + i) for i in range(batches))

    frame = register_io_source(source, schema=rows.schema)
    query = frame.group_by("g").agg(slr("y", "x", **options))
    assert query.collect().unnest("slr")["n"].sum() == batches * rows.height

random = np.random.default_rng(0)
rows = pl.DataFrame(dict(zip("xyz", 1 + random.random((3, 50_000))), g=np.arange(50_000) % 100))
for options in ({"log": "both"}, {"controls": "z"}, {"weights": "z"}):
    fit(20, **options)
    before = peak()
    fit(200, **options)
    print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_lazy_fit_does_not_hold_the_rows():
    """Ten times the rows are 140 MB more of x and y. With weights they are held, and it shows."""
    settings = os.environ | {"POLARS_MAX_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", STREAM], capture_output=True, text=True, env=settings
    )
    assert not done.returncode, done.stderr
    plain, with_controls, weighted = map(float, done.stdout.split())
    assert max(plain, with_controls) < 60 < weighted


@pytest.fixture(scope="module")
def mixed():
    """Groups of 0 to 700 usable rows, with every kind of value that is left out."""
    random = np.random.default_rng(2)
    g = random.permutation(np.repeat(np.arange(9), [700, 1, 2, 3, 130, 60, 60, 5, 300]))
    x, z, noise = random.lognormal(size=(3, len(g)))
    y = x + z + noise
    x[::31], y[::37], z[::41] = np.nan, np.inf, -1e101
    frame = pl.DataFrame(dict(g=g, x=x, y=y, z=z, w=noise, k=random.integers(-9, 99, len(g))))
    return frame.with_columns(
        pl.when(pl.col("g") != 7, pl.col("k") % 17 > 0).then("y"),
        pl.when(pl.col("g") == 5).then(0.1).otherwise("x").alias("x"),
        pl.when(pl.col("k") % 19 > 0).then("k"),
    )


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(listed_rows, "_BLOCK_ROWS", 128)
    monkeypatch.setattr(listed_rows, "_MIN_MATRIX_VARIABLES", 2)
    monkeypatch.setattr(listed_rows, "_MIN_MATRIX_ROWS", 30)


K = pl.col("k")
TYPES = [pl.Int8, pl.Int128, pl.Float32, pl.Decimal(9, 2), pl.Date, pl.Duration("ms"), pl.Boolean]


@pytest.mark.parametrize(
    "fit",
    [
        slr("y", "x"),
        slr("y", None),
        slr("k", "k2", log="both"),
        slr("y", "x", controls=["z", "k"], intercept=False),
        slr("y", "x", controls=["z", "k", "w", pl.lit(1), K.mean()]),
        slr("y", pl.lit(None)),
        slr(pl.col("y").filter(K > 5), pl.col("x").filter(K > 5)),
        *(slr("y", K.cast(dtype)) for dtype in TYPES),
    ],
)
def test_both_plans_give_the_same_rows(mixed, small_blocks, fit):
    frame = mixed.with_columns(k2=K * K - 30)
    queries = [
        lambda f: f.group_by("g").agg(fit).sort("g"),
        lambda f: f.select(fit),
        lambda f: f.select(fit.over("g")),
        lambda f: f.head(0).select(fit),
        lambda f: f.head(0).group_by("g").agg(fit),
        lambda f: (
            f.head(99).with_row_index().select(fit.rolling("index", period="30i", offset="9i"))
        ),
    ]
    for query in queries:
        eager, lazy = query(frame), query(frame.lazy()).collect()
        assert_frame_equal(eager.unnest("slr"), lazy.unnest("slr"), rel_tol=1e-7, abs_tol=1e-10)


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"weights": "w", "se": "hc3"}], ids=str)
def test_groups_longer_than_a_block(mixed, small_blocks, options):
    table = mixed.group_by("g").agg(slr("y", "x", **options)).unnest("slr")
    usable = mixed.filter(pl.col("x").is_finite(), pl.col("y").is_finite())
    for row in table.filter(pl.col("g").is_in([0, 4, 6, 8])).to_dicts():
        assert_matches(row, fit_ols(usable.filter(g=row["g"]), **options))


@pytest.mark.parametrize("block", [128, 700])
def test_pieces_of_a_group_keep_one_pass_accuracy(monkeypatch, block):
    monkeypatch.setattr(listed_rows, "_BLOCK_ROWS", block)
    x, noise = np.random.default_rng(3).normal(size=(2, 1_000))
    frame = pl.DataFrame(dict(x=1e9 + x, y=x + noise, flat=0.1))
    row = frame.select(slr("y", "x")).item()
    errors = compute_errors(row, fit_fractions(frame["x"], frame["y"]))
    assert len(errors) == 9 and max(errors.values()) < 1e-6
    assert frame.select(slr("y", "flat")).item()["status"] == "constant_x"


@CHOICES
def test_no_rows_and_no_usable_rows(run, options):
    fit = slr("y", "x", controls="g", log="y", **options)
    for rows, dropped in ((lambda f: f.head(0), 0), (lambda f: f.with_columns(x=np.nan), 28)):
        (row,) = run(lambda f, rows=rows: rows(f).select(fit)).to_dicts()
        assert (row["n"], row["n_dropped"], row["status"]) == (0, dropped, "too_few_rows")
    assert run(lambda f: f.head(0).group_by("g").agg(fit)).is_empty()


def test_options_that_an_expression_cannot_serve(days):
    with pytest.raises(SlopewiseError, match="order_by"):
        slr("y", "x", se="hac")
    with pytest.raises(SlopewiseError, match="per='week' needs a date"):
        days.select(slr("y", "x", per="week"))
    with pytest.raises(SlopewiseError, match="nothing to fit"):
        slr("y", None, intercept=False)


def test_heavy_packages_load_on_first_use():
    code = "import sys; from slopewise import slr, fit; print(*sorted(sys.modules))"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "polars" in loaded.stdout.split()
    assert not {"scipy", "altair", "duckdb", "pandas", "pyarrow"} & set(loaded.stdout.split())


def test_tabled_p_values_match_scipy():
    random = np.random.default_rng(1)
    t = np.concatenate(
        [random.normal(0, 4, 20_000), np.geomspace(1e-4, 1e160, 20_000), [0, np.nan]]
    )
    for choices in ([1], [248], [0, 1, 2, 3, 7, 30, 1e4, 1e9], np.arange(1, 160)):
        df = random.choice(choices, len(t)).astype(float)
        with np.errstate(all="ignore"):
            p = student.t_p(t, df)
        np.testing.assert_allclose(p, 2 * stats.t.sf(np.abs(t), df), rtol=5e-11, atol=1e-300)
        np.testing.assert_allclose(student.t_crit(0.9, df), stats.t.ppf(0.95, df), rtol=1e-13)
