"""The options that define a model, checked once for every interface."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Real
from string.templatelib import Template
from typing import Any, Literal, get_args

from slopewise.errors import InterfaceText, Option, SlopewiseError, check_choice

Log = Literal["y", "x", "both"]
VcovType = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cr1", "cr3", "hac", "ar1"]
Per = Literal["second", "minute", "hour", "day", "week", "year", "decade"]

# The standard errors that need the rows in time order.
SERIAL_VCOV_TYPES = ("hac", "ar1")
CLUSTER_VCOV_TYPES = ("cr1", "cr3")
MAX_LAGS = 1_000
MAX_CONTROLS = 50

# A column's literal name, or an expression of the engine that holds the data.
Column = Any
Columns = Any

_CHOICES = dict(log=(None, *get_args(Log)), se=get_args(VcovType), per=get_args(Per))


@dataclass(frozen=True, eq=False)
class Dummy:
    """A regressor that is 1 where a column has its `index`-th level, counted from the reference."""

    column: Column
    index: int
    # For a text control: the column's name and its levels.
    name: str = ""
    levels: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(self.column)


def as_columns(columns: Any) -> tuple[Column, ...]:
    """None, one column or several, as a tuple."""
    if columns is None:
        return ()
    return tuple(columns) if isinstance(columns, list | tuple) else (columns,)


@dataclass(frozen=True, eq=False)
class Each:
    """Several columns, each of which is the y or the x of its own regression."""

    columns: tuple[Column, ...]

    def __repr__(self) -> str:
        return f"each({list(map(str, self.columns))})"


def each(columns: Columns) -> Each:
    """As x, a separate regression on each of these columns, under the key `regressor`.

    Args:
        columns: A list of names or expressions, or a Polars selector.
    """
    return Each(as_columns(columns))


def is_same_column(a: Column, b: Column) -> bool:
    """Whether two names or expressions are known to give the same values."""
    if isinstance(a, str) and isinstance(b, str):
        return a == b
    if not all(
        isinstance(column, str) or type(column).__module__.startswith("polars") for column in (a, b)
    ):
        return False
    import polars as pl  # deferred, since the command line's help reads this module

    a, b = (pl.col(c) if isinstance(c, str) else c.meta.undo_aliases() for c in (a, b))
    return a.meta.eq(b)


def check_level(level: float) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise SlopewiseError(
            t"{Option('level', level)} is not valid; give a confidence level such as 0.95"
        )


def normalize_choice(option: str, value: Any, valid: Sequence[object]) -> Any:
    """One of the valid values, which may have been typed in any letter case."""
    if isinstance(value, str) and value.lower() in valid:
        return value.lower()
    check_choice(option, value, valid)
    return value


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """The options of a call. One that takes columns may be given none, one or a list of them."""

    y: Column
    x: Column | None
    by: Columns = ()
    controls: Columns = ()
    absorb: Columns = ()
    shared_effects: Column | None = None
    log: Log | None = None
    intercept: bool = True
    se: VcovType = "classical"
    cluster: Columns = ()
    weights: Column | None = None
    order_by: Column | None = None
    lags: int | None = None
    where: Any = None
    level: float = 0.95
    per: Per = "day"
    # The last key is a category, whose dummy variables replace x.
    categorical: bool = False

    def __post_init__(self) -> None:
        for option in ("by", "controls", "absorb", "cluster"):
            object.__setattr__(self, option, as_columns(getattr(self, option)))
        for option, valid in _CHOICES.items():
            object.__setattr__(self, option, normalize_choice(option, getattr(self, option), valid))
        check_choice("intercept", self.intercept, (True, False))
        check_level(self.level)
        if self.cluster:
            # As in Stata, HC1 with clusters is CR1.
            object.__setattr__(self, "se", dict(classical="cr3", hc1="cr1").get(self.se, self.se))
        if message := next(self._find_violations(), None):
            parameter = SlopewiseError(message).parameter or ""
            raise SlopewiseError(message, value=getattr(self, parameter))

    def _find_violations(self) -> Iterator[Template]:
        """A message for each invalid value or combination, starting with the option at fault."""
        se, lags = Option("se", self.se), Option("lags", self.lags)
        absorb, cluster, controls, x = map(Option, ("absorb", "cluster", "controls", "x"))
        has_regressor = self.has_slope or self.categorical
        if isinstance(self.x, list | tuple):
            yield (
                t"{x} takes one column, not {len(self.x)}; for one regression on all of them give "
                t"the others to {InterfaceText('controls=', '--controls')}, and for a regression "
                t"on each use x=slopewise.each([...])"
            )
        if isinstance(self.y, Each) and isinstance(self.x, Each):
            yield t"{Option('y')} with several outcomes cannot be combined with slopewise.each"
        if not self.has_slope and not self.intercept:
            yield t"{Option('x', None)} with {Option('intercept', False)} leaves nothing to fit"
        if self.log_x and not self.has_slope:
            yield t"{Option('log', self.log)} needs an {x}"
        if self.absorb and not has_regressor:
            yield (
                t"{absorb} needs an {x}; for the mean of each level, add the column to "
                t"{Option('by')}"
            )
        if self.absorb and not self.intercept:
            yield (
                t"{absorb} gives each level an intercept, so it cannot be combined with "
                t"{Option('intercept', False)}"
            )
        if self.controls and not has_regressor:
            yield t"{controls} need an {x}; make one of them {x}"
        if len(self.controls) > MAX_CONTROLS:
            yield (
                t"{controls} takes at most {MAX_CONTROLS} columns, not {len(self.controls)}; in "
                t"place of dummy variables, give the categorical column to {absorb}"
            )
        for option, columns in ((absorb, self.absorb), (cluster, self.cluster)):
            if len(columns) > 2:
                yield t"{option} takes one or two columns, not {len(columns)}"
        if len(self.absorb) == 2 and self.se in ("hc2", "hc3"):
            yield (
                t"{se} needs each row's leverage, which is not computed with two fixed effects; "
                t"use {Option('se', 'hc1')} or {cluster}"
            )
        if self.serial and self.order_by is None:
            yield t"{se} needs {Option('order_by')}, the column that orders the rows in time"
        if self.lags is not None and self.se != "hac":
            yield t"{Option('lags')} applies only to {Option('se', 'hac')}"
        if self.lags is not None and not (
            isinstance(self.lags, Integral) and 0 <= int(self.lags) <= MAX_LAGS
        ):
            yield t"{lags} is not valid; give an integer from 0 to {MAX_LAGS}"
        if self.cluster and self.se not in CLUSTER_VCOV_TYPES:
            yield (
                t"{cluster} cannot be combined with {se}; omit {Option('se')}, or use "
                t"{Option('se', 'cr1')}"
            )
        if self.se in CLUSTER_VCOV_TYPES and not self.cluster:
            yield t"{se} needs {cluster}, the column that names each row's cluster"
        if self.shared_effects is not None:
            yield from self._find_shared_effects_violations()
        for name, given in (("y", self.y), ("x", self.x)):
            columns = given.columns if isinstance(given, Each) else (given,)
            if isinstance(given, Each) and (not columns or any(c is None for c in columns)):
                yield t"{Option(name, list(columns))} is not valid; give at least one column"
            for column, control in product(columns, self.controls):
                if is_same_column(column, control):
                    yield t"{Option(name, column)} is among the controls; remove it from {controls}"
        for option, columns in ((controls, self.controls), (absorb, self.absorb)):
            if any(column is None for column in columns):
                yield t"{option} takes columns, and one of them is None"

    def _find_shared_effects_violations(self) -> Iterator[Template]:
        shared, by = Option("shared_effects"), Option("by")
        if isinstance(self.shared_effects, list | tuple):
            yield t"{shared} takes one column, not a list"
        if not self.by:
            yield t"{shared} needs {by}; for one group, give the column to {Option('absorb')}"
        if any(is_same_column(self.shared_effects, key) for key in self.by):
            yield t"{shared} is also in {by}, where each group has its own intercept already"
        conflicts = (
            (Option("absorb"), bool(self.absorb)),
            ("several outcomes or slopewise.each", bool(self.wide_role)),
            (Option("x", None), not self.has_slope),
            (Option("intercept", False), not self.intercept),
            (Option("se", self.se), self.serial),
            (Option("cluster", list(self.cluster)), len(self.cluster) > 1),
        )
        yield from (
            t"{shared} cannot be combined with {other}" for other, given in conflicts if given
        )

    @property
    def wide_role(self) -> str | None:
        """Which of "y" and "x" has several columns. The first key then names the column."""
        return "y" if isinstance(self.y, Each) else "x" if isinstance(self.x, Each) else None

    @property
    def has_slope(self) -> bool:
        return self.x is not None

    @property
    def log_x(self) -> bool:
        return self.log in ("x", "both")

    @property
    def log_y(self) -> bool:
        return self.log in ("y", "both")

    def is_logged(self, variable: str) -> bool:
        return variable in ("x", "y") and self.log in (variable, "both")

    @property
    def robust(self) -> bool:
        return self.se != "classical"

    @property
    def serial(self) -> bool:
        return self.se in SERIAL_VCOV_TYPES

    def build_negative_weight_error(self) -> SlopewiseError:
        return SlopewiseError(t"{Option('weights', self.weights)} has a negative value")

    @property
    def numbers(self) -> dict[str, Column]:
        """The numeric columns, by their internal names."""
        given = dict(
            y=self.y, x=self.x, w=self.weights, **dict(zip(self.control_keys, self.controls))
        )
        return {role: column for role, column in given.items() if column is not None}

    @property
    def keys(self) -> list[str]:
        """The internal names of the `by` columns."""
        return [f"key{i}" for i in range(len(self.by))]

    @property
    def cluster_keys(self) -> list[str]:
        return [f"cluster{i}" for i in range(len(self.cluster))]

    @property
    def cell_keys(self) -> list[str]:
        """The internal keys of the rows that share an intercept."""
        return [*self.keys, *self.absorb_keys]

    @property
    def moment_keys(self) -> list[str]:
        """The internal keys of the rows that share a cell and their clusters."""
        return [*self.cell_keys, *self.cluster_keys]

    @property
    def absorb_keys(self) -> list[str]:
        return [f"cell{i}" for i in range(len(self.absorb))]

    @property
    def control_keys(self) -> tuple[str, ...]:
        return tuple(f"c{i}" for i in range(len(self.controls)))

    @property
    def text_controls(self) -> list[list[int]]:
        """For each text control, the indexes of its dummies among the controls."""
        indexes: dict[tuple[str, int], list[int]] = {}
        for index, control in enumerate(self.controls):
            if isinstance(control, Dummy) and control.name:
                indexes.setdefault((control.name, index - control.index), []).append(index)
        return list(indexes.values())

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables of the moments, in elimination order."""
        return (*self.control_keys, "x", "y")

    @property
    def has_fixed_effects(self) -> bool:
        return bool(self.absorb) or self.shared_effects is not None

    @property
    def partialled(self) -> bool:
        """Whether controls or fixed effects are partialled out of x and y."""
        return bool(self.controls) or self.has_fixed_effects
