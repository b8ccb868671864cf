"""The arguments that the macros reject, and the rows that they drop."""

import duckdb
import polars as pl
import pytest
from references import approx, assert_matches, fit_ols

import slopewise as sw

BAD_OPTIONS = [
    ("log := 'Y'", "log must be"),
    ("log := ''", "log must be"),
    ("log := true", "log must be"),
    ("log := 0.9", "log must be"),
    ("intercept := null", "intercept must be"),
    ("intercept := 'maybe'", "intercept must be"),
    ("intercept := 2", "intercept must be"),
    ("level := 95", "level must lie"),
    ("level := 0", "level must lie"),
    ("level := null", "level must lie"),
    ("level := 'nan'::double", "level must lie"),
    ("level := 'high'", "level must lie"),
]


@pytest.fixture(scope="module", autouse=True)
def _positive_table(db):
    # A stored table has statistics, from which the planner proves that no y is 0 or less.
    db.execute(
        "create temp table positive as select range % 2 as g, 'k' || range % 3 as k, "
        "1e0 + range as x, 2e0 + range + range**2 % 7 as y, 1e0 + range % 5 as z from range(24)"
    )
    yield
    db.execute("drop table positive")


def assert_raises(db, query, message):
    with pytest.raises(duckdb.InvalidInputException, match=f"^Invalid Input Error: .*{message}"):
        db.execute(query).fetchall()


@pytest.mark.parametrize(("option", "message"), BAD_OPTIONS)
def test_a_bad_option_is_a_plain_error(db, option, message):
    assert_raises(db, f"select slr_fit(y, x, {option}).n from positive group by g", message)
    assert_raises(db, f"select slr_fit(y, x, {option}) from positive where x < 0", message)
    assert_raises(db, f"select grp from slr_by('positive', y, x, g, {option})", message)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("slr_fit(k, x)", "k is VARCHAR"),
        ("slr_fit(y, 'x')", "without quotes"),
        ("slr_moments(y, x, log := 'Y')", "log must be"),
        ("slr_test(slr_fit(y, x), slope := 'one')", "slope must be"),
        ("slr_predict(slr_fit(y, x), 'one')", "not a number"),
        ("slr_predict(slr_fit(y, null), 1, level := 95)", "level must lie"),
        ("slr_t_crit(95, null)", "level must lie"),
    ],
)
def test_functions_rejects_invalid_arguments(db, call, message):
    assert_raises(db, f"select {call} from positive", message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("y, x, 'g'", "without single quotes"),
        ("y, x, ['g', 'k']", "without single quotes"),
        ("y, x, [k, 'g']", "without single quotes"),
        ("y, x, {g: 'g'}", "without single quotes"),
        ("y, x, {g: abs(g - 1), k: 'k'}", "without single quotes"),
        ("y, x, ('g', 'k')", "without single quotes"),
        ("'y', x, g", "without quotes"),
        ("y, x, g, weights := 'z'", "without quotes"),
        ("y, x, g, cluster := 'k'", "without single quotes"),
        ("y, x, g, cluster := [x, z]", "cluster takes one column.*cluster2"),
        ("y, x, g, cluster := (k, z)", "cluster takes one column"),
        ("y, x, g, cluster := k, cluster2 := {a: x, b: z}", "cluster2 takes one column"),
        ("y, x, g, cluster2 := k", "needs cluster"),
        ("y, x, g, se := 'hac'", "se must be one of classical.*hc3$"),
        ("y, x, g, se := 3", "se must be"),
        ("y, x, g, se := 'cr3'", "needs cluster"),
        ("y, x, g, se := null", "se must be"),
        ("y, x, g, se := 'hc3', cluster := k", "cluster cannot"),
    ],
)
def test_slr_by_rejects_invalid_arguments(db, arguments, message):
    assert_raises(db, f"from slr_by('positive', {arguments})", message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("y, 'k', g", "without single quotes"),
        ("y, null, g", "must be a column"),
        ("y, g, 1, reference := 7", "reference 7"),
        ("y, g, 1, reference := 'low'", "reference low"),
        ("y, g, 1, log := 'x'", "only log"),
        ("y, g, 1, log := 'Y'", "log must be"),
        ("y, g, 1, level := 95", "level must lie"),
    ],
)
def test_slr_contrast_rejects_invalid_arguments(db, arguments, message):
    assert_raises(db, f"from slr_contrast('positive', {arguments})", message)


def test_a_key_may_be_computed_with_text(db):
    key = "{a: replace(k, 'k', 'm'), b: k in ('k0', 'k1'), c: k || ', ' || 'z'}"
    assert db.sql(f"select count(*) from slr_by('positive', y, x, {key})").fetchall() == [(3,)]


@pytest.mark.parametrize("kind", [pl.Float64, pl.Float32])
def test_labels_that_are_not_finite_are_dropped(db, kind):
    frame = db.table("positive").pl()
    nonfinite = pl.col("x").replace_strict(
        [1, 2, 3, 4], [float("nan")] * 2 + [1e999, -1e999], default=pl.col("z")
    )
    frame = frame.with_columns(z=nonfinite.cast(kind))
    db.register("nonfinite", frame.to_arrow())
    row = db.sql("from slr_by('nonfinite', y, x, 1, cluster := z)").pl().row(0, named=True)
    assert row["n_dropped"] == 4
    assert_matches(row, fit_ols(frame[4:], cluster="z"))
    table = db.sql("from slr_contrast('nonfinite', y, z, 1)").pl()
    assert table["category"].to_list() == [2, 3, 4, 5]
    assert table["se"].to_list() == approx(sw.contrast(frame[4:], "y", "z").table["se"].to_list())


@pytest.mark.parametrize(
    "call",
    [
        "slr_by('positive', y, x, columns('^[gk]$'))",
        "slr_by('positive', columns('^[yz]$'), x, g)",
        "slr_by('positive', y, columns('^[xz]$'), g)",
        "slr_by('positive', y, x, 1, controls := [columns('^[gz]$')])",
        "slr_by('positive', y, x, 1, absorb := columns('^[gk]$'))",
        "slr_by('positive', y, x, 1, cluster := columns('^[gk]$'))",
        "slr_by('positive', y, x, 1, weights := columns('^[xz]$'))",
        "slr_contrast('positive', y, columns('^[gk]$'), 1)",
        "slr_rolling('positive', y, x, g, columns('^[xz]$'), 5)",
    ],
)
def test_columns_with_several_matches_raises(db, call):
    assert_raises(db, f"from {call}", r"COLUMNS\(\) matches several")


@pytest.mark.parametrize(
    ("arguments", "equivalent"),
    [
        ("columns('^y$'), x, g", "y, x, g"),
        ("y, x, struct_pack(*columns('^[gk]$'))", "y, x, struct_pack(g, k)"),
        ("y, x, 1, controls := struct_pack(*columns('^[gz]$'))", "y, x, 1, controls := [g, z]"),
    ],
)
def test_unpacked_columns_uses_all_matches(db, arguments, equivalent):
    query = "select n, slope from slr_by('positive', {})"
    expected = db.sql(query.format(equivalent)).fetchall()
    assert db.sql(query.format(arguments)).fetchall() == [approx(row) for row in expected]
