"""The highest and lowest groups, and whether the groups differ."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from slopewise.analysis.comparison import compare
from slopewise.analysis.pooling import pool
from slopewise.display import descriptions
from slopewise.display.labels import join_keys
from slopewise.display.result_frames import (
    compute_shrunk_statistics,
    get_keys,
    get_term_statistics,
    split_result,
)
from slopewise.display.summary import build_group_table
from slopewise.display.text_tables import TextColumn, TextTable, build_text_table
from slopewise.errors import SlopewiseError, SourceChangedError
from slopewise.estimation.estimates import Estimates
from slopewise.model import numerals
from slopewise.model.numerals import format_count, format_number, format_quantity

# With more groups, sampling error decides which are extreme, so shrunk slopes rank them.
MAX_UNSHRUNK_GROUPS = 10


@dataclass(frozen=True)
class Ranking:
    fit: Estimates
    # For each group, the estimate that ranks it, with se, low, high and n.
    statistics: pl.DataFrame
    is_shrunk: bool
    # The indexes of the groups that have an estimate, from the highest to the lowest.
    order: np.ndarray

    @property
    def label(self) -> str:
        return "shrunk slope" if self.is_shrunk else "slope" if self.fit.model.has_slope else "mean"

    @property
    def criterion(self) -> str:
        """What orders the groups. Slopes of different columns have different units."""
        return "t statistic" if self.fit.model.wide_role else self.label

    def get_extremes(self, count: int) -> np.ndarray:
        """The indexes of the `count` highest and `count` lowest groups, in order."""
        return np.concatenate([self.order[:count], self.order[count:][-count:]])

    def build_interval_columns(self, rows: np.ndarray) -> list[TextColumn]:
        """The ranking estimate with its interval, then the unshrunk slope if that differs."""
        series = {self.label: self.statistics[rows]}
        if self.is_shrunk:
            series["unshrunk slope"] = get_term_statistics(self.fit, "slope")[rows]
        return [
            TextColumn(
                header,
                numerals.format_intervals(*s["estimate", "low", "high"], error=s["se"]).fill_null(
                    numerals.MISSING
                ),
                s["estimate"],
                is_label=False,
            )
            for header, s in series.items()
        ]

    def build_short_table(self, rows: np.ndarray) -> TextTable:
        table = build_text_table(get_keys(self.fit)[rows], self.statistics[rows], dict(n="n"))
        return TextTable(table.columns + self.build_interval_columns(rows))

    def build_full_table(self, rows: np.ndarray) -> TextTable:
        table = build_group_table(self.fit.select_groups(rows), n_dropped=True)
        if self.is_shrunk:
            table.columns.insert(len(self.fit.model.keys), self.build_interval_columns(rows)[0])
        return table


def build_ranking(fit: Estimates) -> Ranking:
    statistics, is_shrunk = get_term_statistics(fit, fit.terms[-1]), False
    if fit.model.has_slope and fit.groups.height > MAX_UNSHRUNK_GROUPS and not fit.model.wide_role:
        # If too few groups have standard errors, the unshrunk slopes rank them.
        with suppress(SlopewiseError):
            shrunk = compute_shrunk_statistics(fit).rename(lambda n: n.removeprefix("shrunk_"))
            statistics, is_shrunk = (
                statistics.with_columns(*shrunk, estimate=shrunk["shrunk"]),
                True,
            )
    estimates = statistics["t" if fit.model.wide_role else "estimate"]
    order = estimates.arg_sort(descending=True, nulls_last=True).head(estimates.count())
    return Ranking(fit, statistics, is_shrunk, order.to_numpy())


def describe_extremes(ranking: Ranking) -> str:
    rows, label = ranking.get_extremes(1), ranking.label
    if not len(rows):
        return f"No group has a {ranking.criterion}."
    keys = get_keys(ranking.fit)[rows]
    ranked, *unshrunk = ranking.build_interval_columns(rows)
    groups = join_keys(keys, keys.columns) + ", at " + ranked.texts
    if ranking.fit.model.wide_role:
        groups, label = (
            join_keys(keys, keys.columns) + f", with a {label} of " + ranked.texts,
            ranking.criterion,
        )
    if len(rows) == 1:
        return f"The only {label} is that of {groups[0]}."
    if ranked.values.n_unique() == 1 and label == ranking.label:
        return f"The {label} is {format_number(ranked.values[0])} in every group that has one."
    return f"The {label} is highest for {groups[0]}, and lowest for {groups[1]}." + "".join(
        f" Before shrinkage, their slopes are {' and '.join(column.texts)}." for column in unshrunk
    )


def explain_ranking(ranking: Ranking) -> str:
    design = ranking.fit.design
    text = f"In parentheses: {numerals.format_percent(design.model.level)} confidence intervals."
    if design.model.wide_role:
        text += (
            f" The ranking is by t statistic, since each {design.key_names[0]} has its own unit."
        )
    if not design.model.has_slope:
        return (
            f"A mean is that of {descriptions.get_variable_name(design, 'y', fitted=True)}. {text}"
        )
    meaning = descriptions.describe_slope(design) + descriptions.describe_adjustment(design)
    text = f"A slope is the {meaning}. {text}"
    if ranking.is_shrunk:
        text += (
            " Empirical Bayes shrinkage moves each slope toward the others by an amount that grows "
            "with its standard error, so that small groups do not rank first or last by chance."
        )
        if unranked := ranking.fit.result["slope"].count() - len(ranking.order):
            text += (
                f" Not ranked, for want of a standard error: {format_quantity(unranked, 'slope')}."
            )
    elif len(ranking.order) > MAX_UNSHRUNK_GROUPS and not design.model.wide_role:
        text += " These slopes could not be shrunk, so small groups may rank first by chance."
    return text


def describe_comparison(fit: Estimates) -> str:
    """The result of the test that all slopes are equal."""
    untested = "Whether the slopes differ was not tested"
    if fit.result["slope_se"].count() < 2:
        return f"{untested}: too few of them have a standard error."
    try:
        p = compare(fit).p
    except SourceChangedError:
        raise
    except SlopewiseError as error:
        # The message ends with a fix for the caller, which the report's reader cannot apply.
        return f"{untested}: {str(error).rsplit('; ', 1)[0]}."
    if p is None:
        return f"{untested}: the residuals do not vary."
    test = numerals.format_statistic("p", p)
    if p < 1 - fit.model.level:
        return f"The slopes differ by more than chance explains ({test})."
    return f"The data cannot tell the slopes apart ({test}), so their order may be chance."


def describe_average(fit: Estimates) -> str:
    """The mean-group estimate of `pool`."""
    pooled = split_result(pool(fit, term="slope"), 0).statistics
    average = numerals.format_intervals(*pooled["estimate", "low", "high"], error=pooled["se"])[0]
    spread = pooled["between_sd"].item()
    return (
        f"The average slope is {average}, with each of {format_count(pooled['n_groups'].item())} "
        "groups weighted equally."
        + f" Their standard deviation, net of sampling error, is {format_number(spread)}."
        * bool(spread)
    )


def build_average_table(fit: Estimates) -> TextTable:
    """The mean-group estimate of `pool` for each outcome or regressor."""
    headers = dict(n_groups="groups", estimate="average slope", se="std err", p="p")
    return build_text_table(*split_result(pool(fit, term="slope"), 1), headers)


def describe_signs(fit: Estimates) -> str:
    low, high = fit.result["slope_low", "slope_high"]
    positive, negative, total = int((low > 0).sum()), int((high < 0).sum()), low.count()
    return bool(total) * (
        f"Of {format_quantity(total, 'slope')} tested one at a time, significantly positive: "
        f"{format_count(positive)}; significantly negative: {format_count(negative)}; "
        f"not significant: {format_count(total - positive - negative)}."
    )
