"""Small inputs that break regression tools, through every interface."""

import datetime as dt
import math
from decimal import Decimal

import duckdb
import polars as pl
import pytest
from references import approx

import slopewise as sw
from slopewise.model.result_schema import RESULT_COLUMNS, RESULT_SCHEMA

B = dict(
    n=5,
    df=3,
    slope=0.6,
    intercept=2.2,
    r2=0.6,
    slope_se=0.2828427125,
    intercept_se=0.9380831520,
    slope_p=0.1240270627,
    status="ok",
)
COUNTS = {"n", "n_dropped", "df", "status"}
MEANS = {"x_mean", "y_mean"}
LINE = {"intercept", "slope", "x_sd"}
FIT = {"r2", "adj_r2", "sigma", "ss_total", "ss_explained", "ss_residual"}
REFUSED = (sw.SlopewiseError, duckdb.Error)


def assert_row(row, rel=1e-9, **expected):
    for name, value in expected.items():
        assert row[name] == (value if isinstance(value, str | None) else approx(value, rel)), name


def get_non_null_columns(row):
    assert all(math.isfinite(v) for v in row.values() if isinstance(v, float))
    return {name for name, value in row.items() if value is not None}


def append_rows(frame, **columns):
    return pl.concat([frame, pl.DataFrame(columns, strict=False)], how="diagonal_relaxed")


def test_columns_follow_the_glossary(anywhere, b):
    types = {"count": pl.Int64, "number": pl.Float64, "text": pl.String}
    table = anywhere.table(b)
    assert list(table.schema.items()) == [
        (entry.name, types[entry.kind]) for entry in RESULT_SCHEMA
    ]
    assert_row(table.row(0, named=True), **B)


def test_unusable_rows_are_counted(anywhere, b):
    x = [100.0, None, 6, 7, 1e101, -math.inf]
    y = [None, 50.0, math.nan, math.inf, 1, 1]
    assert_row(anywhere.row(append_rows(b, x=x, y=y)), **B, n_dropped=6)


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("options", [{}, {"se": "hc1"}], ids=str)
def test_a_group_without_y(anywhere, b, size, options):
    frame = append_rows(b.with_columns(g=1), g=[2] * size, x=range(size))
    good, empty = anywhere.table(frame, by="g", **options).drop("g").to_dicts()
    assert_row(good, slope=0.6, status="ok")
    assert_row(empty, n=0, n_dropped=size, df=0, status="too_few_rows")
    assert get_non_null_columns(empty) == COUNTS


@pytest.mark.parametrize("options", [{}, {"se": "hc3"}], ids=str)
def test_no_rows(anywhere, b, options):
    assert anywhere.table(b.with_columns(g=1).clear(), by="g", **options).height == 0


def test_one_and_two_points(anywhere):
    frame = pl.DataFrame({"g": [1, 2, 2, 3, 3], "x": [1, 1, 2, 4, 4], "y": [3, 3, 5, 1, 2]})
    one, two, upright = anywhere.table(frame, by="g").drop("g").to_dicts()
    assert {one["status"], two["status"], upright["status"]} == {"too_few_rows"}
    assert get_non_null_columns(one) == get_non_null_columns(upright) == COUNTS | MEANS
    assert get_non_null_columns(two) == COUNTS | MEANS | LINE
    assert_row(two, slope=2, intercept=1, df=0)


@pytest.mark.parametrize("x", [[0.1] * 245, [0.1 + 0.2, 0.3] * 9, [0] * 5, [Decimal("0.1")] * 245])
def test_constant_x(anywhere, x):
    row = anywhere.row(pl.DataFrame({"x": x, "y": range(len(x))}))
    assert (row["status"], get_non_null_columns(row)) == ("constant_x", COUNTS | MEANS)


def test_constant_y(anywhere):
    row = anywhere.row(pl.DataFrame({"x": range(1_700_000_000, 1_700_000_300), "y": 7e13 + 1}))
    assert (row["status"], row["slope"]) == ("constant_y", 0.0)
    assert_row(row, 1e-14, intercept=7e13 + 1)
    assert get_non_null_columns(row) == COUNTS | MEANS | LINE | FIT - {"r2", "adj_r2"}


