"""Real data against statsmodels and published figures, through every interface."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.stats
import statsmodels.stats
from references import approx, assert_matches, fit_ols, load_wooldridge


@pytest.fixture(scope="module")
def wages():
    return load_wooldridge("wage1").select(
        y="wage",
        x="exper",
        g="female",
        w=pl.col("educ") + 1,
        a="tenure",
        b="educ",
        t=pl.int_range(pl.len()).shuffle(1),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"log": "y", "level": 0.9},
        {"log": "x", "level": 0.999},
        {"log": "both", "se": "hc1"},
        {"intercept": False},
        {"intercept": False, "se": "hc3", "weights": "w"},
        {"x": None},
        {"x": None, "se": "hc2"},
        {"x": None, "cluster": "a", "weights": "w"},
        {"se": "hc0"},
        {"weights": "w"},
        {"weights": "w", "se": "hc2"},
        {"cluster": "a"},
        {"cluster": ["a", "b"]},
        {"cluster": "b", "weights": "w", "intercept": False},
        {"se": "hac", "order_by": "t", "lags": 4},
        {"se": "hac", "order_by": "t", "lags": 11, "weights": "w"},
        {"se": "hac", "order_by": "t", "lags": 0, "intercept": False},
    ],
    ids=str,
)
def test_against_statsmodels(anywhere, wages, options):
    terms = ["intercept"] * options.get("intercept", True) + ["slope"] * ("x" not in options)
    table = anywhere.table(wages, by="g", **options)
    assert table["g"].to_list() == [0, 1]
    for row in table.to_dicts():
        result = fit_ols(wages.filter(g=row["g"]), **options)
        assert_matches(row, result, terms, options.get("level", 0.95))


@pytest.mark.parametrize(
    ("data", "y", "x", "log", "statistics"),
    [
        ("ceosal1", "salary", "roe", None, "963.19 18.50 0.013"),
        ("wage1", "wage", "educ", None, "-0.90 0.54 0.165"),
        ("vote1", "voteA", "shareA", None, "26.81 0.46 0.856"),
        ("wage1", "wage", "educ", "y", "0.5838 0.0827 0.1858"),
        ("ceosal1", "salary", "sales", "both", "4.8220 0.2567 0.2108"),
        ("meap93", "math10", "lnchprg", None, "32.14 -0.319 0.171"),
    ],
)
def test_textbook_statistics(anywhere, data, y, x, log, statistics):
    row = anywhere.row(load_wooldridge(data).select(y, x), y, x, **({"log": log} if log else {}))
    for name, printed in zip(("intercept", "slope", "r2"), statistics.split()):
        assert f"{row[name]:.{len(printed.partition('.')[2])}f}" == printed


def test_nist_norris(anywhere):
    path = Path(scipy.stats.__file__).parent / "tests/data/nist_linregress/Norris.dat"
    lines = [line.split() for line in path.read_text().splitlines()]
    certified = {
        words[0]: words[1:] for words in lines if words and words[0] in ("B0", "B1", "R-Squared")
    }
    row = anywhere.row(pl.DataFrame(np.loadtxt(path, skiprows=60), ["y", "x"]))
    statistics = [row[name] for name in ("intercept", "intercept_se", "slope", "slope_se", "r2")]
    assert statistics == approx([float(v) for values in certified.values() for v in values], 1e-9)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 0.02858329),
        ({"cluster": "firm", "se": "cr1"}, 0.05059573),
        ({"cluster": "year", "se": "cr1"}, 0.03338891),
        ({"cluster": ["firm", "year"], "se": "cr1"}, 0.05355802),
    ],
    ids=str,
)
def test_petersens_panel(anywhere, options, error):
    path = Path(statsmodels.stats.__file__).parent / "tests/test_data.txt"
    row = anywhere.row(pl.DataFrame(np.loadtxt(path), ["firm", "year", "x", "y"]), **options)
    assert (row["slope"], row["slope_se"]) == approx((1.03483344, error), 0, 5e-9)
