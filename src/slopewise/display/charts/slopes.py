"""One coefficient of every group in one chart. These charts do not read the rows."""

from dataclasses import replace

import altair as alt
import numpy as np
import polars as pl
from scipy.special import ndtri

from slopewise.display import descriptions
from slopewise.display.charts import forest, theme
from slopewise.display.charts.axis_limits import Limits, compute_limits
from slopewise.display.charts.color_encoding import encode_group_colors
from slopewise.display.charts.forest import MAX_DOTS, EstimateStyle, describe_omitted
from slopewise.display.charts.group_selection import choose_groups
from slopewise.display.charts.theme import Axis, Chart, PanelSpec, build_layer
from slopewise.display.labels import build_labels, join_keys
from slopewise.display.marginal_effects import find_derived_controls
from slopewise.display.result_frames import (
    compute_shrunk_statistics,
    get_keys,
    get_term_statistics,
)
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.model import numerals
from slopewise.model.numerals import format_count, format_number, format_quantity
from slopewise.model.options import Column, Columns, normalize_choice
from slopewise.numeric.hypotheses import Adjustment, compute_t_tests

# The most groups whose labelled intervals fit on one printed page.
MAX_GROUPS_PER_PAGE = 60
_CURVE_POINTS, _VOLCANO_LABELS = 120, 10
# A volcano plot draws one point for each square of this many pixels a side.
_VOLCANO_CELL = 4


def plot_slopes(
    fit: Estimates,
    *,
    groups: object = None,
    kind: str = "auto",
    shrink: bool = False,
    within: Columns = None,
    color: Column | None = None,
    term: str = "slope",
    max_labelled: int = forest.MAX_LABELLED,
) -> Chart:
    kind = normalize_choice("kind", kind, ("auto", "intervals", "funnel", "histogram"))
    term = _resolve_term(fit, term)
    if within is not None and not shrink:
        raise SlopewiseError(
            t"{Option('within')} sets the priors; pass {Option('shrink', True)} too"
        )
    limit = MAX_DOTS if kind == "funnel" else fit.groups.height
    sizes = fit.groups["n"].to_numpy()
    selection = choose_groups(get_keys(fit), sizes, groups, default=limit, max_count=limit)
    is_complete = groups is None and len(selection.rows) == len(sizes)
    shown = fit if is_complete else fit.select_groups(selection.rows)
    frame, style = _collect_estimates(shown, term, color)
    notes = [selection.note]
    if shrink:
        shrunk = compute_shrunk_statistics(fit, term=term, within=within)
        frame = frame.hstack(shrunk[selection.rows])
        notes.append(f"Shrunk {style.noun}s are empirical Bayes estimates.")
    elif fit.model.wide_role == "x" and term == "slope" and kind != "funnel":
        frame = frame.with_columns(
            pl.col("estimate", "low", "high", "se") / pl.col("se").replace(0.0, None)
        )
        style = replace(style, noun="t statistic", axis=Axis("slope in standard errors (t)"))
        notes.append("Each regressor has its own unit, so slopes are divided by standard errors.")
        kind = "histogram" if kind == "auto" and frame.height > MAX_GROUPS_PER_PAGE else kind
    if kind == "auto":
        has_se = 2 * frame["se"].count() > frame["estimate"].count()
        kind = "funnel" if has_se and frame.height <= MAX_DOTS else "histogram"
        kind = "intervals" if frame.height <= MAX_GROUPS_PER_PAGE else kind
    if kind == "histogram":
        spec = _build_histogram(shown, frame, style)
    elif kind == "funnel":
        spec = _build_funnel(_add_labels(frame, get_keys(shown)), style, fit.model.level)
    else:
        spec = forest.build_forest(_add_labels(frame, get_keys(shown)), style, max_labelled)
        notes.append(descriptions.describe_error_bars(fit))
    title = f"The {style.noun} in the regression of {descriptions.describe_fit(fit)}"
    return spec.build_chart(title, notes)


def _resolve_term(fit: Estimates, term: str) -> str:
    """The term's name in `tidy`. The slope may also be given by the name of x."""
    terms = [*fit.terms, *fit.design.control_names]
    if term == "slope" and not fit.model.has_slope:
        raise SlopewiseError(
            t"{Option('term', term)} needs an x; for the means pass {Option('term', 'intercept')}, "
            t"or use slopewise.contrast"
        )
    is_x = term not in terms and term == fit.design.x_name
    return normalize_choice("term", "slope" if is_x else term, terms)


