"""The calls that docs/methods.md lists as equivalent give the same estimates."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyfixest as pf
import pytest
import statsmodels.formula.api as smf

import slopewise as sw

TEXT = (Path(__file__).parents[2] / "docs" / "methods.md").read_text("utf-8")
ROWS = [
    [cell.strip(" `").replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
    for line in re.findall(r"(?m)^\| `.*", TEXT.partition("## Equivalent calls")[2])
]
VCOV_ROWS = [row[:3] for row in ROWS if len(row) == 4]
FORMULA_ROWS = [row for row in ROWS if len(row) == 3]


@pytest.fixture(scope="module")
def df():
    random, t = np.random.default_rng(0), np.arange(90)
    x, z, noise = random.normal(size=(3, 90))
    g, h = random.integers(6, size=90), t % 5
    return pd.DataFrame(dict(y=x + z + g / 3 + noise * (1 + abs(x)), x=x, z=z, g=g, h=h, t=t))


def parse_arguments(text, df):
    return eval(f"dict({text})", {"df": df, "pf": pf})


def test_both_tables_are_found():
    assert VCOV_ROWS and FORMULA_ROWS


@pytest.mark.parametrize(("options", "statsmodels_options", "pyfixest_options"), VCOV_ROWS)
def test_standard_errors(df, options, statsmodels_options, pyfixest_options):
    actual = sw.fit(df, "y", "x", **parse_arguments(options, df)).tidy()["se"].to_numpy()
    expected = pf.feols("y ~ x", df, **parse_arguments(pyfixest_options, df)).se()
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
    if statsmodels_options:
        result = smf.ols("y ~ x", df).fit(use_t=True, **parse_arguments(statsmodels_options, df))
        np.testing.assert_allclose(actual, result.bse, rtol=1e-8)


@pytest.mark.parametrize(("options", "statsmodels_formula", "pyfixest_formula"), FORMULA_ROWS)
def test_formulas(df, options, statsmodels_formula, pyfixest_formula):
    table = sw.fit(df, "y", "x", **parse_arguments(options, df)).table
    statsmodels_fit = smf.ols(statsmodels_formula, df).fit()
    pyfixest_fit = pf.feols(pyfixest_formula, df, vcov="iid")
    for estimates, standard_errors in [
        (statsmodels_fit.params, statsmodels_fit.bse),
        (pyfixest_fit.coef(), pyfixest_fit.se()),
    ]:
        np.testing.assert_allclose(table["slope"], estimates.filter(regex=r"\bx$"), rtol=1e-5)
        np.testing.assert_allclose(
            table["slope_se"], standard_errors.filter(regex=r"\bx$"), rtol=1e-5
        )
