"""Intervals of our own making cover as stated. Each synthetic draw is a group."""

import numpy as np
import polars as pl
import pytest

import slopewise as sw


def smeared_coverage(n, sigma, **options):
    random = np.random.default_rng(0)
    g, x = np.repeat(np.arange(1_000), n), random.normal(size=1_000 * n)
    frame = pl.DataFrame(dict(g=g, x=x, y=np.exp(x + random.normal(0, sigma, len(g)))))
    at = sw.fit(frame, "y", "x", "g", log="y", **options).predict(
        dict(g=range(1_000), x=[0.0] * 1_000)
    )
    true = np.exp(sigma**2 / 2)
    return ((at["mean_low"] < true) & (at["mean_high"] > true)).mean()


@pytest.mark.parametrize(("n", "sigma"), [(1_000, 1.5), (50, 1.0), (200, 0.3)])
def test_the_smeared_mean_is_covered(n, sigma):
    covered = smeared_coverage(n, sigma)
    print(f"\nsmeared mean {n, sigma}: {covered:.1%}", end=" ")
    assert 0.9 <= covered <= 0.97
