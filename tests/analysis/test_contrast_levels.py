"""A contrast's robust F test and its lifts hold their levels. Each group is one seeded draw."""

import numpy as np
import polars as pl
import pytest

import slopewise as sw

DRAWS = 1_000


def simulate_trials(sizes, *, sd=1.0, rows=1, clusters=None, effect=0.0):
    """Each category has some units of some rows. Clusters are those units, or span categories."""
    random = np.random.default_rng(7)
    category = np.repeat(np.arange(len(sizes)), sizes)
    index = np.concatenate([np.arange(size) for size in sizes])
    unit = np.repeat(np.arange(len(category)), rows)
    k, shape = category[unit], (DRAWS, len(unit))
    y = random.normal(size=shape)
    if clusters:
        y += random.normal(size=(DRAWS, len(category)))[:, unit]
    y *= np.broadcast_to(sd, len(sizes))[k]
    if clusters == "span":
        y += random.normal(size=(DRAWS, max(sizes)))[:, index[unit]]
    columns = dict(
        g=np.arange(DRAWS)[:, None],
        y=y + effect * (k % 2),
        k=k,
        c=index[unit] if clusters == "span" else unit,
        index=index[unit],
        d=random.integers(0, 25, shape),
        e=random.integers(0, 3, shape),
        z=random.normal(size=shape),
        w=random.uniform(0.2, 2, shape),
    )
    return pl.DataFrame({name: np.broadcast_to(v, shape).ravel() for name, v in columns.items()})


def compute_rejection_rate(data, options):
    p = sw.contrast(data, "y", "k", "g", **options).anova["p"]
    assert p.count() == DRAWS
    print(f"\nanova {options}: {(p < 0.05).mean():.1%}", end=" ")
    return (p < 0.05).mean()


HC1, BY_C = {"se": "hc1"}, {"cluster": "c"}
UNEQUAL = dict(sizes=[4, 8, 16, 32], sd=[4, 3, 2, 1])
SPANNING = dict(sizes=[8] * 10, clusters="span")
NESTED = dict(sizes=[5] * 10, rows=2, clusters="nested")
LEVELS = [
    (dict(sizes=[5] * 10), {"se": "hc0"}),
    (dict(sizes=[5] + [50] * 9, sd=[3] + [1] * 9), HC1),
    (UNEQUAL, HC1 | {"absorb": ["index", "e"]}),
    (dict(sizes=[5] * 200), HC1),
    (UNEQUAL, HC1),
    (UNEQUAL, HC1 | {"weights": "w"}),
    (UNEQUAL, HC1 | {"controls": "z", "absorb": "e"}),
    (dict(sizes=[20] * 4, sd=[3, 1, 1, 1]), HC1 | {"absorb": ["d", "e"]}),
    (NESTED, BY_C),
    (dict(sizes=[4, 12], sd=[3, 1], rows=3, clusters="nested"), BY_C | {"controls": "z"}),
    (SPANNING, BY_C),
    (dict(sizes=[6] * 50, clusters="span"), BY_C),
    (dict(sizes=[8] * 4, rows=2, clusters="span"), BY_C | {"absorb": "c", "controls": "z"}),
    (dict(sizes=[20] * 3, rows=2, clusters="nested"), {"cluster": ["c", "d"]}),
]


@pytest.mark.parametrize(("design", "options"), LEVELS, ids=lambda value: str(value)[-50:])
def test_the_robust_anova_has_its_nominal_size(design, options):
    assert 0.015 <= compute_rejection_rate(simulate_trials(**design), options) <= 0.075


@pytest.mark.parametrize("options", [HC1, BY_C, HC1 | {"controls": "z"}], ids=str)
def test_the_robust_anova_has_nearly_the_power_of_the_classical(options):
    data = simulate_trials([20] * 4, effect=0.7)
    assert compute_rejection_rate(data, options) > compute_rejection_rate(data, {}) - 0.06 > 0.6


