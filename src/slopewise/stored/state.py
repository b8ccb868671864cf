"""Moments that can be added, rolled up and fitted.

A state has one row of moments for each combination of group, fixed-effect levels and cluster.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from slopewise.engines import Rows
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.estimation.accumulation import accumulate_moments
from slopewise.estimation.design import (
    Design,
    build_design,
    get_model_columns,
    read,
    resolve_name_conflicts,
)
from slopewise.estimation.estimates import Estimates, estimate_from_moments
from slopewise.estimation.wide import expand_columns
from slopewise.formulas.moments import get_moment_columns
from slopewise.formulas.segments import Segments
from slopewise.model.options import Model, as_columns
from slopewise.model.scales import ColumnInfo, get_common_dtype
from slopewise.numeric.arrays import run_in_threads
from slopewise.numeric.merging import merge_moments
from slopewise.numeric.segments import find_segment_starts, sort_by_keys
from slopewise.sources.base import Source
from slopewise.stored.definitions import Definition

_BLOCK_ROWS = 65_536


def compute_state(source: Source, model: Model) -> State:
    return read(source, expand_columns(source, model), accumulate_state)


def accumulate_state(rows: Rows, design: Design) -> State:
    model = design.model
    moments = sort_by_keys(compute_moment_frame(rows, design), model.moment_keys)
    return State(design, moments, Definition.from_model(model))


def compute_moment_frame(
    rows: Rows, design: Design, extra_keys: Sequence[str] = ()
) -> pl.DataFrame:
    keys = [*design.model.moment_keys, *extra_keys]
    moments = accumulate_moments(rows, design, keys, will_merge=True).frame
    return moments.select(*keys, *get_moment_columns(design.model.variables))


def get_stored_field_names(model: Model) -> dict[str, str]:
    """Each moment's name in a table or a file.

    The SQL macros read `sxx` as that of a simple regression, so other models rename it.
    """
    names = {name: name for name in get_moment_columns(model.variables)}
    if model.partialled or model.cluster:
        names |= {name: f"piece_{name}" for name in ("sxx", "sxy", "syy")}
    return names


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """The sufficient statistics for classical and clustered standard errors."""

    design: Design
    # The internal `moment_keys` in sort order, and the moments.
    moments: pl.DataFrame
    definition: Definition

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(design=self.design.to_picklable())

    @property
    def table(self) -> pl.DataFrame:
        return self.restore_key_names(
            self.moments.rename(get_stored_field_names(self.design.model)).get_columns()
        )

    def restore_key_names(self, columns: Sequence[pl.Series]) -> pl.DataFrame:
        """A table with the user's names on the keys, which come first, and no duplicate name."""
        keys, named = self.design.model.moment_keys, dict[str, pl.Series]()
        for column in columns:
            name = (
                self.design.column_infos[column.name].name if column.name in keys else column.name
            )
            named[resolve_name_conflicts(named, [name])[name]] = column
        return pl.DataFrame(named)

    def fit_model(self, model: Model, source: Source | None = None) -> Estimates:
        return estimate_from_moments(replace(self.design, model=model), self.moments, source)

    def merge_with(self, other: State) -> State:
        definition = self.definition.merge_with(other.definition)
        total = merge_states([self, other])
        # No single filter describes the rows of a sum.
        design = replace(total.design, model=replace(total.design.model, where=None))
        return State(design, total.moments, definition)

    def roll_up(self, by: Any = None) -> State:
        """The moments of coarser groups: those of some of the keys, or of none."""
        design, names = self.design, self.design.key_names
        # Different outcomes or regressors are never merged.
        key_indexes = [0] if design.model.wide_role else []
        for name in as_columns(by):
            if not isinstance(name, str) or name not in names:
                raise build_missing_column_error(str(name), names, "the keys of these moments")
            key_indexes.append(names.index(name))
        key_indexes = list(dict.fromkeys(key_indexes))
        model = replace(design.model, by=tuple(design.model.by[i] for i in key_indexes))
        renamed = {new: design.model.keys[i] for new, i in zip(model.keys, key_indexes)}
        column_infos = {
            key: design.column_infos[renamed.get(key, key)] for key in get_model_columns(model)
        }
        kept = [self.moments[old].alias(new) for new, old in renamed.items()]
        moments = merge_moments(
            self.moments.drop(design.model.keys).hstack(kept),
            model.moment_keys,
            design.spec.resolutions,
        )
        coarse_design = replace(design, model=model, column_infos=column_infos)
        return State(coarse_design, moments, self.definition.select_keys(key_indexes))


def merge_states(states: Sequence[State]) -> State:
    """The sum of states of one model, whose rows may be unsorted and repeat a key."""
    first = states[0]
    model = first.design.model
    column_infos = {
        internal: _get_common_column_info(states, internal) for internal in get_model_columns(model)
    }
    keys = {key: column_infos[key] for key in model.moment_keys}
    moments = pl.concat(_cast_keys(state.moments, keys) for state in states)
    design = build_design(model, column_infos)
    return State(design, _merge_in_blocks(moments, design), first.definition)


def _merge_in_blocks(moments: pl.DataFrame, design: Design) -> pl.DataFrame:
    """Merge equal keys in blocks, which fit the CPU cache and run in parallel."""
    keys = design.model.moment_keys
    if not keys or moments.height <= _BLOCK_ROWS:
        return merge_moments(moments, keys, design.spec.resolutions)
    moments = sort_by_keys(moments, keys)
    starts = find_segment_starts(moments, keys)
    # A sorted integer replaces the keys, so that no block is sorted again.
    run = Segments(starts, moments.height).repeat(np.arange(len(starts)))
    numbered = moments.drop(keys).with_columns(run=pl.Series(run).set_sorted())
    boundaries = [*np.unique(starts[run[::_BLOCK_ROWS]]), moments.height]
    blocks = [numbered[start:end] for start, end in pairwise(boundaries)]

    def merge_block(i: int) -> None:
        blocks[i] = merge_moments(blocks[i], ["run"], design.spec.resolutions).drop("run")

    run_in_threads(merge_block, range(len(blocks)))
    return moments.select(keys)[starts].hstack(pl.concat(blocks, rechunk=True))


def _get_common_column_info(states: Sequence[State], internal: str) -> ColumnInfo:
    """A column with a type for all states, whose own types may differ only in width."""
    name = states[0].design.column_infos[internal].name
    is_key = internal in states[0].design.model.moment_keys
    common, *others = dict.fromkeys(
        state.moments[internal].dtype if is_key else state.design.column_infos[internal].dtype
        for state in states
    )
    for other in others:
        if (dtype := get_common_dtype(common, other, key=is_key)) is None:
            raise SlopewiseError(
                f"column {name!r} is {common} in one table and {other} in the other"
            )
        common = dtype
    return ColumnInfo(name, common)


def _cast_keys(moments: pl.DataFrame, keys: Mapping[str, ColumnInfo]) -> pl.DataFrame:
    """Cast the keys to the common types. A lossless round trip shows that no two collide."""
    for key, (name, common) in keys.items():
        if (original := moments[key]).dtype == common:
            continue
        widened = original.cast(common, strict=False)
        if original.dtype != pl.Null and not widened.cast(original.dtype, strict=False).equals(
            original
        ):
            raise SlopewiseError(
                f"column {name!r} is {original.dtype} in one table, with values that {common} "
                "cannot hold; give it one type in both"
            )
        moments = moments.with_columns(widened)
    return moments