def _collect_estimates(
    fit: Estimates, term: str, color: Column | None
) -> tuple[pl.DataFrame, EstimateStyle]:
    design, frame, encoding = fit.design, get_term_statistics(fit, term), None
    if not frame["estimate"].count():
        raise SlopewiseError(
            t"nothing to draw: no group has an estimate for {Option('term', term)}"
        )
    if color is not None:
        colors, encoding = encode_group_colors(fit, color)
        frame = frame.with_columns(color=colors)
    y, x = (descriptions.get_variable_name(design, role, fitted=True) for role in "yx")
    noun, title = "coefficient", f"coefficient of {x if term == 'slope' else term}"
    if term == "intercept":
        noun, title = term, f"{'intercept' if fit.model.has_slope else 'mean'} of {y}"
    elif term == "slope" and not find_derived_controls(design, fit.model.x):
        noun, title = term, descriptions.describe_slope(design)
    return frame, EstimateStyle(noun, Axis(title), ", ".join(design.key_names), encoding)


def _add_labels(frame: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(label=build_labels(keys) if keys.width else pl.lit("all rows"))


def _build_funnel(frame: pl.DataFrame, style: EstimateStyle, level: float) -> PanelSpec:
    points = frame.filter(pl.col("se") > 0)
    if not points.height:
        raise SlopewiseError(t"{Option('kind', 'funnel')} needs standard errors; use 'histogram'")
    # The median is robust to the tiny standard errors that small groups get by chance.
    centre, limits = float(np.median(points["estimate"])), compute_limits(points["estimate"])
    # Standard errors span orders of magnitude.
    x, log_limits = replace(style.axis, limits=limits), compute_limits(points["se"].log())
    low, high = np.exp(log_limits)
    points = points.with_columns(y=pl.col("se").clip(low, high))
    ticks = _compute_log_ticks(low, high)
    y = alt.Y(
        "y:Q",
        title=f"standard error of the {'unshrunk ' * ('shrunk' in frame.columns)}{style.noun}",
        scale=alt.Scale(type="log", reverse=True, nice=False, domain=[low, high]),
        axis=alt.Axis(
            gridColor="#eeeeee", values=ticks, format=",~r", labelExpr=numerals.TICK_LABEL
        ),
    )
    se = np.tile(np.geomspace(low, high, _CURVE_POINTS), 3)
    side = np.repeat([-1, 0, 1], _CURVE_POINTS)
    guide = pl.DataFrame(dict(x=centre + side * ndtri((1 + level) / 2) * se, y=se, side=side))
    depth = (pl.col("y").log() - log_limits.low) / log_limits.span
    label_layers, labels = forest.build_point_labels(
        forest.select_extremes(points), x, y, depth=depth
    )
    marks, position = forest.build_marks(points, limits).drop("low", "high"), x.encode_x("x")
    layers = [
        build_layer("guide", "line", theme.GUIDE, x=position, y=y, detail="side:N", order="y:Q"),
        forest.build_dot_layer(26, 0.7, x=position, y=y, **style.build_channels(frame)),
        *label_layers,
    ]
    notes = [
        f"A dot for each group. If all had the median {style.noun} {format_number(centre)}, about "
        f"{numerals.format_percent(level)} of the estimates would lie between the outer lines, and "
        "fewer if the standard errors have few degrees of freedom.",
        forest.describe_clipped(marks),
        describe_omitted(frame.height - points.height, "standard error"),
    ]
    parts = dict(slope=marks, guide=guide.filter(limits.contains(pl.col("x"))), extreme=labels)
    return PanelSpec(layers, parts, notes)


def _compute_log_ticks(low: float, high: float) -> list[float]:
    """At most eight round values, since Vega would label every digit on a log axis."""
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high))
    for digits in (np.arange(10, 100) / 10, range(1, 10), (1, 2, 5), (1, 3), (1,)):
        ticks = np.outer(powers, digits).ravel()
        if len(ticks := ticks[(ticks >= low) & (ticks <= high)]) <= 8:
            break
    return ticks.tolist()


def _build_histogram(fit: Estimates, frame: pl.DataFrame, style: EstimateStyle) -> PanelSpec:
    encoding, rank_column = style.encoding, forest.get_rank_column(frame)
    if encoding is not None and encoding.levels is None:
        raise SlopewiseError(
            t"{Option('color', encoding.name)} has too many values for a histogram; bin it, or "
            t"pass {Option('kind', 'funnel')}"
        )
    # With colours, a second series could not be told from the first.
    columns = dict.fromkeys([rank_column] if encoding else ["estimate", rank_column])
    first = frame[next(iter(columns))]
    limits, count = compute_limits(first), first.count()
    width = limits.span / np.clip(round(2 * count ** (1 / 3)), 5, 60)
    series = dict(estimate=forest.UNSHRUNK, shrunk=forest.SHRUNK)
    bars = (
        pl.concat(frame.select(pl.col("^color$"), x=c, series=pl.lit(series[c])) for c in columns)
        .filter(limits.contains(pl.col("x")))
        .with_columns(x=limits.low + ((pl.col("x") - limits.low) / width).floor() * width)
        .group_by(pl.all())
        .len("y")
        .with_columns(x2=pl.col("x") + width)
        .sort(pl.exclude("y"))
    )
    color, opacity = style.build_channels(frame)["color"], dict(opacity=0.5 if encoding else 0.7)
    layer = theme.build_bar_layer(style.axis, Axis("groups", zero=True), opacity, color=color)
    outliers = count - int(first.is_between(*limits).sum())
    notes = [f"The {style.noun}s of {format_quantity(count, 'group')}."]
    if (extremes := forest.select_extremes(frame.with_row_index("row"))).height:
        values = numerals.format_numbers(extremes[rank_column])
        names, half = (
            join_keys(get_keys(fit)[extremes["row"]]) + " (" + values + ")",
            len(values) // 2,
        )
        by = f" by shrunk {style.noun}" * (rank_column == "shrunk")
        notes.append(
            f"Highest{by}: {'; '.join(names[:half])}. Lowest: {'; '.join(names[half:][::-1])}."
        )
    notes.append(describe_omitted(frame.height - count, style.noun))
    notes.append(f"Outliers beyond the axis: {format_count(outliers)}." * (outliers > 0))
    return PanelSpec([layer], dict(bar=bars), notes)