def compute_coverage(options):
    """The lift is 150%, so the reference's own error is most of the interval."""
    clusters = "span" if "cluster" in options else None
    data = simulate_trials([10, 10], rows=1 + bool(clusters), clusters=clusters, effect=6.0)
    noise = pl.col("y") - 6 * pl.col("k")
    y = 12 + 18 * pl.col("k") + (noise / pl.col("w").sqrt() if "weights" in options else noise)
    if "controls" in options:
        y += 2 * pl.col("z")
    if "absorb" in options:
        y += 2 * (pl.col("e") - 1)
    lift = sw.contrast(data, y, "k", "g", **options).lift()
    assert lift["low"].count() == DRAWS
    covered = ((lift["low"] < 1.5) & (lift["high"] > 1.5)).mean()
    print(f"\nlift {options}: {covered:.1%}", end=" ")
    return covered


LIFTS = [
    adjustment | errors
    for adjustment in ({}, {"controls": "z", "absorb": "e"})
    for errors in (
        {},
        {"weights": "w"},
        {"se": "hc0"},
        HC1 | {"weights": "w"},
        {"se": "hc3", "weights": "w"},
        BY_C,
        BY_C | {"se": "cr1"},
    )
]


@pytest.mark.parametrize("options", LIFTS, ids=str)
def test_a_lift_has_its_nominal_size(options):
    # With 10 clusters, CR3's small-sample factors make the table's own interval conservative.
    is_cr3 = "cluster" in options and "se" not in options
    assert 0.925 <= compute_coverage(options) <= (0.985 if is_cr3 else 0.975)


@pytest.mark.parametrize("options", [{}, {"controls": "z"}], ids=str)
def test_a_default_lift_covers_when_a_small_arm_is_noisier(options):
    random, treated = np.random.default_rng(0), np.tile(np.arange(100) < 15, 2_000)
    y, z = (
        np.where(treated, 25, 10) * random.normal(1, 0.2, len(treated)),
        random.normal(size=len(treated)),
    )
    frame = pl.DataFrame(dict(g=np.arange(len(y)) // 100, arm=treated, y=y, z=z))
    lifts = sw.contrast(frame, "y", "arm", "g", **options).lift()
    assert 0.93 <= ((lifts["low"] < 1.5) & (lifts["high"] > 1.5)).mean() <= 0.97


@pytest.mark.parametrize(
    ("n", "reference_n", "rate", "lift"),
    [(100, 900, 0.02, 0.0), (900, 100, 0.02, 0.0), (100, 900, 0.1, 0.0), (300, 300, 0.1, 1.0)],
)
def test_the_lift_of_a_binary_outcome_has_its_coverage_and_width(n, reference_n, rate, lift):
    random, is_treated = np.random.default_rng(0), np.arange(n + reference_n) < n
    y = random.random((DRAWS, len(is_treated))) < rate * (1 + lift * is_treated)
    group = np.arange(y.size) // len(is_treated)
    frame = pl.DataFrame(dict(g=group, k=np.tile(is_treated, DRAWS), y=y.ravel()))
    _, _, _, low, high = sw.contrast(frame, "y", "k", "g").lift()
    covered, width = (
        ((low < lift) & (high > lift)).sum() / DRAWS,
        (high.log1p() - low.log1p()).median(),
    )
    # The large-sample width of the interval for the log of the ratio.
    expected = 2 * 1.96 * np.sqrt((1 / (rate * (1 + lift)) - 1) / n + (1 / rate - 1) / reference_n)
    print(
        f"\nbinary lift {n, reference_n, rate, lift}: {covered:.1%}, width {width / expected:.2f}"
    )
    assert 0.93 <= covered <= 0.975 and width < 1.1 * expected


@pytest.mark.parametrize(("n", "reference_n", "sd"), [(5, 50, 3), (10, 10, 1), (100, 900, 3)])
def test_welchs_interval_has_its_coverage_and_width(n, reference_n, sd):
    is_treated = np.tile(np.arange(n + reference_n) < n, DRAWS)
    y = np.random.default_rng(0).normal(0, np.where(is_treated, sd, 1))
    draw = np.repeat(np.arange(DRAWS), n + reference_n)
    table = sw.contrast(
        pl.DataFrame(dict(y=y, k=is_treated, g=draw)), "y", "k", "g", se="hc2"
    ).table
    coverage = ((table["low"] < 0) & (table["high"] > 0)).mean()
    width = (table["high"] - table["low"]).median() / (3.92 * np.sqrt(sd**2 / n + 1 / reference_n))
    print(f"\nWelch {n}, {reference_n}: {coverage:.1%}, width {width:.2f}", end=" ")
    assert 0.93 < coverage < 0.97 and 0.95 < width < 1.4
