"""The model definition of a state, which decides whether two states can be merged."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.design import get_model_columns
from slopewise.model.options import Column, Each, Model

_SINGLE_COLUMN_OPTIONS = dict(y="raw_y", x="raw_x", weights="raw_w")
_MULTI_COLUMN_OPTIONS = ("by", "controls", "absorb", "cluster")
# How Polars prints a long list, an Enum, a Series and a Python function.
_TRUNCATED_EXPRESSION = re.compile(
    r"col\(.*(, … |\[\.\.\.\]|\[Series|Series\[|python_udf\()", re.DOTALL
)


def get_internal_names(model: Model) -> dict[str, list[str]]:
    """The internal names of each option's columns."""
    single = {
        o: [name] for o, name in _SINGLE_COLUMN_OPTIONS.items() if getattr(model, o) is not None
    }
    controls = [f"raw_{c}" for c in model.control_keys]
    multiple = (model.keys, controls, model.absorb_keys, model.cluster_keys)
    return single | dict(zip(_MULTI_COLUMN_OPTIONS, multiple))


def format_column(column: Column | None) -> str | None:
    return None if column is None else str(column)


def compute_digest(expression: pl.Expr) -> str:
    """A hash that distinguishes expressions with the same text, such as two `round` calls."""
    try:
        digest = hashlib.sha256(expression.meta.serialize()).hexdigest()
    except pl.exceptions.ComputeError:
        # A Python function that cannot be pickled is treated as equal only to itself.
        digest = vars(expression).setdefault("_slopewise_digest", secrets.token_hex(32))
    return f"{pl.__version__}:{digest}"


@dataclass(frozen=True)
class Definition:
    # The options, with expressions as text.
    options: dict[str, Any]
    # For each option that takes columns, their digests. None for a name, and in format 1.
    digests: dict[str, list[str | None]]

    @classmethod
    def from_model(cls, model: Model) -> Definition:
        options: dict[str, Any] = {
            option: format_column(getattr(model, option)) for option in _SINGLE_COLUMN_OPTIONS
        }
        options |= {
            option: list(map(format_column, getattr(model, option)))
            for option in _MULTI_COLUMN_OPTIONS
        }
        given = get_model_columns(model)
        known = {name: compute_digest(c) for name, c in given.items() if isinstance(c, pl.Expr)}
        for name, each in given.items():
            if isinstance(each, Each) and (
                expressions := [c for c in each.columns if isinstance(c, pl.Expr)]
            ):
                known[name] = compute_digest(pl.concat_list(expressions))
        digests = {o: list(map(known.get, names)) for o, names in get_internal_names(model).items()}
        return cls(options | dict(log=model.log, per=model.per), digests)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Definition:
        definition = cls({option: [] for option in _MULTI_COLUMN_OPTIONS} | header["model"], {})
        unknown = {
            option: [None] * len(definition.get_column_texts(option))
            for option in (*_SINGLE_COLUMN_OPTIONS, *_MULTI_COLUMN_OPTIONS)
        }
        return cls(definition.options, unknown | header.get("digests", {}))

    def get_column_texts(self, option: str) -> list[str]:
        value = self.options[option]
        if option in _MULTI_COLUMN_OPTIONS:
            return value
        return [] if value is None else [value]

    def select_keys(self, key_indexes: list[int]) -> Definition:
        return Definition(
            self.options | dict(by=[self.options["by"][i] for i in key_indexes]),
            self.digests | dict(by=[self.digests["by"][i] for i in key_indexes]),
        )

    def merge_with(self, other: Definition) -> Definition:
        """The definition of the merged state. Raises unless both are of the same model."""
        context = "cannot add the moments of another model"
        check_same_options(self.options, other.options, context)
        digests: dict[str, list[str | None]] = {}
        for option in (*_SINGLE_COLUMN_OPTIONS, *_MULTI_COLUMN_OPTIONS):
            digests[option] = []
            digest_lists = self.digests.get(option, ()), other.digests.get(option, ())
            for text, left, right in zip(self.get_column_texts(option), *digest_lists):
                if mismatch := _describe_mismatch(text, left, right):
                    raise SlopewiseError(f"{context}: {option}={text} {mismatch}")
                digests[option].append(right or left)
        return Definition(self.options, digests)


def _describe_mismatch(text: str, left: str | None, right: str | None) -> str | None:
    """Why two columns with the same text may differ, or None if they do not."""
    if left and right:
        (left_version, left_hash), (right_version, right_hash) = left.split(":"), right.split(":")
        if left_hash == right_hash:
            return None
        if left_version == right_version:
            return "differs in a part that this text omits; use one expression for both"
    if _TRUNCATED_EXPRESSION.search(text):
        return (
            "is truncated, and moments from an older slopewise or another Polars have nothing else "
            "to compare; recompute them, or merge the files with slr_merge in SQL"
        )
    return None


def check_same_options(
    left: Mapping[str, Any], right: Mapping[str, Any], context: str, fix: str = ""
) -> None:
    for option, value in left.items():
        if right.get(option) != value:
            raise SlopewiseError(
                t"{context}: {Option(option, right.get(option))}, not {value!r}{fix}"
            )
