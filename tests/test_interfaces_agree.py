"""No result depends on the interface, on the order of the rows, or on where x's origin lies."""

import numpy as np
import polars as pl
import pytest
from interfaces import EXPRESSIONS, Interface
from polars.testing import assert_frame_equal

import slopewise as sw

GROUPS = 400
OPTIONS = [
    {},
    {"log": "both", "level": 0.9},
    {"intercept": False},
    {"weights": "w"},
    {"se": "hc0"},
    {"se": "hc1", "intercept": False, "weights": "w"},
    {"se": "hc2", "log": "x"},
    {"se": "hc3", "weights": "w"},
    {"cluster": "a"},
    {"cluster": ["a", "b"], "weights": "w"},
    {"controls": ["z", "d"]},
    {"controls": ["d", "z"], "se": "hc3", "weights": "w"},
    {"controls": ["z"], "se": "hc1", "intercept": False},
    {"controls": ["d"], "cluster": "a"},
    {"absorb": "b", "se": "hc1"},
    {"absorb": "b", "se": "hc3", "controls": ["d"]},
    {"absorb": "b", "cluster": "b", "weights": "w"},
    {"absorb": "b", "cluster": "a", "controls": ["z"]},
    {"absorb": ["a", "b"], "cluster": "a", "controls": ["z"]},
    {"absorb": ["a", "b"], "se": "hc1"},
    {"se": "hac", "order_by": "a"},
    {"se": "hac", "order_by": "a", "absorb": "b", "lags": 2, "controls": ["z"]},
    {"se": "ar1", "order_by": "t", "controls": ["d"]},
]


def make_dirty_groups(seed):
    """Synthetic groups of 1 to 24 rows, with ties, balanced dummies and holes in every column."""
    random = np.random.default_rng(seed)
    g = np.repeat(np.arange(GROUPS), random.choice([1, 2, 3, 4, 6, 10, 24], GROUPS))
    n, t = len(g), np.arange(len(g))
    kinds = [random.uniform(0.5, 9, n), random.integers(0, 4, n), t % 2, np.full(n, 0.1)]
    x = np.choose(g % 7 % 4, kinds).astype(float)
    y = np.choose(g % 5 % 3, [x + random.gamma(3, size=n), random.integers(0, 9, n), 1 + 2 * x])
    columns = dict(x=x, y=y, z=random.normal(size=n), d=random.random(n) < 0.2)
    columns |= dict(
        w=random.integers(0, 5, n), a=random.integers(0, 5, n), b=random.integers(0, 3, n)
    )
    frame = pl.DataFrame(dict(g=g, t=t) | {k: v.astype(float) for k, v in columns.items()})
    missing = {name: pl.Series(random.random(n)) for name in columns}
    return frame.with_columns(
        pl.when(pl.col("g") > 0).then("g"),
        *(
            pl.when(u < 0.01)
            .then(None)
            .when(u < 0.02)
            .then(np.nan)
            .when(u < 0.025)
            .then(np.inf)
            .otherwise(name)
            .alias(name)
            for name, u in missing.items()
        ),
    )


def assert_same(actual, expected):
    actual, expected = (
        table.explode("controls").unnest("controls")
        if "controls" in table and "controls" in actual
        else table.drop("controls", strict=False)
        for table in (actual, expected)
    )
    assert_frame_equal(actual, expected, rel_tol=1e-6, abs_tol=1e-7, check_dtypes=False)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_interface_gives_the_same_rows(options, request, tmp_path):
    frame = make_dirty_groups(len(str(options)))
    expected = sw.fit(frame, "y", "x", "g", **options).table
    assert (expected["status"] == "ok").sum() > 20 and expected["status"].n_unique() > 3
    for name in (*EXPRESSIONS, "relation"):
        if (interface := Interface(name, request, tmp_path)).takes(options):
            assert_same(interface.table(frame, by="g", **options), expected)


@pytest.mark.parametrize("options", OPTIONS[:1] + OPTIONS[2:10], ids=str)
def test_sql_predicts_as_the_facade_does(options, request, tmp_path):
    frame, interface = make_dirty_groups(1), Interface("sql_by", request, tmp_path)
    options = {name: value for name, value in options.items() if name != "log"}
    interface.db.register("fits", interface.table(frame, by="g", **options).to_arrow())
    names = ["predicted", "mean_low", "mean_high", "obs_low", "obs_high"]
    query = "select g, x, slr_predict(fits, x) as p from fits, range(3) as new(x)"
    # A stored row cannot give intervals without the intercept's error.
    query += " where status <> 'ok' or intercept is null or intercept_se is not null"
    actual = interface.db.sql(f"select g, x, unnest(p) from ({query})").pl()
    expected = sw.fit(frame, "y", "x", "g", **options).predict(actual.select("g", "x"))
    assert expected["mean_low"].count() > 100
    assert_same(actual.select(names), expected.select(names))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_order_and_origin_do_not_matter(options):
    frame = make_dirty_groups(len(str(options)) + 1)
    expected = sw.fit(frame, "y", "x", "g", **options).table
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    assert_same(sw.fit(frame, "y", "x", "g", **options).table, expected)
    if "log" not in options and "intercept" not in options:
        moved = sw.fit(frame.with_columns(pl.col("x") - 4096), "y", "x", "g", **options).table
        kept = pl.exclude("^intercept.*$", "x_mean")
        assert_same(moved.select(kept), expected.select(kept))
