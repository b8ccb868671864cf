"""Synthetic people, and a demo that fits them with both engines."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

# Each region's income at age 40, and what a year of age adds to it.
_REGIONS = {
    "central": (48_000, 620),
    "east": (45_000, 480),
    "north": (52_000, 810),
    "south": (39_000, 350),
    "west": (50_000, 700),
}
_COLUMNS_SHOWN = ("region", "n", "intercept", "slope", "slope_se", "slope_p", "r2", "status")


def people(n: int = 10_000, *, seed: int = 0) -> pl.DataFrame:
    """Synthetic people with a region, sex, age and income. The variance of income grows with "
    "age."""
    generator = np.random.default_rng(seed)
    region, male = generator.integers(0, len(_REGIONS), n), generator.integers(0, 2, n)
    age = generator.integers(18, 71, n)
    income_at_40, income_per_year = np.array(list(_REGIONS.values())).T
    expected = income_at_40[region] + income_per_year[region] * (age - 40) + 3_000 * (male - 0.5)
    return pl.DataFrame(
        dict(
            region=pl.Series(list(_REGIONS)).gather(region),
            sex=pl.Series(["female", "male"]).gather(male),
            age=age,
            income=(expected * generator.gamma(16, 1 / 16, n)).round(),
        )
    )


def run_demo() -> None:
    from slopewise import fit, register, slr
    from slopewise.engines.duckdb import connect

    directory = Path(tempfile.mkdtemp(prefix="slopewise-demo-"))
    data, report, row_count = directory / "people.parquet", directory / "report.html", 200_000
    people(row_count).write_parquet(data)
    print(f"Wrote {row_count:,} synthetic people to {data}")

    polars_result = pl.scan_parquet(data).group_by("region").agg(slr("income", "age")).unnest("slr")
    with connect() as connection:
        register(connection)
        query = "select region, unnest(slr_fit(income, age)) from read_parquet(?) group by region"
        duckdb_result = connection.sql(query, params=[str(data)]).pl()
    tables = {
        'Polars: group_by("region").agg(slr("income", "age"))': polars_result.collect(),
        "DuckDB: select region, unnest(slr_fit(income, age)) ... group by region": duckdb_result,
    }
    with pl.Config(
        tbl_formatting="ASCII_MARKDOWN",
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
        tbl_cell_numeric_alignment="RIGHT",
        float_precision=3,
    ):
        for title, table in tables.items():
            print(f"\n{title}\n\n{table.select(_COLUMNS_SHOWN).sort('region')}")

    fit(data, "income", "age", by="region", se="hc3").report(report)
    print(f"\nWrote a report with charts to {report}")
