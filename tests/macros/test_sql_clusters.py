"""Clustered standard errors and Welch's test in the table macros."""

import numpy as np
import polars as pl
import pytest
from references import PANEL, approx, load_wooldridge
from scipy import stats


def fetch_row(db, frame, call):
    db.register("clustered", frame.to_arrow())
    return db.sql(f"from {call.format(source=repr('clustered'))}").pl().row(0, named=True)


def compute_jackknife_se(frame, regressors):
    """The first regressor's CR3 standard error, by refitting without each cluster."""

    def fit_slope(rows):
        design = rows.select(*regressors, constant=1.0).to_numpy()
        return np.linalg.lstsq(design, rows["wage"].to_numpy())[0][0]

    clusters = frame["numdep"].unique()
    slopes = np.array([fit_slope(frame.filter(pl.col("numdep") != g)) for g in clusters])
    n, k, count = frame.height, len(regressors) + 1, len(clusters)
    factor = count / (count - 1) * (n - 1) / (n - k)
    return np.sqrt(factor * np.sum((slopes - fit_slope(frame)) ** 2))


@pytest.mark.parametrize(
    ("call", "regressors"),
    [
        ("slr_by({source}, wage, educ, 1", ["educ"]),
        ("slr_by({source}, wage, educ, 1, controls := [exper]", ["educ", "exper"]),
        ("slr_contrast({source}, wage, female, 1", ["female"]),
    ],
)
def test_the_default_is_the_cluster_jackknife(db, call, regressors):
    frame = load_wooldridge("wage1")
    row = fetch_row(db, frame, call + ", cluster := numdep)")
    assert row.get("slope_se", row.get("se")) == approx(compute_jackknife_se(frame, regressors))


def test_cr1(db, b):
    frame = b.with_columns(c=pl.Series(list("aabbc")))
    row = fetch_row(db, frame, "slr_by({source}, y, x, 1, cluster := c, se := 'cr1')")
    assert (row["slope_se"], row["df"]) == (approx(0.1743560, 1e-6), 2)


@pytest.mark.parametrize("se", ["cr1", "cr3"])
@pytest.mark.parametrize(
    "call",
    [
        "slr_by({source}, y, unit = 'a' and t > 2, 1",
        "slr_by({source}, y, unit = 'a' and t > 2, 1, absorb := t",
        "slr_contrast({source}, y, unit = 'a' and t > 2, 1",
    ],
)
def test_one_treated_cluster_has_no_inference(db, call, se):
    row = fetch_row(db, PANEL, call + f", cluster := unit, se := '{se}')")
    assert row["status"] == "no_inference"


def test_hc2_is_welch_s_test(db):
    a, b = [1, 9, 20], [4, 5, 6, 5, 4, 6, 5]
    frame = pl.DataFrame(dict(arm=["a"] * 3 + ["b"] * 7, y=a + b))
    row = fetch_row(db, frame, "slr_contrast({source}, y, arm, 1, se := 'hc2')")
    expected = stats.ttest_ind(b, a, equal_var=False)
    assert (row["df"], row["p"]) == approx((expected.df, expected.pvalue))
    assert (row["low"], row["high"]) == approx(tuple(expected.confidence_interval()))


def test_the_default_reference_ignores_case(db):
    frame = pl.DataFrame(dict(arm=["Treatment", "control"] * 2, y=[5, 1, 7, 3]))
    row = fetch_row(db, frame, "slr_contrast({source}, y, arm, 1)")
    assert (row["reference"], row["difference"]) == ("control", 4)
