"""Which groups a chart shows, and their labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from slopewise.display.labels import build_labels
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.model.numerals import format_count
from slopewise.model.scales import get_common_dtype

DEFAULT_PANELS, MAX_PANELS = 6, 24


@dataclass(frozen=True)
class GroupSelection:
    # Indexes into the table of all groups.
    rows: np.ndarray
    note: str


def choose_groups(
    keys: pl.DataFrame,
    sizes: np.ndarray,
    groups: Any,
    *,
    default: int = DEFAULT_PANELS,
    max_count: int = MAX_PANELS,
) -> GroupSelection:
    """The groups asked for, or else the largest. `keys` has the user's names on its columns."""
    total = len(sizes)
    if isinstance(groups, GroupSelection):
        return groups
    if groups is None:
        # Of groups of equal size, the first are taken.
        rows = np.sort(np.argsort(-sizes.astype(np.int64), kind="stable")[:default])
        shown, rest = format_count(len(rows)), format_count(total - len(rows))
        note = f"The {shown} largest of {format_count(total)} groups; {rest} left out."
    else:
        rows = match_groups(keys, groups)
        note = f"{format_count(len(rows))} of {format_count(total)} groups."
        if len(rows) > max_count:
            raise SlopewiseError(
                f"groups names {format_count(len(rows))} groups; "
                f"this chart holds {format_count(max_count)}"
            )
    return GroupSelection(rows, note if len(rows) < total else "")


def _parse_groups(names: list[str], groups: Any) -> list[pl.Series]:
    if isinstance(groups, pl.DataFrame):
        for name in names:
            if name not in groups.columns:
                raise build_missing_column_error(name, groups.columns, "groups")
        return [groups.get_column(name) for name in names]
    one = isinstance(groups, str | bytes) or not hasattr(groups, "__iter__")
    values = [groups] if one or (isinstance(groups, tuple) and len(names) > 1) else list(groups)
    values = [value if isinstance(value, tuple | list) else (value,) for value in values]
    if any(len(value) != len(names) for value in values):
        raise SlopewiseError(f"each of groups needs a value for each of {names}, as a tuple")
    return [pl.Series(name, [v[i] for v in values], strict=False) for i, name in enumerate(names)]


def match_groups(keys: pl.DataFrame, groups: Any) -> np.ndarray:
    if not keys.width:
        raise SlopewiseError("groups picks among the values of by, and there is no by")
    requested = _parse_groups(keys.columns, groups)
    if not len(requested[0]):
        raise SlopewiseError("groups is empty; name at least one group")
    key_columns, requested_columns = {}, {}
    for i, (actual, given) in enumerate(zip(keys, requested)):
        if (common := get_common_dtype(actual.dtype, given.dtype)) is None:
            raise SlopewiseError(
                f"{actual.name!r} is {actual.dtype}, but groups gives {given.dtype}"
            )
        key_columns[f"key{i}"], requested_columns[f"key{i}"] = (
            actual.cast(common),
            given.cast(common),
        )
    found = pl.DataFrame(requested_columns).join(
        pl.DataFrame(key_columns).with_row_index("row"),
        list(key_columns),
        "left",
        nulls_equal=True,
        maintain_order="left",
    )
    if found["row"].has_nulls():
        missing = build_labels(
            found.filter(pl.col("row").is_null()).drop("row").head(1), keys.columns
        )
        examples = "; ".join(build_labels(keys.head(5))) + ("; …" if keys.height > 5 else "")
        raise SlopewiseError(f"there is no group {missing[0]}; the groups are {examples}")
    return found["row"].unique(maintain_order=True).to_numpy()


def build_panel_labels(keys: pl.DataFrame, rows: np.ndarray) -> pl.DataFrame:
    """A row for each panel, with a label if there are keys."""
    captions = pl.DataFrame({"panel": np.arange(len(rows))})
    return captions.with_columns(build_labels(keys[rows], keys.columns)) if keys.width else captions
