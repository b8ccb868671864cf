"""`slr_by` with controls and fixed effects."""

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from interfaces import format_sql_options
from polars.testing import assert_frame_equal
from references import PANEL, approx

import slopewise as sw


def run_slr_by(db, frame, arguments):
    db.register("panel", frame.to_arrow())
    return db.sql(f"from slr_by('panel', {arguments})").pl()


def build_messy_panel():
    """Synthetic groups of 1 to 80 rows, each of the first few degenerate in a different way."""
    random = np.random.default_rng(0)
    g = np.repeat(np.arange(30), [*[40] * 10, *range(1, 11), *random.integers(11, 80, 10)])
    n = len(g)
    unit = random.integers(0, 14, n)
    a, b, c, e, noise = random.normal(size=(5, n))
    b = np.select([g == 0, g == 1], [0.1, 0.3 * a - 2], b)
    d = np.where(g == 2, np.arange(n) == 90, random.integers(0, 2, n))
    x = np.select([g == 3, g == 4, g == 5], [0.1, 0.7 * a + b, (unit - 6.5) / 10], 5 + a + e)
    x = np.where(g == 7, np.round(x), x)
    y = np.select([g == 6, g == 7], [0.3, 2 * x + 1], 20 + x + a - d + unit / 3 + noise * (1 + d))
    frame = pl.DataFrame(dict(g=g, x=x, y=y, a=a, b=b, c=c, d=d, unit=unit * 1.0))
    frame = frame.with_columns(
        w=np.where(g == 7, 1, random.uniform(0.5, 3, n)),
        region=unit // 3,
        wave=random.integers(0, 6, n),
    )
    missing_values = dict(y=None, a=np.nan, c=np.inf, d=None, unit=np.nan, w=0.0, wave=None)
    return frame.with_columns(
        pl.when(pl.Series(random.random(n) < 0.02)).then(missing).otherwise(name).alias(name)
        for name, missing in missing_values.items()
    ).with_columns(pl.when(pl.col("g") != 8).then("y"), pl.when(pl.col("g") != 29).then("g"))


@pytest.mark.parametrize(
    "options",
    [
        dict(controls=["a", "b", "c", "d"]),
        dict(controls=["a", "b"], intercept=False, se="hc2", log="y", level=0.9),
        dict(controls=["a", "b", "d"], se="hc3", weights="w"),
        dict(controls=["a", "b"], cluster=["region", "wave"]),
        dict(controls=["a", "b"], absorb="unit", se="hc1", weights="w"),
        dict(controls=["a", "d"], absorb="unit", cluster="region"),
        dict(controls=["c"], absorb="unit", cluster=["wave", "unit"], weights="w"),
        dict(absorb="unit"),
        dict(absorb="unit", se="hc3"),
        dict(absorb="unit", cluster="wave"),
    ],
    ids=str,
)
def test_messy_groups_equal_fit(db, options):
    frame = build_messy_panel()
    actual = run_slr_by(db, frame, f"y, x, g{format_sql_options(options)}").rename({"grp": "g"})
    expected = sw.fit(frame, "y", "x", "g", **options).table.drop("controls", strict=False)
    assert expected["status"].n_unique() >= 3
    assert_frame_equal(actual, expected, rel_tol=1e-7, abs_tol=1e-10, check_dtypes=False)


def test_nested_fixed_effects_and_singletons_cost_no_df(db):
    singleton = pl.DataFrame(dict(unit="d", t=1, x=3, y=8, z=0))
    frame = pl.concat([PANEL, singleton], how="vertical_relaxed")
    row = run_slr_by(db, frame, "y, x, 1, absorb := unit, cluster := unit, se := 'cr1'").row(
        0, named=True
    )
    assert (row["slope_se"], row["df"]) == (approx(0.0747466, 1e-6), 2)


@pytest.mark.parametrize(
    "controls", ["z", "[z = 1]", "[date '2020-01-01' + z::int]", "[to_timestamp(z * 864e2)]"]
)
def test_a_control_of_any_type(db, controls):
    row = run_slr_by(db, PANEL, f"y, x, 1, controls := {controls}").row(0, named=True)
    assert (row["slope"], row["slope_se"]) == approx((1.3771626, 0.1356903), 1e-6)


