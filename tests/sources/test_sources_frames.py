"""pandas frames, Arrow data and DuckDB relations as sources, and their errors."""

import traceback
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from lakes import B, assert_fits, make_sales, write_parquet

import slopewise as sw
from slopewise.engines.duckdb import DuckRows
from slopewise.engines.polars import PolarsRows
from slopewise.sources.frames import EngineSource

HC1 = 0.2394438


@pytest.fixture
def frame():
    return B.to_pandas()


def connect(**config):
    return duckdb.connect(config={"autoinstall_known_extensions": False, **config})


def test_bins_keep_their_order_and_their_labels(frame):
    frame["bin"] = pd.cut(frame["x"] ** 2, [0, 5, 10, 30])
    labels = ["(0, 5]", "(5, 10]", "(10, 30]"]
    for data in (frame, frame.astype({"bin": "interval"})):
        fit = sw.fit(data, "y", "x", "bin")
        assert fit.table["bin"].to_list() == labels
        assert fit.predict(data)["predicted"].to_list() == pytest.approx([2, 4, None, 4, 5])
    assert labels[2] in str(fit.summary())


@pytest.mark.parametrize("kind", ["pandas", "parquet", "arrow", "polars"])
def test_periods_are_their_first_days(frame, tmp_path, kind):
    frame["day"] = pd.period_range("2020-01-01", periods=5, freq="D")
    frame["quarter"] = pd.PeriodIndex(["2020Q1"] * 3 + ["2020Q4", None], freq="Q-MAR")
    frame.to_parquet(path := tmp_path / "a.parquet")
    data = dict(pandas=frame, parquet=path, arrow=pa.table(frame), polars=pl.read_parquet(path))[
        kind
    ]
    quarters = sw.fit(data, "y", "x", "quarter").table["quarter"]
    assert quarters.to_list() == [None, date(2019, 4, 1), date(2020, 1, 1)]
    predicted = sw.fit(data, "y", "day").predict(frame)["predicted"]
    assert predicted.to_list() == pytest.approx([2.8, 3.4, 4, 4.6, 5.2])


def test_the_index_holds_columns_too(frame):
    indexed = frame.assign(g="a").set_index(["g", "x"])
    fit = sw.fit(indexed, "y", "x", "g")
    assert_fits(fit.table, B.with_columns(g=pl.lit("a")))
    assert fit.augment().collect().columns[:3] == ["g", "x", "y"]
    assert fit.predict(indexed)["predicted"][0] == pytest.approx(2.8)


def test_the_type_of_an_unused_column_is_ignored(frame):
    frame["mixed"] = [1, "a", None, 2.5, date(2024, 1, 1)]
    frame["project"] = [object(), 2**70, 1j, {}, []]
    frame["at"] = pd.to_datetime(["2024-01-01 00:00+05:30"] * 5)
    frame["complex"] = 1j
    fit = sw.fit(frame, "y", "x", where="x > 0")
    assert fit.augment().collect()["mixed"].to_list() == ["1", "a", None, "2.5", "2024-01-01"]
    assert fit.predict(frame)["predicted"][0] == pytest.approx(2.8)
    with pytest.raises(sw.SlopewiseError, match="'mixed' mixes types"):
        sw.fit(frame, "y", "x", "mixed")
    with pytest.raises(sw.SlopewiseError, match="did you mean 'mixed'"):
        sw.fit(frame, "y", "x", "mixd")


@pytest.mark.parametrize("wrap", [pa.table, lambda t: pyarrow.dataset.dataset(pa.table(t))])
def test_arrow_types_that_polars_lacks(wrap):
    unsupported = dict(
        at=pa.array([0] * 5, pa.timestamp("us", "+05:30")),
        span=pa.array([(1, 2, 3)] * 5, pa.month_day_nano_interval()),
        wide=pa.array([Decimal(1)] * 5, pa.decimal256(50, 0)),
    )
    fit = sw.fit(wrap(B.to_dict(as_series=False) | unsupported), "y", "x", "at")
    assert fit.table["at"].item() == datetime(1970, 1, 1, tzinfo=UTC)
    assert fit.augment().collect()["fitted"][0] == pytest.approx(2.8)


@pytest.mark.parametrize("levels", [[2, 1], [True, False], [date(2024, 1, 2), date(2024, 1, 1)]])
def test_an_ordered_category_of_any_type_keeps_its_order(levels):
    first, second = levels
    categories = pd.Categorical([second, second, first, first], levels, ordered=True)
    data = pd.DataFrame({"k": categories, "y": [1.0, 3, 4, 6]})
    assert sw.contrast(data, "y", "k").table["difference"].item() == pytest.approx(-3)
    assert sw.contrast(data, "y", "k", reference=second).table["difference"].item() == 3
    fit = sw.fit(data, "y", None, "k")
    assert fit.table["intercept"].to_list() == [5, 2]
    assert fit.augment().collect()["fitted"].to_list() == [2, 2, 5, 5]
    assert fit.predict(data)["predicted"].to_list() == [2, 2, 5, 5]
    assert sw.fit(data, "y", None, "k", where=pl.col("k") == first).table["n"].item() == 2


