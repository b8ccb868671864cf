"""Synthetic files for the tests of sources, state and the command line."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from scipy import stats

B = pl.DataFrame({"x": [1, 2, 3, 4, 5], "y": [2.0, 4, 5, 4, 5]})


def make_sales(seed, rows=60, groups="abc"):
    rng = np.random.default_rng(seed)
    x = rng.normal(10, 3, rows)
    y = 20 + 0.5 * x + rng.normal(size=rows)
    return pl.DataFrame({"g": np.resize(list(groups), rows), "x": x, "y": y})


def write_parquet(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.write_parquet(path)
    return path


def assert_fits(table, rows, by="g"):
    """The table is SciPy's fit of the rows, group by group."""
    groups = rows.partition_by(by, as_dict=True) if by else {(None,): rows}
    assert table.height == len(groups)
    for row in table.iter_rows(named=True):
        group = groups[(row[by] if by else None,)]
        regression = stats.linregress(group["x"].to_numpy(), group["y"].to_numpy())
        assert row["n"] == group.height
        actual = [row[name] for name in ("slope", "intercept", "slope_se", "slope_p")]
        assert actual == pytest.approx(
            [regression.slope, regression.intercept, regression.stderr, regression.pvalue], 1e-8
        )


def write_int96_parquet(path, frame):
    """With times as INT96, and no Arrow schema."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(frame.to_arrow(), path, use_deprecated_int96_timestamps=True, store_schema=False)
    return path