@pytest.mark.parametrize("step", [1, 0.1])
@pytest.mark.parametrize("options", [{}, {"se": "hc3"}], ids=str)
def test_perfect_fit(anywhere, step, options):
    frame = pl.DataFrame({"x": [1, 2, 3, 4], "y": [step * i for i in range(4)]})
    row = anywhere.row(frame, **options)
    assert_row(row, slope=step, r2=1, sigma=0, status="perfect_fit")
    assert get_non_null_columns(row) == COUNTS | MEANS | LINE | FIT


def test_constant_x_through_the_origin(anywhere, b):
    row = anywhere.row(b.with_columns(x=2), intercept=False)
    assert_row(row, slope=2, df=4, intercept=None, x_sd=0, status="ok")
    assert anywhere.row(b.with_columns(x=0), intercept=False)["status"] == "constant_x"


def test_the_constant_alone(anywhere, b):
    row = anywhere.row(b, x=None)
    assert_row(
        row, intercept=4, intercept_se=math.sqrt(0.3), df=4, slope=None, x_mean=None, status="ok"
    )


START = dt.datetime(2024, 3, 8, 12)  # the clocks change in many zones within the five days


@pytest.mark.parametrize(
    ("values", "dtype", "slope"),
    [
        ([50_000 * i for i in range(1, 6)], pl.Int32, 1.2e-5),
        ([Decimal(i) / 10 for i in range(1, 6)], pl.Decimal(9, 1), 6),
        ([1e6 + i for i in range(1, 6)], pl.Float32, 0.6),
        ([25 * i for i in range(1, 6)], pl.Int8, 0.024),
        ([START.date() + dt.timedelta(i) for i in range(5)], pl.Date, 0.6),
        ([START + dt.timedelta(i) for i in range(5)], pl.Datetime("ms"), 0.6),
        ([START + dt.timedelta(i) for i in range(5)], pl.Datetime("ns"), 0.6),
        ([START + dt.timedelta(i) for i in range(5)], pl.Datetime("us", "UTC"), 0.6),
        ([dt.timedelta(hours=12 * i) for i in range(5)], pl.Duration("us"), 1.2),
    ],
    ids=lambda value: str(value) if isinstance(value, pl.DataType | type) else "",
)
def test_types_of_x(anywhere, b, values, dtype, slope):
    row = anywhere.row(b.with_columns(x=pl.Series(values, dtype=dtype)))
    assert_row(row, slope=slope, r2=0.6, slope_p=B["slope_p"])


def test_dates_count_from_1970_in_any_unit(anywhere, b):
    dated = b.with_columns(pl.col("x").cast(pl.Int32).cast(pl.Date))
    assert_row(anywhere.row(dated), **B)
    assert_row(anywhere.row(dated, per="year"), slope=0.6 * 365.25, intercept=2.2)


def test_booleans(anywhere, b):
    assert_row(anywhere.row(b.with_columns(pl.col("x") > 2)), slope=14 / 3 - 3, intercept=3)


def test_integers_that_floats_cannot_hold(anywhere, b):
    row = anywhere.row(b.with_columns(pl.col("x").cast(pl.Int64) * 100 + 1_700_000_000_000_000_000))
    if anywhere.is_facade:
        assert_row(row, slope=0.006, slope_p=B["slope_p"])
    else:
        assert row["slope"] is None and row["status"] in ("constant_x", "imprecise")


@pytest.mark.parametrize(("x", "y"), [(1e99, 1e99), (1e-99, 1e99), (1e-170, 1), (1, 1e-170)])
@pytest.mark.parametrize("options", [{}, {"se": "hc0"}], ids=str)
def test_extreme_sizes_give_a_right_statistic_or_none(anywhere, b, x, y, options):
    row = anywhere.row(b.with_columns(pl.col("x") * x, pl.col("y") * y), **options)
    expected = dict(slope=0.6 * y / x, slope_se=(0.1854724 if options else 0.2828427) * y / x)
    assert_row(
        row, 1e-6, **{name: expected[name] for name in get_non_null_columns(row) & set(expected)}
    )
    assert row["status"] in (("ok",) if x == y else ("imprecise", "no_inference"))


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}, {"weights": "w"}], ids=str)
def test_a_null_key_is_a_group(anywhere, b, options):
    frame = pl.concat([b.with_columns(g=pl.lit(g, pl.String), w=2) for g in ("a", None)])
    table = anywhere.table(frame, by="g", **options)
    assert table["g"].to_list() == [None, "a"]
    assert table["slope_se"].to_list() == approx(
        [0.2394438 if "se" in options else 0.2828427] * 2, 1e-6
    )