def test_an_ordered_category_orders_the_rows_and_is_still_a_number(frame):
    order = [3, 1, 5, 2, 4]
    ranked = frame.assign(t=pd.Categorical(order, order, ordered=True)).iloc[[2, 0, 4, 1, 3]]
    # The residuals are -0.8, 0.6, 1, -0.6 and -0.2.
    watson = sw.fit(ranked, "y", "x", order_by="t").diagnose()["durbin_watson"].item()
    assert watson == pytest.approx(4.84 / 2.4)
    assert sw.fit(ranked, "y", "t").table["slope"].item() == pytest.approx(0.3)


@pytest.mark.parametrize("config", [{}, {"enable_external_access": False}], ids=str)
def test_later_passes_in_any_duckdb_database(config):
    keys = """['it''s "a", {b}', 'NULL', null, ' \\', ''][range + 1] as g"""
    with connect(**config) as connection:
        connection.execute(
            f"""create table groups as select unnest([1, 2, 3, 4, 5]) as x,
            unnest([2, 4, 5, 4, 5]) as y, {keys}, now() as t, 1.10 as d from range(5)"""
        )
        fit = sw.fit(connection.table("groups"), "y", "x", ["g", "t", "d"], se="hc1")
        assert fit.table["slope_se"].to_list() == pytest.approx([HC1] * 5)
        assert fit.augment().collect()["residual"].abs().max() == pytest.approx(1)
        assert fit.predict(connection.table("groups"))["predicted"].min() == pytest.approx(2.8)


def test_duckdb_types_that_polars_lacks():
    unsupported = (
        """*, interval 1 day as "a day", [interval 1 day] as days, union_value(a := 1) as either"""
    )
    with connect() as connection:
        relation = connection.from_arrow(B.to_arrow()).project(unsupported)
        fit = sw.fit(relation, "y", "x")
        assert fit.augment().collect()["fitted"][0] == pytest.approx(2.8)
        assert fit.predict(relation)["predicted"][0] == pytest.approx(2.8)


def test_a_filter_that_fails_in_duckdb():
    with connect() as connection:
        relation = connection.from_arrow(make_sales(1).to_arrow())
        with pytest.raises(sw.SlopewiseError, match="Could not convert string 'a'"):
            sw.fit(relation, "y", "x", where="g::int > 0")


def test_keyboard_interrupt_in_duckdb(monkeypatch):
    def raise_interrupt(_):
        raise RuntimeError("Query interrupted")  # as DuckDB 1.4 to 2.0 answer the signal

    monkeypatch.setattr(DuckRows, "collect", raise_interrupt)
    with connect() as connection, pytest.raises(KeyboardInterrupt):
        sw.fit(connection.from_arrow(B.to_arrow()), "y", "x")


@pytest.mark.parametrize("suffix", [None, "parquet", "csv"])
def test_an_internal_error_keeps_its_traceback(tmp_path, monkeypatch, suffix):
    def faulty_join(rows, *_, **__):
        return rows.with_columns(slope=pl.col("no_such_field")).collect()

    data = B
    if suffix:
        getattr(B, f"write_{suffix}")(data := tmp_path / f"b.{suffix}")
    monkeypatch.setattr(PolarsRows, "join", faulty_join)
    with pytest.raises(pl.exceptions.ColumnNotFoundError) as caught:
        sw.fit(data, "y", "x", se="hc1")
    text = "".join(traceback.format_exception(caught.value))
    assert "faulty_join" in text and "bug in slopewise" in text


def test_a_failing_expression_is_a_user_error():
    with pytest.raises(sw.SlopewiseError, match=r"cannot compute .* conversion"):
        sw.fit(make_sales(1), "y", pl.col("g").cast(pl.Float64))


HOURS = pl.datetime_range(datetime(2024, 1, 1), datetime(2024, 1, 2, 23), "1h", eager=True)


