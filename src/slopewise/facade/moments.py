"""`moments()`, `load()` and `refresh()`: fits from stored moments."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from slopewise.errors import InterfaceText, Option, SlopewiseError
from slopewise.estimation.wide import expand_columns
from slopewise.estimation.window_bounds import Window
from slopewise.facade.fit import Fit
from slopewise.model.options import (
    CLUSTER_VCOV_TYPES,
    Column,
    Columns,
    Log,
    Model,
    Per,
    VcovType,
    as_columns,
)
from slopewise.sources import open_source
from slopewise.stored.refresh import refresh_state
from slopewise.stored.state import State, compute_state
from slopewise.stored.state_file import StateFile, reject_data_file, write_state
from slopewise.stored.window import parse_window, select_window


def moments(
    data: Any,
    y: Column,
    x: Column | None,
    by: Columns = None,
    *,
    controls: Columns = None,
    absorb: Columns = None,
    cluster: Columns = None,
    se: VcovType = "classical",
    log: Log | None = None,
    weights: Column | None = None,
    where: Any = None,
    per: Per = "day",
    storage_options: Mapping[str, str] | None = None,
    csv: Mapping[str, Any] | None = None,
    **unsupported: Any,
) -> Moments:
    """Reduce the rows to a few sums per group, which can be added, rolled up, saved and fitted.

    The options are those of `fit`. With `absorb` or `cluster`, each value has its own sums.
    """
    _check_stored_options(unsupported | {"se": se}, cluster)
    model = Model(
        y=y,
        x=x,
        by=by,
        controls=controls,
        absorb=absorb,
        cluster=cluster,
        se=se,
        log=log,
        weights=weights,
        where=where,
        per=per,
    )
    return Moments(
        compute_state(
            open_source(data, storage_options=storage_options, csv=csv, where=where), model
        )
    )


def load(path: str | os.PathLike[str]) -> Moments:
    """Read the moments that `Moments.save` or `refresh` wrote. A corrupt file is an error."""
    return Moments(StateFile.from_path(path).decode_state())


def refresh(
    state_path: str | os.PathLike[str],
    source: Any,
    y: Column,
    x: Column | None,
    by: Columns = None,
    *,
    controls: Columns = None,
    absorb: Columns = None,
    cluster: Columns = None,
    se: VcovType = "classical",
    log: Log | None = None,
    intercept: bool = True,
    weights: Column | None = None,
    where: Any = None,
    order_by: Column | None = None,
    window: Window = None,
    level: float = 0.95,
    per: Per = "day",
    allow_empty: bool = True,
    storage_options: Mapping[str, str] | None = None,
    csv: Mapping[str, Any] | None = None,
    **unsupported: Any,
) -> Fit:
    """The fit of `source` as it is now, with classical or one-way clustered errors.

    The first call reads everything and writes `state_path`. Later calls read only the files that
    are new or changed. The options are those of `fit`. With `allow_empty=False`, a refresh that
    finds no rows raises an error and keeps the earlier state.

    With `order_by` and a `window` such as "90d", the state keeps moments by day, and the fit covers
    the window that ends on the latest day. `window` may change between calls.
    """
    _check_stored_options(unsupported | {"se": se}, cluster)
    model = Model(
        y=y,
        x=x,
        by=by,
        controls=controls,
        absorb=absorb,
        cluster=cluster,
        se=se,
        log=log,
        intercept=intercept,
        weights=weights,
        where=where,
        order_by=order_by,
        level=level,
        per=per,
    )
    span = parse_window(window, order_by)
    files = open_source(source, storage_options=storage_options, csv=csv, where=where)
    model = expand_columns(files, model)
    state, was_corrupt = refresh_state(state_path, files, model, span, allow_empty=allow_empty)
    if was_corrupt:
        message = f"the state {state_path} was corrupt, and has been rebuilt from the source"
        warnings.warn(message, stacklevel=2)
    if span:
        state, model = select_window(state, model, span)
    return Fit(state.fit_model(model, files))


def _check_stored_options(options: Mapping[str, Any], cluster: Columns) -> None:
    clusters = as_columns(cluster)
    if len(clusters) > 1:
        raise SlopewiseError(
            t"{Option('cluster')} with two columns cannot be served from stored moments; give one "
            t"column, or {InterfaceText('use slopewise.fit', 'omit --state')}"
        )
    served = ("classical", "hc1", *CLUSTER_VCOV_TYPES) if clusters else ("classical",)
    for name, value in options.items():
        if name not in ("se", "order_by", "lags", "shared_effects"):
            raise TypeError(f"unexpected option {name!r}")
        if value is not None and not (name == "se" and str(value).lower() in served):
            raise SlopewiseError(
                t"{Option(name, value)} cannot be served from stored moments; "
                t"{InterfaceText('use slopewise.fit', 'omit --state')}"
            )


class Moments:
    """The sufficient statistics of some rows, for classical or clustered standard errors."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def table(self) -> pl.DataFrame:
        """The keys, any absorbed and cluster columns, and the moments."""
        return self._state.table

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        return Moments(self._state.merge_with(other._state))

    def __radd__(self, other: int) -> Moments:
        """Let `sum()` start from its 0."""
        return self if other == 0 else NotImplemented

    def rollup(self, by: Any = None) -> Moments:
        """The moments of coarser groups: those of some of the keys, or of none."""
        return Moments(self._state.roll_up(by))

    def fit(
        self,
        *,
        se: VcovType | None = None,
        intercept: bool = True,
        level: float = 0.95,
        **unsupported: Any,
    ) -> Fit:
        """The fit of the rows, with the controls, fixed effects and clusters given to `moments`."""
        model = self._state.design.model
        for name in ("controls", "absorb", "cluster"):
            if (value := unsupported.pop(name, None)) is not None:
                raise SlopewiseError(
                    t"{Option(name, value)} cannot be served from moments that are already taken; "
                    t"give it to slopewise.moments"
                )
        _check_stored_options(unsupported | {"se": se}, model.cluster)
        model = replace(model, se=se or model.se, intercept=intercept, level=level)
        return Fit(self._state.fit_model(model))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain Parquet, atomically: the keys, and a struct named `moments`."""
        reject_data_file(path)
        write_state(path, self._state)

    def __repr__(self) -> str:
        from slopewise.display.descriptions import describe_fit

        return f"<Moments of {describe_fit(self.fit()._estimates)}>"
