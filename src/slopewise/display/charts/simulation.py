"""`Simulation.plot`: the sampling distribution of an estimate."""

import polars as pl

from slopewise.analysis.simulation import Draws
from slopewise.display.charts import binning, theme
from slopewise.display.charts.theme import (
    Axis,
    Chart,
    build_bar_layer,
    build_layer,
    build_text_tooltip,
)
from slopewise.engines.polars import PolarsRows
from slopewise.errors import SlopewiseError, check_choice
from slopewise.model.numerals import format_count, format_number, format_percent, format_quantity


def plot_sampling_distribution(simulation: Draws, term: str) -> Chart:
    check_choice("term", term, ("slope", "intercept"))
    rows = simulation.table.filter(pl.col("term") == term)
    first = rows.row(0, named=True)
    estimates = simulation.draws.filter(pl.col("errors") == first["errors"]).select(x=term)
    if not (estimates := estimates.drop_nulls()).height:
        raise SlopewiseError(f"nothing to draw: no sample has a {term}")
    window = binning.build_bin_window(
        "x", first["mean"], rows["sd"].head(1).cast(pl.Float64).to_numpy()
    )
    bars, bins = binning.compute_histogram(
        PolarsRows(estimates.lazy()), binning.build_window_frame(window)
    )
    x = Axis(f"estimated {term}")
    colors = {f"true {term}": theme.INK, "mean estimate": theme.VERMILION}
    dashes = dict(zip(colors, ([1, 0], [6, 4])))
    marks = pl.DataFrame(dict(name=list(colors), x=[first["true"], first["mean"]]))
    rules = build_layer(
        "mark",
        "rule",
        dict(strokeWidth=2),
        x=x.encode_x("x"),
        stroke=theme.build_legend("name", None, colors),
        strokeDash=theme.build_legend("name", None, dashes),
        tooltip=[build_text_tooltip("name", "line"), x.build_tooltip("x")],
    )
    shares = rows.drop_nulls("coverage").select("errors", "coverage").iter_rows()
    coverage = ", ".join(f"{share:.1%} with {errors} standard errors" for errors, share in shares)
    notes = [
        f"True {format_number(first['true'])}; "
        f"mean estimate {format_number(first['mean'], first['sd'])}.",
        coverage and f"Coverage at {format_percent(simulation.level)}: {coverage}.",
        binning.describe_outliers(bins, "x", "estimates"),
    ]
    return theme.build_panels(
        [build_bar_layer(x, Axis("samples", zero=True), dict(color=theme.SKY)), rules],
        dict(bar=bars.select("x", "x2", y="count"), mark=marks),
        theme.ONE_PANEL,
        title=f"The {term} in {format_quantity(simulation.reps, 'sample')} "
        f"of {format_count(simulation.n)} rows",
        notes=notes,
    )
