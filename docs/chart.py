"""Draw chart.png, the picture in the README: `python docs/chart.py`."""

from pathlib import Path

import slopewise as sw
from slopewise.demo import people
from slopewise.display.charts.theme import Chart


def build_chart() -> Chart:
    fit = sw.fit(people(1_000_000), "income", "age", by="region", se="hc3")
    chart = fit.plot.line(groups=["north", "east", "south"])
    chart.title.text = "Income on age by region, in synthetic data"
    return chart


if __name__ == "__main__":
    build_chart().save(Path(__file__).with_suffix(".png"), scale_factor=1.5)
