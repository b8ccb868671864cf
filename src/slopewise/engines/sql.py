"""The base of the DuckDB and Spark engines, which both run SQL text."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from slopewise.engines import Aggregate, ColumnInfos, Expression, Order, Rows
from slopewise.engines.sqltext import Sql, SqlOps, to_literal
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.formulas.moments import get_product_columns
from slopewise.model.options import Column
from slopewise.model.scales import Scale


def render_moment_aggregates(variables: Sequence[str]) -> dict[str, str]:
    """The aggregates that give the moments of columns that end in y and are null together."""
    first = variables[0]
    functions = dict(n="count(y)")  # regr_count has only 32 bits in DuckDB
    functions |= {f"{v}_mean": f"regr_avgx(y, {v})" for v in variables}
    for name, (a, b) in get_product_columns(variables).items():
        functions[name] = f"regr_sxx(y, {a})" if a == b else f"regr_sxy({b}, {a})"
    functions |= dict(y_mean=f"regr_avgy(y, {first})", syy=f"regr_syy(y, {first})")
    return functions


def _render_aggregate(function: str, source: str) -> str:
    if function == "distinct":
        return f"count(distinct {source})"
    return "count(*)" if function == "rows" else f"{function}({source})"


@dataclass(frozen=True)
class _Window:
    clause: str
    has_variable_lag: bool

    def lag(self, value: Sql, steps: int) -> Sql:
        return Sql(f"lag({value}, {steps}) over ({self.clause})")

    def lag_by(self, value: Sql, steps: Sql, most: int) -> Sql:
        if self.has_variable_lag:
            return Sql(f"lag({value}, cast({steps} as int)) over ({self.clause})")
        recent = f"collect_list({to_literal(value)}) over ({self.clause} rows {most} preceding)"
        return Sql(f"try_element_at({recent}, -1 - cast({steps} as int))")

    def sum_cumulatively(self, value: Sql) -> Sql:
        return Sql(f"sum({to_literal(value)}) over ({self.clause} rows unbounded preceding)")


class SqlRows(Rows):
    ops = SqlOps
    label: str
    wide_integer: str
    # The text whose UTF-8 bytes are given in hexadecimal, which needs no escaping.
    hex_to_text: str
    row_number: str
    # Whether the offset of `lag` may be a column.
    has_variable_lag = True
    # The smallest value of the string column {}, compared as bytes, and without a collation.
    binary_minimum: str

    @abstractmethod
    def _select(self, values: Sequence[str]) -> Self: ...

    @abstractmethod
    def _group_by(self, keys: Sequence[str], values: Sequence[str]) -> Self: ...

    @abstractmethod
    def _select_user_columns(self, columns: Mapping[str, Column]) -> tuple[Self, ColumnInfos]: ...

    @abstractmethod
    def _find_collated(self, names: Sequence[str]) -> list[str]:
        """Those of the string columns in which different strings may compare as equal."""

    @abstractmethod
    def _render_ticks(self, name: str, dtype: pl.DataType) -> str: ...

    def _reject_polars_expression(self, expression: Column) -> None:
        if isinstance(expression, pl.Expr):
            raise SlopewiseError(
                f"a Polars expression cannot run on {self.label}; "
                "give a column name, or SQL text for where"
            )

    def to_schema_frame(self) -> pl.LazyFrame:
        columns = {f"own{index}": name for index, name in enumerate(self.columns)}
        return pl.LazyFrame(schema=pl.Schema(self._select_user_columns(columns)[1].values()))

    def select_columns(
        self,
        columns: Mapping[str, Column],
        *,
        carry: bool = False,
        group_keys: Sequence[str] = (),
        numbers: Collection[str] = (),
    ) -> tuple[Self, ColumnInfos]:
        known = self.columns
        for user in columns.values():
            self._reject_polars_expression(user)
            if isinstance(user, str) and user not in known:
                raise build_missing_column_error(user, known, self.label)
        own = {f"own{i}": name for i, name in enumerate(known)} if carry else {}
        rows, column_infos = self._select_user_columns({**columns, **own})
        strings = [name for name in columns if column_infos[name].dtype == pl.String]
        for name in rows._find_collated(strings):
            rows = rows._with_canonical_labels(name)
        return rows, {internal: column_infos[internal] for internal in columns}

    def _with_canonical_labels(self, name: str) -> Self:
        """Give equal strings one spelling, which a group's label would not keep between passes."""
        labels = self._group_by([name], [f"{self.binary_minimum.format(name)} as label"])
        rows = self.with_row_index()  # a join does not preserve the row order
        joined = rows.join(labels, [name]).with_columns(**{name: Sql("label")})
        return joined.select(rows.columns)

    def _decimal_to_string(self, name: str, dtype: pl.Decimal) -> str:
        """All the digits of a decimal, in positional notation."""
        return f"cast({name} as string)"

    def to_float(self, name: str, scale: Scale) -> Expression:
        if scale.temporal:
            ticks = self._render_ticks(name, scale.dtype)
            return Sql(f"cast({ticks} as double)") / scale.per_unit
        return Sql(f"cast({name} as double)")

    def match_text(self, name: str, text: str) -> Expression:
        return Sql(f"(cast({name} as string) = {self.hex_to_text.format(text.encode().hex())})")

    def subtract_ticks(self, name: str, origin: str, scale: Scale) -> Expression:
        ticks = name
        if scale.temporal:
            ticks = self._render_ticks(name, scale.dtype)
        elif isinstance(scale.dtype, pl.Decimal):
            # Multiplying by the scale could overflow the widest decimal; its digits cannot.
            ticks = f"replace({self._decimal_to_string(name, scale.dtype)}, '.', '')"
        wide = self.wide_integer
        # Spark rounds a double to 17 digits in a cast to a decimal, but not in one to a bigint.
        origin = f"coalesce(cast(try_cast({origin} as bigint) as {wide}), cast({origin} as {wide}))"
        return Sql(f"cast(cast({ticks} as {wide}) - {origin} as double)")

    def with_columns(self, **values: Expression) -> Self:
        kept = [name for name in self.columns if name not in values]
        return self._select([*kept, *(f"{to_literal(v)} as {name}" for name, v in values.items())])

    def select(self, names: Sequence[str]) -> Self:
        return self._select(names)

    def aggregate(
        self, keys: Sequence[str], sums: Mapping[str, Aggregate], *, moments: Sequence[str] = ()
    ) -> Self:
        values = {name: _render_aggregate(*aggregate) for name, aggregate in sums.items()}
        if moments:
            values |= render_moment_aggregates(moments)
        return self._group_by(keys, [f"{value} as {name}" for name, value in values.items()])

    def with_row_index(self) -> Self:
        if "position" in self.columns:
            return self
        return self.with_columns(position=Sql(self.row_number))

    def sort_within_groups(self, keys: Sequence[str], time: str | None) -> tuple[Self, Order]:
        partition = f"partition by {', '.join(keys)} " if keys else ""
        window = f"{partition}order by {f'{time}, ' if time else ''}position"
        return self.with_row_index(), _Window(window, self.has_variable_lag)


def render_join_condition(keys: Sequence[str]) -> str:
    return " and ".join(f"a.{key} is not distinct from b.{key}" for key in keys) or "true"