def plot_volcano(fit: Estimates, *, adjust: Adjustment | None, term: str) -> Chart:
    frame, style = _collect_estimates(fit, _resolve_term(fit, term), None)
    estimates, se, df = (c.to_numpy() for c in (*frame["estimate", "se"], fit.result["df"]))
    tests = compute_t_tests(estimates, se, df, adjust=adjust)
    p, alpha = tests["p_adjusted" if adjust else "p"], 1 - fit.model.level
    # A p-value may underflow to 0.
    points = frame.with_columns(adjusted=p, y=-np.log10(p.clip(1e-300))).with_row_index("row")
    points = points.drop_nans("y").sort("y", pl.col("t").abs(), descending=True)
    if not points.height:
        raise SlopewiseError("nothing to draw: no group has a p-value")
    is_significant, estimate = pl.col("adjusted") < alpha, pl.col("estimate")
    significant = points.filter(is_significant)
    # Imprecise estimates may lie beyond the axis, but significant ones do not.
    bounds = np.r_[compute_limits(points["estimate"]), significant["estimate"], 0.0]
    limits = Limits(bounds.min(), bounds.max()).expand(0.03)
    y_limits = Limits(0, 1.05 * max(points["y"][0], -np.log10(alpha)))
    columns, rows = np.divide(theme.WIDE, _VOLCANO_CELL)
    cell = pl.struct(
        is_significant,
        (estimate.clip(*limits) / limits.span * columns).floor(),
        (pl.col("y") / y_limits.span * rows).floor(),
    )
    drawn = points.filter(cell.is_first_distinct() | (pl.int_range(pl.len()) < MAX_DOTS // 2))
    keys = get_keys(fit)
    drawn = _add_labels(drawn, keys[drawn["row"]] if keys.width else keys)
    colors = {"significant": theme.VERMILION, "not significant": theme.GREY}
    p_title = f"{'adjusted ' * bool(adjust)}p-value"
    marks = (
        forest.build_marks(drawn, limits)
        .drop("low", "high", "series")
        .with_columns(
            color=pl.Series(np.where(drawn["adjusted"] < alpha, *colors)), p=drawn["adjusted"]
        )
    )
    x, y = replace(style.axis, limits=limits), Axis(f"−log10({p_title})", limits=y_limits)
    channels = style.build_channels(frame) | dict(x=x.encode_x("x"), y=y.encode_y("y"))
    channels["color"] = theme.build_legend("color", None, colors) | dict(legend=dict(orient="top"))
    channels["tooltip"].append(theme.build_tooltip("p", p_title, ".3~g"))
    top, depth = drawn.filter(is_significant).head(_VOLCANO_LABELS), 1 - pl.col("y") / y_limits.high
    label_layers, labels = forest.build_point_labels(top, x, y.encode_y("y"), depth=depth)
    layers = [
        forest.build_dot_layer(20, 0.7, **channels),
        build_layer("threshold", "rule", theme.ZERO_LINE, y=channels["y"]),
        *(label_layers if labels.height else []),
    ]
    method = dict(bh="Benjamini-Hochberg", holm="Holm", bonferroni="Bonferroni").get(str(adjust))
    notes = [
        f"{format_count(significant.height)} of {format_quantity(points.height, style.noun)} "
        f"differ from 0 at {p_title} < {alpha:.3g} ({f'{method}; ' * bool(method)}standard errors: "
        f"{descriptions.describe_vcov(fit)}).",
        "Of points that overlap, only one is drawn." * (drawn.height < points.height),
        forest.describe_clipped(marks),
        describe_omitted(frame.height - points.height, "p-value"),
    ]
    parts = dict(slope=marks, extreme=labels, threshold=pl.DataFrame(dict(y=[-np.log10(alpha)])))
    title = f"Effect size and significance in the regression of {descriptions.describe_fit(fit)}"
    return PanelSpec(layers, parts, []).build_chart(title, notes)
