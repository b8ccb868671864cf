"""The groups of a fit that a chart shows, and access to their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from slopewise.display.charts.binning import MAX_POINTS
from slopewise.display.charts.group_selection import build_panel_labels, choose_groups
from slopewise.display.charts.theme import SUBSECOND_THRESHOLD, Axis, build_subsecond_axis
from slopewise.display.descriptions import describe_partialled, get_variable_name
from slopewise.display.result_frames import get_keys
from slopewise.engines import Expression, Rows, Table
from slopewise.engines.polars import PolarsRows
from slopewise.errors import SlopewiseError, SourceChangedError
from slopewise.estimation import diagnostics
from slopewise.estimation.design import Design
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.residuals import filter_used, join_groups, with_residuals
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.prediction import Predictor
from slopewise.model.options import Column
from slopewise.model.scales import SECONDS, get_type_family
from slopewise.numeric.arrays import Array, to_arrays

_MIN_RELATIVE_SD = 1e-11
_MAX_NAMES_LENGTH = 24


def assign_panels(rows: Rows, keys: pl.DataFrame) -> Rows:
    """The used rows that have one of the keys, with its row number as `panel`."""
    if not keys.width:
        return filter_used(rows).with_columns(panel=0)
    numbered = keys.with_columns(panel=pl.int_range(pl.len()))
    return filter_used(rows.join(Table(numbered), keys.columns, inner=True))


def build_axis(design: Design, role: str, *, logged: bool, template: str = "{}") -> Axis:
    """The axis of x or y. A `template` names a difference, which is never a date."""
    name, scale = get_variable_name(design, role), design.scales[role]
    if logged:
        return Axis(template.format(f"log({name})"))
    is_integer = scale.exact and scale.per_unit == 1 and template == "{}"
    if get_type_family(scale.dtype) == "date" and template == "{}":
        return Axis(
            name, factor=SECONDS[design.model.per] * 1e3, is_date=True, is_integer=is_integer
        )
    unit = f" ({design.model.per}s)" if scale.temporal else ""
    return Axis(template.format(name) + unit, is_integer=is_integer)


@dataclass(frozen=True)
class View:
    # The fit of the selected groups only, in panel order.
    fit: Estimates
    captions: pl.DataFrame
    note: str
    # Which of "x" and "y" have too small a relative range to be drawn uncentred.
    narrow: str = ""
    # x and y are drawn after partialling out the controls and fixed effects.
    net: bool = False

    def is_centred(self, role: str) -> bool:
        return self.net or role in self.narrow

    def get_values(self, rows: Rows, role: str) -> Expression:
        """x or y as it is drawn."""
        return rows.ops.col(f"d{role}" if self.is_centred(role) else role)

    def get_origin(self, role: str) -> np.ndarray:
        """The offset that centring subtracts from a narrow x or y in each panel."""
        means = self.fit.groups[f"{role}_mean"].to_numpy()
        return means if role in self.narrow else np.zeros(len(means))

    @cached_property
    def line_fields(self) -> dict[str, np.ndarray]:
        """The columns of a `Predictor` on the net x alone, and some statistics of the fit."""

        def compute_columns(inference: Inference[Array]) -> dict[str, Array | float]:
            full, solution, terms = Predictor.from_inference(inference), inference.solution, (0, -1)
            vcov = Symmetric[Array].build(2, lambda i, j: full.vcov.rows[terms[i]][terms[j]])
            predictor = replace(full, coef=[full.coef[term] for term in terms], vcov=vcov)
            statistics = dict(x_center=solution.center[-2], sigma=inference.sigma, rss=solution.rss)
            return {**predictor.to_columns(), **statistics, "slope": predictor.coef[-1]}

        return self.fit.evaluate(compute_columns)

    @property
    def has_line(self) -> np.ndarray:
        return ~np.isnan(self.line_fields["slope"])

    def get_moments(self, role: str) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of x or y as they are drawn."""
        groups = self.fit.groups
        means = groups[f"{role}_mean"].to_numpy()
        sd = _compute_sd(self.fit, role)
        if self.fit.model.partialled and not self.net:
            sd = _compute_total_sd(self.fit, role)
        return np.zeros(len(means)) if self.is_centred(role) else means, sd

    def build_axis(self, role: str, *, original: bool = False) -> Axis:
        design, model = self.fit.design, self.fit.model
        template = "{}"
        if self.net:
            rest = describe_partialled(design).replace("{", "{{").replace("}", "}}")
            template = "{}, net of " + (rest if len(rest) <= _MAX_NAMES_LENGTH else "the controls")
        elif role in self.narrow:
            template = "{} − its mean"
            if design.scales[role].temporal:
                title, unit = (
                    template.format(get_variable_name(design, role)),
                    SECONDS[model.per],
                )
                sd = float(np.nanmax(_compute_sd(self.fit, role))) * unit
                return build_subsecond_axis(title, sd=sd, per_value=unit)
        logged = getattr(model, f"log_{role}") and not original
        return build_axis(design, role, logged=logged, template=template)

    @property
    def notes(self) -> list[str]:
        net_note = f"Net values are residuals on {describe_partialled(self.fit.design)}."
        return [self.note, net_note if self.net else ""]

    def without_partialling(self) -> View:
        """The view of the full model's y, with nothing partialled out."""
        return replace(self, net=False)

    def compute_smearing(self) -> dict[str, np.ndarray]:
        """Duan's smearing factor of each panel, as in `predict`. It reads the rows."""
        fit, keys = self.fit, self.fit.model.keys
        panels = fit.groups.select(*keys, panel=pl.int_range(pl.len()))

        def compute_factors(rows: Rows, design: Design) -> pl.DataFrame:
            rows = rows.join(Table(panels), keys, inner=True) if keys else rows
            return diagnostics.compute_smearing(rows, design, fit.cells, fit.groups)

        return to_arrays(
            join_groups(panels, fit.read(compute_factors), keys), ["smearing", "smearing_variance"]
        )

    def count_rows(self, *, residuals: bool) -> np.ndarray:
        """The number of rows that each panel can draw. A group with no line has no residuals."""
        groups = self.fit.groups
        sizes = (groups["n"] - groups["n_nonpositive"]).to_numpy()
        return sizes * self.has_line if residuals else sizes

    def read[T](
        self, job: Callable[[Rows, Design], T], *, residuals: bool, color: Column | None = None
    ) -> T:
        """Run a job on the rows to draw. They have dx and dy if those are needed."""
        fit, model = self.fit, self.fit.model
        size = self.count_rows(residuals=residuals).sum()
        if not size:
            statuses = ", ".join(fit.result["status"].unique().sort())
            missing = "a line" if residuals else "a usable row"
            raise SlopewiseError(
                f"nothing to draw: no group shown has {missing} (status {statuses})"
            )

        def run_on_panels(rows: Rows, design: Design) -> T:
            ops = rows.ops
            rows = assign_panels(rows, pl.DataFrame([fit.groups[key] for key in model.keys]))
            if model.log_y:
                rows = rows.filter(ops.is_null(ops.col("n_nonpositive")))
            if residuals:
                for panel in np.flatnonzero(~self.has_line).tolist():
                    rows = rows.filter(~(ops.col("panel") == panel))
            if residuals or self.net or self.narrow:
                rows = with_residuals(rows, design, Table(fit.cells), Table(fit.groups))
            if size <= MAX_POINTS:
                frame = rows.head(MAX_POINTS + 1).collect().cast({"panel": pl.Int64})
                check_row_count(frame.height, size)
                rows = PolarsRows(frame.lazy())
            return job(rows, design)

        return fit.read(run_on_panels, None if color is None else {"color": color})