@pytest.mark.parametrize(
    ("where", "n"),
    [
        ("t < DATE '2024-01-02'", 24),
        ("'2024-01-02' > t and y > 0", 24),
        ("t >= TIMESTAMP '2024-01-02 20:00:00'", 4),
        ("t between '2024-01-01 10:00' and DATE '2024-01-02'", 15),
        ("t in ('2024-01-01 10:00', '2024-01-02')", 2),
        ("t < DATE '2024-01-01' + interval '1 day'", 24),
        (pl.col("t") < date(2024, 1, 2), 24),
        (pl.col("t") < pl.datetime(2024, 1, 1, 3), 3),
        (pl.col("t").is_between(datetime(2024, 1, 1, 3), date(2024, 1, 2), "left"), 21),
        (pl.col("t").is_in([datetime(2024, 1, 1, 3)]), 1),
        (pl.col("t") < pl.col("t").max(), 47),
        ("t <= t::date", 2),
        ("t::date = '2024-01-02'", 24),
        ("t::date < '2024-01-02' and t::time < TIME '03:00:00'", 3),
        (pl.all_horizontal(pl.col("t") < date(2024, 1, 2), pl.col("y") < float("inf")), 24),
        ((pl.col("t") < date(2024, 1, 2)) & (pl.col("y") < float("inf")), 24),
        (~((pl.col("t") < date(2024, 1, 2)) | pl.col("y").map_batches(pl.Series.is_nan, bool)), 24),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_naive_time_takes_the_zone_of_the_column(tmp_path, where, n, zone):
    rows = pl.DataFrame({"t": HOURS.dt.replace_time_zone(zone), "y": 1.0})
    for data in (rows, write_parquet(tmp_path / "a.parquet", rows)):
        assert sw.fit(data, "y", None, where=where).table["n"].item() == n


@pytest.mark.parametrize(
    "where",
    [
        "t < '2024-01-01 00:00:00Z'",
        "t < TIMESTAMP '2024-01-01 02:00:00+02:00'",
        pl.col("t") < datetime(2024, 1, 1, tzinfo=UTC),
    ],
    ids=str,
)
def test_a_time_with_a_zone_is_that_instant(where):
    rows = pl.DataFrame({"t": HOURS.dt.replace_time_zone("Asia/Tokyo"), "y": 1.0})
    assert sw.fit(rows, "y", None, where=where).table["n"].item() == 9


def test_an_unsupported_offset_is_never_read_as_utc(tmp_path):
    rows = pd.DataFrame({"t": pd.date_range("2024", periods=48, freq="h", tz="-03:30"), "y": 1.0})
    rows.to_parquet(path := tmp_path / "a.parquet")
    for data in (rows, pa.table(rows), path):
        assert sw.fit(data, "y", None, where="t < '2024-01-02 00:00-03:30'").table["n"].item() == 24
        with pytest.raises(sw.SlopewiseError, match="write the offset"):
            sw.fit(data, "y", None, where="t < '2024-01-02'")


def test_an_ordered_category_keeps_its_order_in_arrow_and_parquet(frame, tmp_path):
    levels = ["low", "mid", "high"]
    frame["c"] = pd.Categorical(["high", "low", "low", "mid", "high"], levels, ordered=True)
    (lake := tmp_path / "lake").mkdir()
    frame[:1].to_parquet(lake / "0.parquet")
    frame[1:].to_parquet(lake / "1.parquet")
    model = dict(y="y", x=None, by="c", where="c >= 'mid'")
    fits = [sw.fit(data, **model) for data in (pa.table(frame), lake)]
    for fit in [*fits, sw.refresh(tmp_path / "state", lake, **model)]:
        assert fit.table.select("c", "n").rows() == [("mid", 1), ("high", 2)]
    frame.assign(c=pd.Categorical(["top"] * 5, ordered=True)).to_parquet(lake / "2.parquet")
    for fit in (sw.fit(lake, "y", None, "c"), sw.refresh(tmp_path / "other", lake, "y", None, "c")):
        assert dict(fit.table.select("c", "n").rows()) == dict(low=2, mid=1, high=2, top=5)


def test_predict_at_a_dict_of_periods(frame):
    frame["q"] = pd.period_range("2024Q1", periods=5, freq="Q")
    fit = sw.fit(frame, "y", "q")
    assert fit.predict({"q": frame["q"]}).equals(fit.predict(frame[["q"]]))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("(1::uhugeint << 127)", 2**127),
        ("timetz '01:00:00+02'", "01:00:00+02"),
        ("'01'::bit", "01"),
    ],
)
def test_duckdb_keys_that_arrow_would_change(key, value):
    with connect() as connection:
        rows = connection.from_arrow(B.to_arrow()).project(f"*, {key} as k")
        table = sw.fit(rows, "y", "x", "k", se="hc1").table
    assert table["k"].item() == value
    assert table["slope_se"].item() == pytest.approx(
        sw.fit(B, "y", "x", se="hc1").table["slope_se"][0]
    )


def test_a_day_with_a_nonexistent_midnight():
    start, end = (datetime(2023, 9, 3, hour, tzinfo=UTC) for hour in (2, 6))
    times = pl.datetime_range(start, end, "1h", eager=True).dt.convert_time_zone("America/Santiago")
    rows = pl.DataFrame({"t": times, "y": 1.0})
    assert sw.fit(rows, "y", None, where="t >= '2023-09-03'").table["n"].item() == 3
    with pytest.raises(sw.SlopewiseError, match="'soon'; write it as"):
        sw.fit(rows, "y", None, where="t >= 'soon'")


