"""Seeded property tests against exact fractions. They hold the constant of the accuracy bound."""

import datetime as dt
from decimal import Decimal
from functools import cache

import numpy as np
import polars as pl
import pytest
from references import approx, compute_errors, fit_fractions, fit_ols

import slopewise as sw
from slopewise.formulas.precision import ROUNDING


@cache
def make_groups(seed, offsets, residual_scales, count=150):
    """Random groups, with log10 of |mean| / sd and of the residuals' size in the given ranges."""
    random, frames = np.random.default_rng(seed), []
    for g in range(count):
        n = int(random.choice([3, 5, 12, 60, 400]))
        x = random.normal(size=n) if g % 3 else random.lognormal(size=n)
        y = random.choice([-1, 0, 1]) * x + random.normal(size=n) * 10 ** random.uniform(
            *residual_scales
        )
        x, y = (
            (v + v.std() * random.choice([-1, 0, 1]) * 10 ** random.uniform(*offsets))
            * 2.0 ** random.integers(-20, 20)
            for v in (x, y)
        )
        frames.append(pl.DataFrame({"g": g, "x": x, "y": y, "w": random.uniform(0.1, 9, n)}))
    return frames


@cache
def fit_exactly(key, weighted, intercept):
    return [
        fit_fractions(f["x"], f["y"], f["w"].to_list() if weighted else None, intercept)
        for f in make_groups(*key)
    ]


def compare_with_exact(interface, key, **options):
    frames = make_groups(*key)
    table = interface.table(pl.concat(frames), by="g", **options)
    truths = fit_exactly(key, "weights" in options, options.get("intercept", True))
    return [
        (row, compute_errors(row, t), t, f) for row, t, f in zip(table.to_dicts(), truths, frames)
    ]


def compute_offset(frame):
    return max(abs(frame[c].mean()) / frame[c].std(ddof=0) for c in "xy")


OPTIONS = pytest.mark.parametrize("options", [{}, {"intercept": False}, {"weights": "w"}], ids=str)
ORDINARY, ILL_CONDITIONED = (1, (-1, 3), (-1, 1)), (2, (0, 15), (-9, 0))


def test_eleven_digits_on_ordinary_data(one_pass):
    results = [r for r in compare_with_exact(one_pass, ORDINARY) if 1 - r[2]["r2"][0] > 1e-3]
    assert len(results) > 120
    for row, errors, truth, frame in results:
        # Both limits at once, an offset near 1e3 and 1 − R² near 1e-3, leave 10 digits.
        both = compute_offset(frame) / (1 - truth["r2"][0]) > 1e5
        assert row["status"] == "ok" and max(errors.values()) < (1e-10 if both else 1e-11)


@OPTIONS
def test_never_fewer_than_four_digits(one_pass, options):
    # A y within a few roundings of its mean counts as constant, whatever those roundings say.
    results = [
        r
        for r in compare_with_exact(one_pass, ILL_CONDITIONED, **options)
        if r[0]["status"] != "constant_y"
    ]
    assert max(max(errors.values(), default=0) for _, errors, _, _ in results) < 1e-4
    assert {"ok", "no_inference"} <= {row["status"] for row, *_ in results}


def test_the_bound_holds_and_is_not_slack(one_pass):
    ratios = [
        errors["slope"] / (ROUNDING * (np.sqrt(frame.height) + compute_offset(frame)))
        for _, errors, _, frame in compare_with_exact(one_pass, ILL_CONDITIONED)
        if "slope" in errors
    ]
    assert 0.02 < max(ratios) < 1


@OPTIONS
def test_the_facade_gives_nine_digits(facade, options):
    for row, errors, truth, _ in compare_with_exact(facade, (3, (0, 13), (-6, 0)), **options):
        residual_share = truth["sigma"][0] ** 2 * row["df"] / truth["ss_total"][0]
        if residual_share > 1e-12:
            assert row["status"] == "ok"
        # Below that, a residual is within 1e10 roundings of the values that it is taken from.
        assert max(errors.values()) < (1e-9 if residual_share > 1e-12 else 1e-4)


LARGE_OFFSETS = {
    "float": lambda k: float(10**12 + k),
    "integer": lambda k: 9 * 10**18 + k,
    "decimal": lambda k: Decimal(10**17) + Decimal(k) / 1000,
    "datetime": lambda k: dt.datetime(2026, 1, 1) + dt.timedelta(microseconds=k),
}


@pytest.mark.parametrize(
    ("kind", "unit"), [("float", 1), ("integer", 1), ("decimal", 1e-3), ("datetime", 1 / 864e8)]
)
@pytest.mark.parametrize("options", [{"se": "hc3"}, {"cluster": "c", "weights": "w"}], ids=str)
def test_second_passes_far_from_zero(facade, kind, unit, options):
    random = np.random.default_rng(4)
    steps = random.integers(0, 50, 40)
    near = pl.DataFrame(
        {"x": steps, "y": steps + random.normal(size=40), "c": steps % 7, "w": steps % 3 + 0.7}
    )
    far = near.with_columns(x=pl.Series([LARGE_OFFSETS[kind](int(k)) for k in steps]))
    fit, result = facade.fit(far, **options), fit_ols(near, **options)
    row = fit.table.row(0, named=True)
    assert (row["slope"] * unit, row["slope_se"] * unit) == approx(
        (result.params[1], result.bse[1]), 1e-9
    )
    predicted = fit.predict(far)
    interval = result.t_test(result.model.exog).conf_int()
    assert predicted.select("mean_low", "mean_high").to_numpy() == approx(interval, 1e-9, 1e-9)


def test_a_log_far_from_zero_is_not_trusted(facade, b):
    row = facade.row(b.with_columns(pl.col("x") + 1e12), log="x")
    assert (row["slope"], row["status"]) == (None, "imprecise")


def test_ordinary_data_is_read_once():
    reads = []

    def count_batch(batch):
        reads.append(len(batch))
        return batch

    frame = pl.concat(
        [
            *make_groups(1, (-1, 3), (0, 1))[:20],
            pl.DataFrame({"g": 99, "x": 0.1, "y": [1.0, 2, 4], "w": 1.0}),
        ]
    )
    sw.fit(frame.lazy().map_batches(count_batch), "y", "x", by="g").table  # noqa: B018
    assert sum(reads) == frame.height