def check_row_count(seen: Any, expected: Any) -> None:
    if seen != expected:
        raise SourceChangedError


def build_view(fit: Estimates, groups: object) -> View:
    if not fit.groups.height:
        raise SlopewiseError("nothing to draw: the data has no rows")
    keys = get_keys(fit)
    selection = choose_groups(keys, fit.groups["n"].to_numpy(), groups)
    shown = fit.select_groups(selection.rows)
    narrow = "".join(role for role in "xy" if _is_narrow(shown, role))
    return View(
        shown,
        build_panel_labels(keys, selection.rows),
        selection.note,
        narrow=narrow,
        net=fit.model.partialled,
    )


def _compute_sd(fit: Estimates, role: str) -> np.ndarray:
    return (fit.groups[f"s{role}{role}"] / fit.groups["weight"]).sqrt().to_numpy()


def _compute_total_sd(fit: Estimates, role: str) -> np.ndarray:
    """The approximate standard deviation before partialling out, used to size bins."""
    between = pl.col(f"{role}_mean").std(ddof=0)
    keys = fit.model.keys
    cells = fit.cells.group_by(keys).agg(between) if keys else fit.cells.select(between)
    between_sd = join_groups(fit.groups.select(*keys, "n"), cells, keys)[f"{role}_mean"].to_numpy()
    index = fit.model.variables.index(role)
    totals = fit.evaluate(lambda inference: {"total": inference.solution.ldl.compute_total(index)})
    with np.errstate(all="ignore"):
        return np.hypot(between_sd, np.sqrt(totals["total"] / fit.groups["weight"].to_numpy()))


def _is_narrow(fit: Estimates, role: str) -> bool:
    """Times within a fraction of a second, or numbers that differ only in their last digits."""
    model, scale = fit.model, fit.design.scales.get(role)
    if scale is None or model.partialled or not model.intercept or getattr(model, f"log_{role}"):
        return False
    threshold: Any = _MIN_RELATIVE_SD * fit.groups[f"{role}_mean"].abs().to_numpy()
    if get_type_family(scale.dtype) == "date":
        threshold = SUBSECOND_THRESHOLD / SECONDS[model.per]
    sd = _compute_sd(fit, role)
    varies = sd > 0
    return bool(2 * np.count_nonzero(varies & (sd < threshold)) > np.count_nonzero(varies))
