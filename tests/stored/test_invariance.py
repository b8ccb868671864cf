"""Stored moments give what `fit` gives: for each model, and whatever becomes of the files."""

from datetime import date, datetime
from functools import partial

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from polars.testing import assert_frame_equal

import slopewise as sw

MODELS = [
    dict(),
    dict(controls=["z", (pl.col("z") ** 2)]),
    dict(absorb="unit"),
    dict(cluster="firm"),
    dict(absorb="unit", cluster="unit", weights="w"),
    dict(controls="z", absorb="unit", cluster="firm", weights="w"),
    dict(controls="z", cluster="g", log="y"),
    dict(absorb=["unit", "firm"], controls="z"),
    dict(absorb=["unit", "firm"], cluster="firm", weights="w"),
    dict(absorb=pl.col("unit") // 2, cluster="unit"),
]


def make_panel(seed, n=150):
    """Synthetic rows with a null in every column, and a singleton unit."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(10, 3, (2, n))
    columns = dict(x=x, z=z, y=40 + 0.5 * x - z + rng.normal(size=n), w=rng.uniform(0.5, 2, n))
    columns |= {name: rng.integers(0, k, n) for name, k in dict(g=2, h=2, unit=7, firm=5).items()}
    columns["unit"][-1] = 100 + seed
    return pl.DataFrame(
        pl.Series(name, values).scatter(i, None) for i, (name, values) in enumerate(columns.items())
    )


def assert_tables_equal(actual, expected):
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=1e-12)


@pytest.mark.parametrize("model", MODELS)
def test_added_saved_and_rolled_up(tmp_path, model):
    rows, path = make_panel(1), tmp_path / "s.parquet"
    compute_moments = partial(sw.moments, y="y", x="x", by=["h", "g"], **model)
    (compute_moments(rows[:0]) + compute_moments(rows[:1]) + compute_moments(rows[1:70])).save(path)
    (sw.load(path) + compute_moments(rows[70:])).save(path)
    state = sw.load(path)
    assert_tables_equal(
        state.table.select(pl.nth(range(5))), compute_moments(rows).table.select(pl.nth(range(5)))
    )
    for by in (["h", "g"], "g", None):
        options = dict(level=0.9, intercept="absorb" in model or by != "g")
        expected = sw.fit(rows, "y", "x", by, **model, **options)
        assert_tables_equal(state.rollup(by).fit(**options).table, expected.table)
    assert_tables_equal(
        compute_moments(rows[:0], by=None).fit().table, sw.fit(rows[:0], "y", "x", **model).table
    )


@pytest.mark.parametrize("model", [MODELS[i] for i in (2, 3, 5, 7)])
def test_a_loaded_state_predicts(tmp_path, model):
    sw.moments(rows := make_panel(2), "y", "x", "g", **model).save(path := tmp_path / "s.parquet")
    expected = sw.fit(rows, "y", "x", "g", **model).predict(rows[:20])
    assert expected["predicted"].count() > 10
    assert_tables_equal(sw.load(path).fit().predict(rows[:20]), expected)


@pytest.mark.parametrize("block", [1, 7])
def test_merging_in_blocks(monkeypatch, block):
    monkeypatch.setattr("slopewise.stored.state._BLOCK_ROWS", block)
    rows, model = make_panel(5), dict(y="y", x="x", by="g", controls="z", cluster="firm")
    total = sum(sw.moments(subset, **model) for subset in rows.iter_slices(50))
    assert_tables_equal(total.fit().table, sw.fit(rows, **model).table)


def test_against_statsmodels():
    rows = make_panel(3).drop_nulls()
    compute_moments = partial(sw.moments, y="y", x="x", controls="z", cluster="firm", weights="w")
    row = (
        (compute_moments(rows[:50]) + compute_moments(rows[50:]))
        .fit(se="cr1")
        .table.row(0, named=True)
    )
    expected = smf.wls("y ~ x + z", rows.to_pandas(), weights=rows["w"].to_numpy()).fit(
        cov_type="cluster", cov_kwds=dict(groups=rows["firm"].to_numpy())
    )
    actual = [row["slope"], row["slope_se"], row["controls"][0]["se"]]
    assert actual == pytest.approx([expected.params["x"], *expected.bse[["x", "z"]]], 1e-9)


@pytest.mark.parametrize("engine", ["duckdb", pytest.param("spark", marks=pytest.mark.spark)])
def test_moments_from_other_engines(request, tmp_path, engine):
    rows, model = make_panel(4).cast({"unit": pl.Int16, "firm": pl.String}), MODELS[5]
    if engine == "spark":
        subset = request.getfixturevalue("spark").createDataFrame(rows[:70].to_arrow())
    else:
        subset = request.getfixturevalue("db").from_arrow(rows[:70].to_arrow())
    sw.moments(subset, "y", "x", "g", **model).save(path := tmp_path / "s.parquet")
    total = sw.load(path) + sw.moments(rows[70:], "y", "x", "g", **model)
    assert_tables_equal(total.fit().table, sw.fit(rows, "y", "x", "g", **model).table)


@pytest.mark.parametrize("option", ["controls", "absorb", "cluster"])
def test_sql_cannot_take_them_for_a_simple_regression(tmp_path, db, option):
    sw.moments(make_panel(1), "y", "x", **{option: "unit"}).save(path := tmp_path / "s.parquet")
    for call in ("slr_merge(moments)", "slr_from_moments(moments)"):
        with pytest.raises(duckdb.BinderException, match=r"s[xy]{2}"):
            db.sql(f"select {call} from '{path}'").fetchall()


def build_recodings(name):
    key = pl.col(name)
    plain = [key, key.cast(pl.Int16), key.cast(pl.Float64), key.cast(pl.UInt64), key + 0.5]
    unusual = [
        key + 2**60,
        pl.lit(None),
        pl.lit(None, pl.Float64),
        key.cast(pl.String).str.zfill(2),
    ]
    unusual += [
        date(2025, 1, 1) + pl.duration(days=key),
        datetime(2025, 1, 1) + pl.duration(hours=key),
    ]
    return [value.alias(name) for value in (*plain, *plain, *unusual)]


def try_fit(fit, *arguments, **options):
    try:
        return fit(*arguments, **options).table
    except sw.SlopewiseError:
        return None


REFRESH_MODELS = [
    *(MODELS[i] for i in (0, 4, 5)),
    dict(by=pl.col("g").cast(pl.String), where="unit > 0", cluster="firm"),
]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("seed", range(len(REFRESH_MODELS)))
def test_refresh_follows_fit(tmp_path, suffix, seed):
    rng, model = (
        np.random.default_rng(seed),
        {"by": "g"} | REFRESH_MODELS[seed % len(REFRESH_MODELS)],
    )
    (lake := tmp_path / "lake").mkdir()
    fitted, latest = 0, lake
    for night in range(10):
        path = lake / f"{rng.integers(4)}.{suffix}"
        if len(files := sorted(lake.iterdir())) > 1 and rng.random() < 0.3:
            files[rng.integers(len(files))].unlink()
        else:
            rows, latest = make_panel(night), path
            if rng.random() < 0.6:
                choices = build_recodings(rng.choice(["g", "g", "unit", "firm"]))
                rows = rows.with_columns(choices[rng.integers(len(choices))])
            getattr(rows, f"write_{suffix}")(path)
        expected = try_fit(sw.fit, lake, "y", "x", **model)
        actual = try_fit(sw.refresh, tmp_path / "state.parquet", lake, "y", "x", **model)
        if expected is None:
            assert actual is None
            latest.unlink(missing_ok=True)
        else:
            assert_tables_equal(actual, expected)
            fitted += 1
    assert fitted >= 4
