"""Monte Carlo against theory, and single samples against statsmodels."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import slopewise as sw

REPS = 10_000
TEXTBOOK = dict(n=1_000, reps=REPS, intercept=1, slope=0.5, x=stats.norm(4, 1), seed=1)
# Four standard errors of a share of 0.95.
COVERAGE = pytest.approx(0.95, abs=4 * (0.95 * 0.05 / REPS) ** 0.5)


def row(simulation, term="slope", errors="classical"):
    return simulation.table.row(
        by_predicate=(pl.col("term") == term) & (pl.col("errors") == errors), named=True
    )


def exact_spreads(x, sd):
    weights = np.linalg.pinv(sm.add_constant(x))
    return dict(zip(["intercept", "slope"], np.sqrt(((weights * sd) ** 2).sum(axis=1))))


def test_unbiased_with_the_theoretical_spread():
    simulation = sw.simulate(**TEXTBOOK, error_sd=2)
    for term, sd in exact_spreads(simulation.x, 2).items():
        actual = row(simulation, term)
        assert abs(actual["bias"]) < 4 * sd / REPS**0.5
        assert actual["theory_sd"] == pytest.approx(sd, rel=1e-10)
        assert actual["sd"] == pytest.approx(sd, rel=0.03)
        assert actual["mean_se"] == pytest.approx(sd, rel=0.005)
        assert actual["coverage"] == COVERAGE
    assert simulation.draws["slope"].n_unique() == REPS


def test_an_error_mean_that_moves_with_x_biases_the_slope():
    actual = row(sw.simulate(**TEXTBOOK, error_sd=2, error_mean=lambda x: (x - 4) / 5))
    assert actual["mean"] == pytest.approx(0.7, abs=0.003)
    assert actual["bias"] == pytest.approx(0.2, abs=0.003)
    assert actual["coverage"] < 0.2


def test_only_robust_intervals_cover_when_the_spread_moves_with_x():
    def spread(x):
        return np.sqrt(4 * np.exp(x - 4.5))

    simulation = sw.simulate(**TEXTBOOK, error_sd=spread, se=["classical", "hc3"])
    sd = exact_spreads(simulation.x, spread(simulation.x))["slope"]
    assert abs(row(simulation)["bias"]) < 4 * sd / REPS**0.5
    assert row(simulation)["theory_sd"] == pytest.approx(sd, rel=1e-10)
    assert row(simulation)["coverage"] < 0.9
    assert row(simulation, errors="hc3")["coverage"] == COVERAGE


@pytest.mark.parametrize("se", ["classical", "hc0", "hc1", "hc2", "hc3"])
def test_a_known_sample_matches_statsmodels(se):
    """With no random part, every sample is the one that the errors' mean spells out."""
    x, u = np.random.default_rng(0).exponential(size=(2, 12))
    draws = sw.simulate(x=x, reps=3, intercept=1, slope=2, error_mean=u, error_sd=0, se=se).draws
    kind = "nonrobust" if se == "classical" else se.upper()
    model = sm.OLS(1 + 2 * x + u, sm.add_constant(x)).fit(cov_type=kind, use_t=True)
    expected = {"": model.params, "_se": model.bse, "_p": model.pvalues}
    expected["_low"] = model.conf_int()[:, 0]
    for end, values in expected.items():
        actual = draws.select(f"intercept{end}", f"slope{end}").to_numpy()
        np.testing.assert_allclose(actual, np.tile(values, (3, 1)), rtol=1e-9)


def test_t_statistics_of_tiny_samples_follow_students_t():
    draws = sw.simulate(n=4, reps=20_000, slope=0, seed=2).draws
    assert stats.kstest(draws["slope_t"], stats.t(2).cdf).pvalue > 0.001


def test_a_seed_fixes_the_draws_whatever_the_threads():
    code = (
        "import slopewise as sw;"
        "print(sw.simulate(n=500, reps=3000, se='hc3', seed=7).draws.write_csv(), end='')"
    )
    here = sw.simulate(n=500, reps=3000, se="hc3", seed=7).draws
    for threads in ("1", "3"):
        env = os.environ | {"POLARS_MAX_THREADS": threads}
        there = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert there == here.write_csv()
    assert not sw.simulate(n=500, reps=3000, se="hc3", seed=8).draws.equals(here)


def test_memory_does_not_hold_the_samples():
    tracemalloc.start()
    try:
        simulation = sw.simulate(n=1_000, reps=100_000, seed=0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert simulation.draws.height == 100_000
    assert peak < 800e6 / 4  # all samples at once would take 800 MB


def test_x_from_a_function():
    simulation = sw.simulate(n=30, reps=2, x=lambda random, n: random.uniform(5, 6, n), seed=0)
    assert len(simulation.x) == 30 and 5 < simulation.x.min() < simulation.x.max() < 6


def test_no_noise_is_a_perfect_fit():
    simulation = sw.simulate(x=[1, 2, 3, 4], reps=5, error_sd=0)
    assert simulation.draws["status"].to_list() == ["perfect_fit"] * 5
    assert row(simulation)["coverage"] is None
    assert "mean estimate 1." in " ".join(simulation.plot().title.subtitle)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(n=2), "n=2"),
        (dict(reps=0), "reps=0"),
        (dict(reps=1.5), "reps=1.5"),
        (dict(seed=-1), "seed=-1"),
        (dict(se="hac"), "choose from"),
        (dict(se=[]), "choose from"),
        (dict(level=95), "level=95"),
        (dict(x=[1, 1, 1]), "not all the same"),
        (dict(x=[1, 2, 3], n=4), "shape"),
        (dict(x=[1, 2, None]), "missing"),
        (dict(slope="steep"), "slope must give numbers"),
        (dict(error_sd=lambda x: x), "negative"),
        (dict(error_mean=lambda x: x[:2]), "error_mean has shape"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.simulate(**dict(seed=0) | options)
