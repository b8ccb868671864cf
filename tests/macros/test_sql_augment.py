"""`slr_augment`, against statsmodels."""

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from references import load_wooldridge


def run_augment(db, frame, arguments):
    db.register("wages", frame.to_arrow())
    return db.sql(f"from slr_augment('wages', {arguments})").pl()


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ("", "wage ~ educ"),
        (", intercept := false, controls := [exper, tenure]", "wage ~ 0 + educ + exper + tenure"),
        (
            ", controls := [exper], absorb := numdep, weights := w, log := 'y'",
            "np.log(wage) ~ educ + exper + C(numdep)",
        ),
    ],
)
def test_fitted_values_and_residuals_equal_statsmodels(db, options, formula):
    frame = load_wooldridge("wage1").with_columns(w=1 + pl.col("tenure") % 3)
    result = run_augment(db, frame, f"wage, educ, female{options}")
    assert result.columns == [*frame.columns, "fitted", "residual"]
    assert result.select(frame.columns).equals(frame)
    for rows in result.partition_by("female"):
        weights = rows["w"].to_numpy() if "weights" in options else 1.0
        expected = smf.wls(formula, rows.to_pandas(), weights=weights).fit()
        np.testing.assert_allclose(rows["fitted"], expected.fittedvalues, atol=1e-10)
        np.testing.assert_allclose(rows["residual"], expected.resid, atol=1e-10)


def test_dropped_rows_and_groups_without_a_slope_are_null(db):
    frame = pl.DataFrame(
        dict(
            g=[None] * 7 + ["constant"] * 3,
            x=[1, 2, 3, 4, 5, None, 6, 1, 1, 1],
            y=[2, 4, 5, 4, 5, 9, np.nan, 1, 2, 3],
        ),
        strict=False,
    )
    result = run_augment(db, frame, "y, x, g")
    assert result["fitted"].to_list() == pytest.approx([2.8, 3.4, 4, 4.6, 5.2, *[None] * 5])
    assert result["residual"].to_list() == pytest.approx([-0.8, 0.6, 1, -0.6, -0.2, *[None] * 5])


def test_a_quoted_column_raises(db):
    with pytest.raises(duckdb.InvalidInputException, match="without single quotes"):
        run_augment(db, load_wooldridge("wage1"), "wage, educ, 'female'")
