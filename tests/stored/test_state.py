"""Moments: adding, rolling up, saving and loading."""

import json
import pickle
from datetime import date
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from lakes import B, assert_fits, make_sales

import slopewise as sw

VERSION_1 = Path(__file__).parent / "data" / "state-v1.parquet"


@pytest.mark.parametrize("seed", range(4))
def test_any_split_in_any_order(seed):
    rng, rows = np.random.default_rng(seed), make_sales(seed, 90)
    cuts = [0, 0, 1, *sorted(rng.integers(1, 90, 5)), 90]
    parts = [sw.moments(rows[a:b], "y", "x", "g") for a, b in zip(cuts, cuts[1:])]  # noqa: RUF007
    rng.shuffle(parts)
    assert_fits((sum(parts[:3]) + sum(parts[3:])).fit().table, rows)


def test_save_replaces_a_state_but_not_data(tmp_path):
    B.write_parquet(source := tmp_path / "data.parquet")
    moments = sw.moments(source, "y", "x")
    with pytest.raises(sw.SlopewiseError, match="not a slopewise state"):
        moments.save(source)
    assert pl.read_parquet(source).equals(B)
    (path := tmp_path / "state.parquet").touch()
    for saved, row_count in ((moments, 5), (moments + moments, 10)):
        saved.save(path)
        assert sw.load(path).fit().table["n"].item() == row_count


def test_rollup():
    rows = make_sales(1, 120).with_columns(h=pl.int_range(pl.len()) % 4)
    state = sw.moments(rows, "y", "x", ["g", "h"])
    for by in ("g", "h", None):
        assert_fits(state.rollup(by).fit().table, rows, by)
    twice = state.rollup("h") + sw.moments(rows, "y", "x", "h")
    assert_fits(twice.fit().table, pl.concat([rows, rows]), "h")
    with pytest.raises(sw.SlopewiseError, match="'y' not found"):
        state.rollup("y")


def test_weights_logs_and_origin_through_a_file(tmp_path):
    rows = make_sales(1).with_columns(w=pl.int_range(1, pl.len() + 1))
    options = dict(log="y", weights="w")
    sw.moments(rows[:25], "y", "x", **options).save(tmp_path / "s.parquet")
    state = sw.load(tmp_path / "s.parquet") + sw.moments(rows[25:], "y", "x", **options)
    y, x, w = (rows[name].to_numpy() for name in "yxw")
    for intercept, design in [(True, sm.add_constant(x)), (False, x)]:
        expected = sm.WLS(np.log(y), design, w).fit()
        row = state.fit(intercept=intercept, level=0.9).table.row(0, named=True)
        actual = [row["slope"], row["slope_low"], row["r2"]]
        low = expected.conf_int(0.1)[-1, 0]
        assert actual == pytest.approx([expected.params[-1], low, expected.rsquared])


def test_single_rows_far_from_zero(tmp_path):
    rows = B.with_columns(x=1_700_000_000_000_000_000 + 100 * pl.col("x"))
    sum(sw.moments(rows[i], "y", "x") for i in range(5)).save(tmp_path / "s.parquet")
    row = sw.load(tmp_path / "s.parquet").fit().table.row(0, named=True)
    assert [row["slope"], row["slope_se"]] == pytest.approx([0.006, 0.002828427125], 1e-9)


def test_a_loaded_state_predicts_for_dates(tmp_path):
    rows = B.with_columns(pl.col("x").cast(pl.Date), moments=pl.lit("a"))
    sw.moments(rows, "y", "x", "moments", per="week").save(tmp_path / "s.parquet")
    fit = sw.load(tmp_path / "s.parquet").fit()
    assert fit.table["slope"].item() == pytest.approx(4.2)
    new = pl.DataFrame({"moments": ["a"], "x": [date(1970, 1, 11)]})
    assert fit.predict(new)["predicted"].item() == pytest.approx(8.2)


def test_keys_of_different_widths():
    def state(key):
        return sw.moments(B.with_columns(g=key), "y", "x", "g")

    numbers = state(pl.lit(1, pl.Int8)) + state(pl.lit(2**40))
    assert numbers.table["g"].to_list() == [1, 2**40]
    times = state(pl.lit(0).cast(pl.Datetime("ms"))) + state(pl.lit(1).cast(pl.Datetime("ns")))
    assert times.table["n"].to_list() == [5, 5]
    with pytest.raises(sw.SlopewiseError, match="'g' is Int64 in one table and String"):
        numbers + state(pl.lit("1"))


@pytest.mark.parametrize("role", ["by", "absorb", "cluster"])
@pytest.mark.parametrize(
    "keys",
    [
        pl.Series([2**60, 2**60 + 1]),
        pl.Series(["0.1", "0.10000000000000000001"]).cast(pl.Decimal(38, 20)),
    ],
)
def test_adding_never_merges_keys(role, keys):
    exact = sw.moments(B[:2].with_columns(k=keys), "y", "x", **{role: "k"})
    rounded = sw.moments(B.with_columns(k=0.5), "y", "x", **{role: "k"})
    for a, b in [(exact, rounded), (rounded, exact)]:
        with pytest.raises(sw.SlopewiseError, match="values that Float64 cannot hold"):
            a + b