def test_the_zone_etc_zulu_is_an_ordinary_zone(tmp_path):
    rows = pl.DataFrame({"t": HOURS.dt.replace_time_zone("Etc/Zulu"), "y": 1.0})
    for data in (
        rows,
        rows.to_arrow(),
        rows.to_pandas(),
        write_parquet(tmp_path / "a.parquet", rows),
    ):
        assert sw.fit(data, "y", None, where="t < '2024-01-02'").table["n"].item() == 24


@pytest.mark.parametrize(
    "values",
    [
        pa.array([[1], [1], [2, 3], [2, 3], None], pa.list_view(pa.int64())),
        pa.array([[1], [1], [2, 3], [2, 3], None], pa.large_list_view(pa.int64())),
        pa.RunEndEncodedArray.from_arrays([2, 4, 5], [1, 2, None]),
    ],
    ids=lambda values: str(values.type)[:15],
)
def test_arrow_layouts_that_polars_lacks(values):
    table = B.to_arrow().append_column("k", values)
    for data in (table, pyarrow.dataset.dataset(table)):
        assert sw.fit(data, "y", "x", "k").table["n"].to_list() == [1, 2, 2]
        assert sw.fit(data, "y", "x").augment().collect()["k"].to_list() == values.to_pylist()


@pytest.mark.parametrize(
    "key",
    [
        "to_months(12 * g + 1)",
        "[to_years(1), to_days(360)][g + 1]",
        "[union_value(a := 1)::union(a int, b text), union_value(b := '1')][g + 1]",
        "{member: union_value(a := g)}",
        "to_json({id: g})",
        "['infinity', '2024-01-01'][g + 1]::timestamp_s",
        "[['a', 'A'], ['b', 'B']][g + 1][x::int % 2 + 1] collate nocase",
    ],
)
def test_duckdb_keys_identify_the_same_groups_in_every_pass(key):
    rows = pl.concat([B.with_columns(g=0), B.with_columns(g=1)])
    with connect() as connection:
        relation = connection.from_arrow(rows.to_arrow()).project(f"*, {key} as k")
        fit = sw.fit(relation, "y", "x", "k", se="hc1")
        assert fit.table["slope_se"].to_list() == pytest.approx([HC1] * 2)
        assert fit.augment().collect()["fitted"].to_list() == pytest.approx(
            [2.8, 3.4, 4, 4.6, 5.2] * 2
        )
        absorbed = sw.fit(relation.project("*, x % 2 as f"), "y", "x", "k", absorb="f")
        assert absorbed.table["n"].to_list() == [5, 5]


@pytest.mark.skipif(duckdb.__version__ < "2", reason="the type is new in DuckDB 2")
def test_duckdb_nanosecond_timestamps_with_a_zone():
    time = "(timestamp '2024-01-01' + to_days(x::int))::timestamptz_ns as t"
    with connect() as connection:
        relation = connection.from_arrow(B.to_arrow()).project(f"y, {time}")
        table = sw.fit(relation, "y", "t", se="hc1").table
    assert table.select("slope", "slope_se").row(0) == pytest.approx((0.6, HC1))


@pytest.mark.parametrize("read_only", [True, False])
def test_a_duckdb_database_is_left_unchanged(tmp_path, read_only):
    with duckdb.connect(path := tmp_path / "data.db") as connection:
        connection.from_arrow(B.to_arrow()).create("b")
    with duckdb.connect(path, read_only=read_only) as connection:
        connection.begin()
        fit = sw.fit(connection.table("b"), "y", "x", se="hc1")
        assert fit.table["slope_se"].item() == pytest.approx(HC1)
        assert fit.augment().collect().height == 5
        assert connection.sql("from duckdb_views() where not internal").fetchall() == []


def test_duckdb_counts_rows_in_64_bits():
    with connect() as connection:
        rows = DuckRows(connection.from_arrow(B.to_arrow())).aggregate([], {}, moments=["x", "y"])
        assert rows.collect().schema["n"] == pl.Int64


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128, pl.Float16, pl.Categorical], ids=str)
def test_keys_of_large_files_in_types_that_duckdb_lacks(monkeypatch, tmp_path, dtype):
    monkeypatch.setattr(PolarsRows, "_has_many_groups", lambda *_: True)
    rows = B.lazy().with_columns(k=pl.lit("7").cast(dtype)).with_columns(s=pl.struct("k"))
    for key in ("k", "s"):
        table = sw.fit(EngineSource(PolarsRows(rows, large=True)), "y", "x", key, se="hc1").table
        assert table["slope_se"].item() == pytest.approx(HC1)
        assert table.schema[key] == rows.collect_schema()[key]