@pytest.mark.parametrize(
    ("y", "x"),
    [
        ("*", "^a$"),
        ("a.b", "pay [MXN]"),
        ('it\'s "q"', "`t`"),
        ("x", "y"),
        ("s", "raw_y"),
        ("n", "se"),
    ],
)
def test_names_are_literal(anywhere, b, y, x):
    assert_row(anywhere.row(pl.DataFrame({y: b["y"], x: b["x"], "a": 0}), y, x), **B)


@pytest.mark.parametrize(
    ("se", "error"),
    [("hc0", 0.1854724), ("hc1", 0.2394438), ("hc2", 0.2797958), ("hc3", 0.4297603)],
)
def test_robust_errors(anywhere, b, se, error):
    lever = pl.DataFrame({"x": [0.0, 0, 0, 1], "y": [1.0, 2, 3, 9], "g": 2})
    good, levered = anywhere.table(
        pl.concat([b.with_columns(g=1), lever]), by="g", se=se
    ).to_dicts()
    assert_row(good, 1e-6, slope_se=error, status="ok")
    assert_row(levered, slope=7, slope_se=None, intercept_p=None, status="no_inference")


def test_clusters(anywhere, b):
    frame = append_rows(
        b.with_columns(c=pl.Series(list("aabbc"))), x=[6.0, 7], y=[None, 1.0], c=["d", None]
    )
    assert_row(
        anywhere.row(frame, cluster="c", se="cr1"), 1e-6, slope_se=0.1743560, df=2, n_dropped=2
    )
    assert_row(
        anywhere.row(b.with_columns(c=1), cluster="c"), slope=0.6, df=0, status="no_inference"
    )


def test_clusters_whose_residuals_cancel(anywhere):
    frame = pl.DataFrame({"x": [0, 0, 0, 1, 1, 1], "y": [0.1, 0.7, 0.3, 1.9, 1.3, 1.2]})
    assert_row(
        anywhere.row(frame.with_columns(c="x"), cluster="c"), slope=1.1, status="no_inference"
    )


def test_weights(anywhere, b):
    row = anywhere.row(b.with_columns(pl.col("y") + 100, w="x"), weights="w")
    assert_row(row, 1e-6, slope=3 / 7, r2=0.4464286)
    frame = append_rows(b.with_columns(w=1.0), x=[9.0, 9], y=[99.0, 99], w=[0.0, None])
    assert_row(anywhere.row(frame, weights="w"), **B, n_dropped=2)
    constant = pl.DataFrame({"x": 0.1, "y": range(245), "w": [i / 7 + 1 for i in range(245)]})
    assert anywhere.row(constant, weights="w")["status"] == "constant_x"
    with pytest.raises(REFUSED, match="negative"):
        anywhere.row(b.with_columns(w=pl.col("x") - 2), weights="w")


def test_logs(anywhere, b):
    assert_row(
        anywhere.row(append_rows(b, x=[0.0], y=[3.0]), log="x"), 1e-7, slope=1.6763037, n_dropped=1
    )
    row = anywhere.row(append_rows(b, x=[6.0], y=[0.0]), log="y")
    assert (row["status"], row["n"], get_non_null_columns(row)) == ("nonpositive_y", 6, COUNTS)
    assert anywhere.row(append_rows(b, x=[None], y=[0.0]), log="y")["status"] == "ok"


def test_mistakes_are_named(anywhere, b):
    with pytest.raises((*REFUSED, pl.exceptions.ColumnNotFoundError), match="agee"):
        anywhere.row(b, x="agee")
    with pytest.raises(REFUSED, match=r"(?s)label.*contrast"):
        anywhere.row(b.with_columns(label=pl.col("x").cast(pl.String)), x="label")
    with pytest.raises(REFUSED, match="both"):
        anywhere.row(b, log="yes")
    with pytest.raises(REFUSED, match="level"):
        anywhere.row(b, level=95)


def test_the_glossary_has_no_repeats():
    assert len(set(RESULT_COLUMNS)) == len(RESULT_COLUMNS) == 26