def build_is_in(middle):
    return pl.col("x").is_in([*range(100, 150), middle, *range(200, 250)]).cast(pl.Int8) + 1


def divide_by_two(values):
    return values / 2


@pytest.mark.parametrize("role", ["y", "x", "by", "weights", "controls", "absorb", "cluster"])
@pytest.mark.parametrize(
    "make",
    [
        build_is_in,
        lambda digits: (pl.col("x") / 7).round(digits),
        lambda i: pl.col("x").map_batches([np.sqrt, divide_by_two][i - 1], pl.Float64),
    ],
    ids=["list", "option", "function"],
)
def test_expressions_that_have_the_same_text(tmp_path, role, make):
    one, again, other = (sw.moments(B, **{"y": "y", "x": "x", role: make(i)}) for i in (1, 1, 2))
    assert str(make(1)) == str(make(2))
    one.save(tmp_path / "s.parquet")
    for state in (one, sw.load(tmp_path / "s.parquet"), pickle.loads(pickle.dumps(one))):
        assert (state + again).table["n"].sum() == 10
        with pytest.raises(sw.SlopewiseError, match=f"{role}=.* differs in a part"):
            state + again + other


def test_a_loaded_state_does_not_take_an_input_for_its_expression(tmp_path):
    new = pl.DataFrame({"x": [10], "twice": [20]})
    sw.moments(B, "y", (pl.col("x") * 2).alias("twice")).save(path := tmp_path / "s.parquet")
    assert sw.load(path).fit().predict(new)["predicted"].item() == pytest.approx(8.2)
    sw.moments(B, "y", pl.col("x") * 2).save(path)
    with pytest.raises(sw.SlopewiseError, match="not found in the new rows"):
        sw.load(path).fit().predict(new)


def test_moments_have_a_small_api_and_pickle_without_rows(db):
    rows = make_sales(1, 20_000)
    relation = db.from_arrow(rows.to_arrow())
    for data, x in [(rows, "x"), (relation, duckdb.SQLExpression("x + 0"))]:
        state = sw.moments(data, "y", x, "g")
        assert [n for n in dir(state) if n[0] != "_"] == ["fit", "rollup", "save", "table"]
        content = pickle.dumps(state)
        assert len(content) < 10_000
        assert_fits(pickle.loads(content).fit().table, rows)


def test_unsupported_options():
    with pytest.raises(sw.SlopewiseError, match="already taken"):
        sw.moments(B, "y", "x").fit(cluster="x")
    with pytest.raises(sw.SlopewiseError, match=r"another model: log='y', not None"):
        sw.moments(B, "y", "x") + sw.moments(B, "y", "x", log="y")
    with pytest.raises(sw.SlopewiseError, match="se='hc3' cannot be served"):
        sw.moments(B, "y", "x").fit(se="hc3")
    with pytest.raises(sw.SlopewiseError, match="needs the rows"):
        sw.moments(B, "y", "x").fit().diagnose()


def test_sql_reads_a_saved_state(tmp_path, db):
    rows = make_sales(1).with_columns(h=pl.int_range(pl.len()) % 2)
    sw.moments(rows, "y", "x", ["g", "h"]).save(path := tmp_path / "s.parquet")
    merged = f"select g, unnest(slr_from_moments(slr_merge(moments))) from '{path}' group by g"
    assert_fits(db.sql(merged).pl(), rows)
    single = f"select g, unnest(slr_from_moments(moments)) from '{path}' where h = 1"
    assert_fits(db.sql(single).pl(), rows.filter(h=1))


def test_a_version_1_file_still_loads():
    """The file holds x = 1 … 5 and y = 2, 4, 5, 4, 5, under the key "a" and under a null key."""
    rows = pl.concat(B.with_columns(g=pl.lit(g, pl.String)) for g in ("a", None))
    state = sw.load(VERSION_1)
    assert_fits(state.fit().table, rows)
    assert_fits((state + sw.moments(rows, "y", "x", "g")).fit().table, pl.concat([rows, rows]))


def test_files_that_are_not_states(tmp_path):
    header = json.loads(pl.read_parquet_metadata(VERSION_1)["slopewise"]) | {"format": 3}
    path = tmp_path / "s.parquet"
    pl.read_parquet(VERSION_1).write_parquet(path, metadata={"slopewise": json.dumps(header)})
    with pytest.raises(sw.SlopewiseError, match="format 3, from a newer slopewise"):
        sw.load(path)
    B.write_parquet(path)
    for content in (path.read_bytes(), VERSION_1.read_bytes()[:999], b""):
        path.write_bytes(content)
        with pytest.raises(sw.SlopewiseError, match="not a slopewise state"):
            sw.load(path)
