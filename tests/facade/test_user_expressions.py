"""Polars expressions as model columns: evaluated within groups, and without integer overflow."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from references import approx

import slopewise as sw

X, Y = pl.col("x"), pl.col("y")
GROUPS = pl.DataFrame(
    dict(g=list("aaaabbbb"), x=[1, 2, 3, 5, 1, 2, 4, 7], y=[1, 3, 2, 6, 9, 4, 2, 1], t=range(8))
)
BYTES = pl.DataFrame(dict(x=[5, 9, 12, 15, 20, 30], y=[3, 5, 6, 7, 7, 5])).cast({"x": pl.Int8})


def test_a_lag_does_not_cross_groups(tmp_path):
    GROUPS.write_parquet(path := tmp_path / "groups.parquet")
    interleaved = GROUPS.sort(pl.col("t") % 4, "g")
    for data in (GROUPS, interleaved, path, GROUPS.to_pandas()):
        tables = [
            sw.fit(data, "y", X.shift(), "g", se="hc1").table,
            sw.moments(data, "y", X.shift(), "g").fit().table,
            sw.rolling(data, "y", X.shift(), "g", order_by="t"),
        ]
        for table in tables:
            assert table.select("n", "slope").row(-1) == approx((3, -13 / 14))
    augmented = sw.fit(interleaved, "y", X.shift(), "g").augment().collect()
    assert augmented["fitted"].is_null().to_list() == [True] * 2 + [False] * 6


@pytest.mark.parametrize(
    ("option", "expression"),
    [
        ("y", Y.diff()),
        ("x", (X - X.mean()) / X.std()),
        ("weights", X.rank()),
        ("controls", Y.shift()),
        ("absorb", X.median() < X),
        ("cluster", pl.int_range(pl.len()) // 4),
    ],
)
def test_every_column_is_evaluated_within_groups(option, expression):
    random = np.random.default_rng(0)
    frame = pl.DataFrame(dict(g=random.integers(0, 3, 90), y=random.normal(size=90)))
    frame = frame.with_columns(x=pl.col("g") + random.normal(size=90))
    model = dict(y="y", x="x", by="g", where=X.min() < X) | {option: expression.alias("e")}
    precomputed = frame.filter(model["where"]).with_columns(e=expression.over("g"))
    expected = sw.fit(precomputed, **model | {option: "e", "where": None}).table
    assert_frame_equal(sw.fit(frame, **model).table, expected)


def test_keys_and_literal_series_are_evaluated_over_all_rows():
    table = sw.fit(GROUPS, pl.lit(GROUPS["y"]), X - X.min(), X.median() < X).table
    assert table["y_mean"].to_list() == approx([17 / 4, 11 / 4])
    assert sw.fit(GROUPS, "y", X.shift(), pl.lit("all")).table["n"].item() == 7


def test_a_contrast_evaluates_within_groups_and_across_categories():
    table = sw.contrast(GROUPS, Y - Y.mean(), (X.mean() < X).alias("high"), "g").table
    assert table["difference"].to_list() == approx([2, -5])


def fit_everywhere(frame, y, x, **options):
    """The result tables of `fit`, and of eager and lazy `slr`."""
    expression = sw.slr(y, x, **options)
    return [
        sw.fit(frame, y, x, **options).table,
        frame.select(expression).unnest("slr"),
        frame.lazy().group_by(pl.lit(0)).agg(expression).unnest("slr").collect(),
    ]


def test_the_square_of_a_byte():
    for table in fit_everywhere(BYTES, "y", "x", controls=X**2):
        assert table["slope"].item() == approx(0.7727460, 1e-6)
    predicted = sw.fit(BYTES, "y", "x", controls=X**2).predict(BYTES)["predicted"]
    assert predicted.to_list() == approx(
        np.polyval(np.polyfit(BYTES["x"].cast(float), BYTES["y"], 2), BYTES["x"].cast(float))
    )


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.Int16, pl.Int32, pl.UInt32], ids=str)
@pytest.mark.parametrize(
    "expression",
    [
        X**2,
        X**5,
        X * X * X,
        X + X,
        pl.col("z") - X,
        X.diff(),
        X.cum_sum(),
        pl.sum_horizontal("x", "z"),
        (X * X).log() + X.sum() / 1e9,
        (X * X).fill_null(float("inf")).shift(),
        pl.when(X * 2 > X).then(X * 3).otherwise(0),
        pl.sql_expr("x * z + 1"),
        pl.nth(0) * 4,
    ],
    ids=lambda expression: str(expression)[:40],
)
def test_integer_arithmetic_equals_float_arithmetic(dtype, expression):
    largest = pl.select(dtype.max()).item()
    x = [largest, largest // 2, 1, largest - 9, largest // 3, 7]
    frame = pl.DataFrame(
        dict(x=x, z=x[::-1], y=BYTES["y"]), schema_overrides=dict(x=dtype, z=dtype)
    )
    expected = sw.fit(frame.cast(pl.Float64), "y", expression).table["slope"].item()
    for table in fit_everywhere(frame, "y", expression):
        assert table["slope"].item() == approx(expected)


@pytest.mark.parametrize(
    ("values", "expression", "expected"),
    [
        (pl.Series([2**40]), X**2, 2**80),
        (pl.Series([2**40]), -(X * X), -(2**80)),
        (pl.Series([2**40]), 2 ** (X // 2**34), 2**64),
        (pl.Series([3], dtype=pl.UInt64), X - 5, -2),
        (pl.Series([-128], dtype=pl.Int8), X.abs(), 128),
        (pl.Series([datetime(2025, 12, 1, 23)]), X.dt.hour() ** 2 + X.dt.month() * 30, 889),
        (pl.Series([100]), X.cast(pl.Int8) * 2, 200),
        (pl.Series([86_400]), pl.from_epoch(X * 2).dt.day(), 3),
        (pl.Series([4]), (X * 2).map_batches(lambda values: values + 1, pl.Int64), 9),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, pl.Expr) else "",
)
def test_wide_and_derived_integers(values, expression, expected):
    for table in fit_everywhere(pl.DataFrame(dict(x=values.append(values))), expression, None):
        assert table["y_mean"].item() == approx(expected)


def test_keys_and_filters_do_not_overflow():
    table = sw.fit(BYTES, "y", None, X * 100, where="x * x > 127").table
    assert table["x"].to_list() == [1200, 1500, 2000, 3000]
    assert sw.fit(BYTES, "y", None, pl.col("y") // 5 * 5).table.schema["y"] == pl.Int64


@pytest.mark.parametrize(
    "build_square",
    [
        np.square,
        lambda x: np.power(x, 2),
        lambda x: np.multiply(x + 0, x),
        lambda x: x.map_batches(lambda values: values * values),
        lambda x: pl.reduce(lambda a, b: a * b, [x, x]),
    ],
)
def test_a_python_function_of_narrow_integers_names_the_cast(build_square):
    with pytest.raises(sw.SlopewiseError, match=r"overflow Int8; apply .cast\(pl.Int64\)"):
        sw.fit(BYTES, "y", "x", controls=build_square(X))
    with pytest.raises((sw.SlopewiseError, pl.exceptions.ComputeError), match="overflow Int8"):
        BYTES.select(sw.slr("y", "x", controls=build_square(X)))
    for table in fit_everywhere(BYTES, "y", "x", controls=build_square(X.cast(pl.Int64))):
        assert table["slope"].item() == approx(0.7727460, 1e-6)


def test_a_python_function_may_compute_a_key_or_a_float():
    frame = BYTES.cast({"x": pl.Int32})
    table = sw.fit(frame, "y", None, np.sign(X - 13)).table
    assert table.select("x", "n").rows() == [(-1, 3), (1, 3)]
    table = sw.fit(frame, np.sqrt(X * X), None).table
    assert table["y_mean"].item() == approx(91 / 6)
