"""The tolerance for collinearity follows each column's own precision."""

import numpy as np
import polars as pl
import pytest
from references import approx

import slopewise as sw


@pytest.fixture
def people():
    """Synthetic: four people over three years."""
    year = np.tile([0, 1, 2], 4)
    born = np.repeat([31.3, 15.7, 62.9, 30.1], 3)
    y = np.random.default_rng(0).normal(size=12)
    columns = dict(person=np.repeat(range(4), 3), year=year, born=born, x=born + year, y=y)
    return pl.DataFrame(columns).cast({"x": pl.Float32})


@pytest.mark.parametrize(
    "options",
    [
        dict(absorb=["person", "year"]),
        dict(absorb="person", controls=["year"]),
        dict(controls=["born", "year"]),
        dict(controls=["born", "year"], se="hc1"),
        dict(controls=["born", "year"], intercept=False),
    ],
    ids=str,
)
def test_age_is_collinear_with_cohort_and_year(anywhere, people, options):
    row = anywhere.row(people, **options)
    assert (row["status"], row["slope"]) == ("collinear_x", None)


def test_stored_moments_and_rolling_windows(people, tmp_path):
    sw.moments(people, "y", "x", absorb=["person", "year"]).save(tmp_path / "state.parquet")
    assert sw.load(tmp_path / "state.parquet").fit().table["status"][0] == "collinear_x"
    windows = sw.rolling(
        people.with_row_index(), "y", "x", order_by="index", window=12, controls=["born", "year"]
    )
    assert windows["status"][-1] == "collinear_x"


def test_a_control_that_is_collinear_in_single_precision_is_dropped(facade, people):
    frame = people.with_columns(age="x", x=np.random.default_rng(1).normal(size=12))
    row = facade.row(frame, controls=["born", "year", "age"])
    expected = facade.row(frame, controls=["born", "year"])
    assert row["controls"][2]["estimate"] is None
    assert (row["slope"], row["df"]) == (approx(expected["slope"]), expected["df"])


def test_real_variation_in_single_precision_is_kept(anywhere, b):
    frame = b.with_columns((pl.col("x") + 1e6).cast(pl.Float32), z=pl.Series([0.0, 1, 0, 0, 1]))
    expected = anywhere.row(frame.cast({"x": pl.Float64}), controls=["z"])["slope"]
    assert anywhere.row(frame, controls=["z"])["slope"] == approx(expected)
