"""The `log` option in stored moments and predictions, and moments that version 0.2 stored."""

import duckdb
import numpy as np
import pytest
from references import approx

import slopewise as sw

# The column type and values that slr_moments of version 0.2.0 gives for x = 1, 2, 3; y = 2, 4, 5.
VERSION_0_2_TYPE = (
    "struct(n bigint, n_dropped bigint, n_nonpositive bigint, weight double, x_mean double, "
    "y_mean double, sxx double, sxy double, syy double)"
)
VERSION_0_2_VALUES = "(3, 0, 0, 3.0, 2.0, 3.6666666666666665, 2.0, 3.0, 4.666666666666667)"
NEW_MOMENTS = "select slr_moments(y, x{}) as m from (values (4, 4), (5, 5)) as points(x, y)"
PRICES, UNITS = [1, 2, 4, 8], [100, 52, 24, 13]


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        sw.register(connection)
        connection.execute(f"""
            create table sales as select unnest({PRICES}) as price, unnest({UNITS}) as units;
            create table old_moments (m {VERSION_0_2_TYPE});
            insert into old_moments values ({VERSION_0_2_VALUES});
            create table log_fits as select slr_fit(units, price, log := 'both') as fit from sales;
            create table log_moments as
                select slr_moments(units, price, log := 'both') as m from sales;
        """)
        yield connection


def fit_merged(connection, parts):
    query = (
        f"select f.slope, f.slope_se from (select slr_from_moments(slr_merge(m)) f from {parts})"
    )
    return connection.sql(query).fetchall()[0]


@pytest.mark.parametrize(("first", "second"), [(None, "y"), ("x", "y"), ("both", None)])
@pytest.mark.parametrize("result", ["slr_merge(m).n", "slr_from_moments(slr_merge(m)).slope"])
def test_merging_different_scales_raises(connection, first, second, result):
    parts = [NEW_MOMENTS.format(f", log := {log!r}" if log else "") for log in (first, second)]
    merged_once = f"select slr_merge(m) as m from ({parts[0]} union all from old_moments)"
    with pytest.raises(duckdb.Error, match="same log option"):
        connection.sql(f"select {result} from ({merged_once} union all {parts[1]})").fetchall()


def test_version_0_2_moments_merge_alone_and_with_new_ones(connection):
    assert fit_merged(connection, "old_moments") == approx((1.5, 0.2886751346))
    mixed = f"(from old_moments union all {NEW_MOMENTS.format('')})"
    assert fit_merged(connection, mixed) == approx((0.6, 0.2828427125))


def test_a_version_0_2_table_accepts_new_moments(connection):
    connection.execute("create table appended as from old_moments")
    connection.execute(f"insert into appended {NEW_MOMENTS.format('')}")
    assert fit_merged(connection, "appended") == approx((0.6, 0.2828427125))


@pytest.mark.parametrize(
    "fits",
    [
        "(select slr_fit(units, price, log := 'both') as fit from sales)",
        "(select unnest(slr_fit(units, price, log := 'both')) from sales) as fit",
        "log_fits",
        "(select slr_from_moments(slr_merge(m)) as fit from log_moments)",
        "slr_by('sales', units, price, 1, log := 'both') as fit",
        "(from slr_rolling('sales', units, price, 1, price, 4, log := 'both') where n = 4) as fit",
    ],
)
def test_a_prediction_after_a_log_fit_needs_the_scale_confirmed(connection, fits):
    with pytest.raises(duckdb.InvalidInputException, match="fitted_scale := true"):
        connection.sql(f"select slr_predict(fit, 4).predicted from {fits}").fetchall()
    query = f"select slr_predict(fit, ln(4), fitted_scale := true).predicted from {fits}"
    expected = np.polyval(np.polyfit(np.log(PRICES), np.log(UNITS), 1), np.log(4))
    assert connection.sql(query).fetchall() == [approx((expected,))]


def test_linear_moments_predict_without_confirmation(connection):
    for moments in ("old_moments", f"({NEW_MOMENTS.format('')} union all from old_moments)"):
        query = f"select slr_predict(slr_from_moments(slr_merge(m)), 0).predicted from {moments}"
        assert connection.sql(query).fetchall()[0] in (approx((2 / 3,)), approx((2.2,)))