@pytest.fixture
def typed_frames():
    """A synthetic column of each type, and the same values as doubles."""
    numbers = np.random.default_rng(0).integers(1, 400, (10, 40))
    names = ["y", "x", "promo", "float", "cents", "wide", "day", "zoned", "nanos", "wait"]
    doubles = pl.DataFrame(dict(zip(names, numbers * 1.0))).with_columns(
        pl.col("promo") % 2, pl.col("cents") / 100, pl.col("float") / 8
    )
    doubles[3, "day"] = None
    day = pl.col("day", "zoned", "nanos", "wait").cast(pl.Int64)
    frame = doubles.with_columns(day).with_columns(
        pl.col("promo").cast(pl.Boolean),
        pl.col("float").cast(pl.Float32),
        pl.col("cents").cast(pl.Decimal(10, 2)),
        pl.col("wide").cast(pl.Decimal(38, 0)),
        pl.col("day").cast(pl.Date),
        (pl.col("zoned") * 86_400_000_000).cast(pl.Datetime("us", "UTC")),
        pl.col("nanos").cast(pl.Date).cast(pl.Datetime("ns")),
        wait=pl.duration(days="wait"),
    )
    return frame, doubles


@pytest.mark.parametrize(
    "names", [["promo", "float", "cents", "wide"], ["day", "zoned", "nanos", "wait"]], ids=str
)
def test_a_struct_keeps_each_controls_type(db, typed_frames, names):
    frame, doubles = typed_frames
    fields = ", ".join(f'"{name}, as ""is"" (DATE)": "{name}"' for name in names)
    row = run_slr_by(db, frame, f"y, x, 1, controls := {{{fields}}}").row(0, named=True)
    used = doubles.select("y", "x", *names).drop_nulls().to_numpy()
    expected = sm.OLS(used[:, 0], sm.add_constant(used[:, 1:])).fit()
    assert (row["slope"], row["slope_se"]) == approx((expected.params[1], expected.bse[1]))


@pytest.mark.parametrize("controls", ['["float", cents]', "[cents, wide]", "[day, zoned]"])
def test_a_list_that_could_round_a_control_raises(db, typed_frames, controls):
    with pytest.raises(duckdb.InvalidInputException, match=r"would round.*struct_pack"):
        run_slr_by(db, typed_frames[0], f"y, x, 1, controls := {controls}")


def test_a_control_may_be_computed_from_x(db):
    table = run_slr_by(db, PANEL, "y, x, 1, controls := [x * x, greatest(z, x, 4)]")
    controls = [pl.col("x") ** 2, pl.col("x").clip(4)]
    assert table["slope"][0] == approx(sw.fit(PANEL, "y", "x", controls=controls).table["slope"][0])


@pytest.mark.parametrize("options", ["controls := [z]", "absorb := unit"])
def test_a_row_with_controls_or_fixed_effects_does_not_predict(db, options):
    db.register("panel", PANEL.to_arrow())
    query = f"select unnest(slr_predict(f, 3)) from slr_by('panel', y, x, 1, {options}) as f"
    assert db.sql(query).fetchall() == [(None,) * 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("controls := [z, t, t * t, z * t, x * t]", "at most 4"),
        ("controls := [unit]", "not a list of numbers.*absorb"),
        ("controls := ['z', 't']", "without quotes"),
        ("controls := [z / 2, y]", "y is among the controls"),
        ("controls := x", "x is among the controls"),
        ("controls := {z: z, unit: unit}", "not a list of numbers.*absorb"),
        ("controls := {pair: [z, t]}", "not a list of numbers"),
        ("controls := struct_pack(z, y)", "y is among the controls"),
        ("absorb := [t, z]", "absorb takes one column"),
        ("absorb := unit, intercept := null", "intercept must be"),
        ("controls := [z], level := null", "level must lie"),
        ("absorb := 'unit'", "without single quotes"),
        ("absorb := unit, intercept := false", "cannot go with intercept"),
    ],
)
def test_invalid_arguments_raise(db, options, message):
    with pytest.raises(duckdb.InvalidInputException, match=message):
        run_slr_by(db, PANEL, f"y, x, 1, {options}")


def test_x_collinear_at_float_precision(db):
    frame = PANEL.with_columns(x=(31.3 + pl.col("t") / 3 + pl.col("z") / 7).cast(pl.Float32))
    row = run_slr_by(db, frame, "y, x, 1, controls := [t, z]").row(0, named=True)
    assert (row["status"], row["slope"]) == ("collinear_x", None)
