"""The recipes in docs/sql.md, against SciPy."""

import re
from pathlib import Path

import polars as pl
import pytest
from references import approx
from scipy import stats

from slopewise.demo import people

MANUAL = (Path(__file__).parents[2] / "docs" / "sql.md").read_text("utf-8")
PEOPLE = people(300).drop_nulls()


@pytest.fixture
def run_recipe(db):
    def run_recipe(keyword):
        [query] = [
            block for block in re.findall(r"(?s)```sql\n(.*?)```", MANUAL) if keyword in block
        ]
        return db.sql(query).fetchall()

    db.register("people", PEOPLE.to_arrow())
    yield run_recipe
    db.unregister("people")


def fit_reference(y="income", **keys):
    rows = PEOPLE.filter(True, **{name: key for name, key in keys.items() if key is not None})
    return stats.linregress(rows["age"], rows.select(y).to_series())


def test_columns_fits_each_outcome(run_recipe):
    for region, income, root in run_recipe("columns('^y_')"):
        assert income["slope"] == approx(fit_reference(region=region).slope)
        assert root["slope"] == approx(
            fit_reference(pl.col("income").abs().sqrt(), region=region).slope
        )


def test_rollup_fits_each_subtotal(run_recipe):
    rows = run_recipe("rollup")
    assert len(rows) == PEOPLE.n_unique(["region", "sex"]) + PEOPLE.n_unique("region") + 1
    for region, sex, slope in rows:
        assert slope == approx(fit_reference(region=region, sex=sex).slope)


def test_benjamini_hochberg(run_recipe):
    regions, _, adjusted = zip(*run_recipe("p_adjusted"))
    p_values = [fit_reference(region=region).pvalue for region in regions]
    assert list(adjusted) == approx(list(stats.false_discovery_control(p_values)))
