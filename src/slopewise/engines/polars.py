"""The Polars engine."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl
import polars.selectors as cs

from slopewise.engines import Aggregate, ColumnInfos, Expression, Order, Rows, Table
from slopewise.engines.conditions import localize_condition, preserve_literal_offsets
from slopewise.engines.integer_overflow import widen_integers
from slopewise.errors import Option, SlopewiseError, build_missing_column_error
from slopewise.formulas.moments import get_product_columns
from slopewise.model.options import Column
from slopewise.model.scales import ColumnInfo, Scale

_SAMPLE_ROWS = 100_000
_MAX_POLARS_GROUPS = 30_000
_MAX_IN_MEMORY_ROWS = 30_000_000
# Types that DuckDB cannot import from Arrow, at any depth of nesting.
_POLARS_ONLY_TYPES = re.compile(r"Int128|Float16|Extension|Object")


class PolarsOps:
    sqrt, abs, ln, exp, floor = pl.Expr.sqrt, pl.Expr.abs, pl.Expr.log, pl.Expr.exp, pl.Expr.floor
    is_null, between = pl.Expr.is_null, pl.Expr.is_between
    col, coalesce = pl.col, pl.coalesce

    @staticmethod
    def named(name: str, value: Expression) -> Expression:
        return value

    @staticmethod
    def where(condition: Expression, then: Expression, otherwise: Expression) -> Expression:
        if isinstance(condition, bool):
            return then if condition else otherwise
        return pl.when(condition).then(then).otherwise(otherwise)

    @staticmethod
    def null_unless(condition: Expression, value: Expression) -> Expression:
        return pl.when(condition).then(value)

    @staticmethod
    def greatest(value: Expression, bound: Expression) -> Expression:
        return value.clip(lower_bound=bound)

    @staticmethod
    def least(value: Expression, bound: Expression) -> Expression:
        return value.clip(upper_bound=bound)


def column(name: Column) -> pl.Expr:
    """A column by its literal name, whereas `pl.col` reads * and ^a$ as patterns."""
    if isinstance(name, str):
        is_pattern = name == "*" or name.startswith("^")
        return cs.by_name(name).as_expr() if is_pattern else pl.col(name)
    if isinstance(name, pl.Expr):
        return name
    raise SlopewiseError(f"expected a column name or a Polars expression, got {name!r}")


def parse_condition(where: Column) -> pl.Expr:
    if not isinstance(where, str):
        return column(where)
    try:
        return pl.sql_expr(preserve_literal_offsets(where))
    except pl.exceptions.PolarsError as error:
        raise SlopewiseError(
            t"{Option('where', where)} is not a valid SQL condition: {error}"
        ) from None


def to_float(value: pl.Expr, scale: Scale) -> pl.Expr:
    if scale.temporal:
        return value.to_physical().cast(pl.Float64) / scale.per_unit
    return value if scale.dtype == pl.Float64 else value.cast(pl.Float64)


def build_moment_aggregates(variables: Mapping[str, pl.Expr]) -> dict[str, pl.Expr]:
    """Only aggregates that the streaming engine reduces itself.

    The sums of products are per row, and still have to be multiplied by n.
    """
    means = {f"{name}_mean": value.mean() for name, value in variables.items()}
    products = {
        name: variables[a].var(ddof=0) if a == b else pl.cov(variables[a], variables[b], ddof=0)
        for name, (a, b) in get_product_columns(list(variables)).items()
    }
    return dict(n=variables["y"].count()) | means | products


def build_aggregate(function: str, source: str) -> pl.Expr:
    if function == "rows":
        return pl.len()
    return getattr(pl.col(source), "n_unique" if function == "distinct" else function)()


def sort_by_time(frame: pl.LazyFrame, keys: Sequence[str], time: str | None) -> pl.DataFrame:
    """The rows sorted by keys and then by `time`, with `run` numbering the groups.

    Gathering each group's rows keeps their order and is much faster than a sort, and event data
    is usually sorted by time already.
    """
    if keys:
        groups = frame.group_by(keys).agg(pl.all()).sort(keys).with_row_index("run")
        table = groups.explode(cs.exclude("run", *keys), empty_as_null=False).collect()
    else:
        table = frame.with_columns(run=0).collect()
    if time is None:
        return table
    run, now = pl.col("run"), pl.col(time)
    is_decreasing = (run == run.shift()) & (now < now.shift())
    is_comparable = not table[time].has_nulls() and not table[time].dtype.is_nested()
    if is_comparable and not table.select(is_decreasing.any()).item():
        return table
    return table.sort("run", time, maintain_order=True)


def _reads_other_rows(expression: pl.Expr, schema: pl.Schema) -> bool:
    # A literal Series is not row separable, but already has a value for each row of the frame.
    is_literal = expression.meta.is_literal(allow_aliasing=True)
    return not is_literal and not expression.meta.is_row_separable(schema=schema)


class _SortedOrder:
    """Sorted once, a lag is a plain shift that must not cross into another group."""

    def lag(self, value: pl.Expr, steps: int) -> pl.Expr:
        return pl.when(pl.col("run") == pl.col("run").shift(steps)).then(value.shift(steps))

    def lag_by(self, value: pl.Expr, steps: pl.Expr, most: int) -> pl.Expr:
        row = pl.int_range(pl.len()) - steps.cast(pl.Int64)
        row = pl.when(row >= 0).then(row)
        return pl.when(pl.col("run") == pl.col("run").gather(row)).then(value.gather(row))

    def sum_cumulatively(self, value: pl.Expr) -> pl.Expr:
        return value.cum_sum().over(pl.col("run").set_sorted())


@dataclass(frozen=True)
class PolarsRows(Rows):
    frame: pl.LazyFrame
    label: str = "the data"
    # The rows may not fit in memory. With many groups Polars' memory grows with the rows and
    # DuckDB's does not, so DuckDB then aggregates what Polars streams to it.
    large: bool = False
    # Timestamp columns that were converted to UTC from an offset that Polars does not support.
    offset_columns: Collection[str] = field(default=(), kw_only=True)
    _cardinality_cache: dict[tuple[str, ...], bool] = field(default_factory=dict)

    ops = PolarsOps

    def _with_frame(self, frame: pl.LazyFrame) -> PolarsRows:
        return PolarsRows(frame, self.label, self.large, self._cardinality_cache)

    @property
    def columns(self) -> list[str]:
        return self.schema.names()

    @cached_property
    def schema(self) -> pl.Schema:
        return self.frame.collect_schema()

    def to_schema_frame(self) -> pl.LazyFrame:
        return self.frame

    def _check_names(self, columns: Sequence[Column]) -> None:
        known = self.schema
        for user in columns:
            for name in [user] if isinstance(user, str) else user.meta.root_names():
                if name not in known:
                    raise build_missing_column_error(name, known.names(), self.label)

    def apply_where(self, condition: Column) -> PolarsRows:
        condition, schema = parse_condition(condition), self.schema
        self._check_names([condition])
        condition = localize_condition(condition, schema, self.offset_columns)
        return self._with_frame(self.frame.filter(widen_integers(condition, schema)))

    def select_columns(
        self,
        columns: Mapping[str, Column],
        *,
        carry: bool = False,
        group_keys: Sequence[str] = (),
        numbers: Collection[str] = (),
    ) -> tuple[PolarsRows, ColumnInfos]:
        values = {internal: column(user) for internal, user in columns.items()}
        self._check_names(list(columns.values()))
        names = {internal: self._get_output_name(user) for internal, user in columns.items()}
        schema = self.schema
        expressions = {key: user for key, user in columns.items() if isinstance(user, pl.Expr)}
        for internal, user in expressions.items():
            values[internal] = widen_integers(user, schema, is_label=internal not in numbers)
        for internal, user in expressions.items():
            if group_keys and internal not in group_keys and _reads_other_rows(user, schema):
                values[internal] = values[internal].over(values[key] for key in group_keys)
        if carry:
            values |= {f"own{i}": pl.nth(i) for i in range(len(schema))}
        rows = self._with_frame(self.frame.select(**values))
        column_infos = {key: ColumnInfo(name, rows.schema[key]) for key, name in names.items()}
        return rows, column_infos

    def _get_output_name(self, user: Column) -> str:
        if isinstance(user, str):
            return user
        names = self.frame.select(user).collect_schema().names()
        if len(names) != 1:
            raise SlopewiseError(
                f"expected one column, but {user} selects {len(names)}; give a list with an "
                "expression for each"
            )
        return names[0]

    def to_float(self, name: str, scale: Scale) -> Expression:
        return to_float(pl.col(name), scale)

    def match_text(self, name: str, text: str) -> Expression:
        return pl.col(name).cast(pl.String) == text

    def subtract_ticks(self, name: str, origin: str, scale: Scale) -> Expression:
        ticks = pl.col(name).to_physical().cast(pl.Int128)
        return (ticks - pl.col(origin).to_physical().cast(pl.Int128)).cast(pl.Float64)

    def with_columns(self, **values: Expression) -> PolarsRows:
        return self._with_frame(self.frame.with_columns(**values))

    def filter(self, condition: Expression) -> PolarsRows:
        return self._with_frame(self.frame.filter(condition))

    def select(self, names: Sequence[str]) -> PolarsRows:
        return self._with_frame(self.frame.select(names))

    def unpivot(
        self, labels: Mapping[str, str], index: Sequence[str], key_dtype: pl.Enum, value: str
    ) -> PolarsRows:
        frame = self.frame.unpivot(
            list(labels), index=index, variable_name="key0", value_name=value
        )
        keys = pl.col("key0").replace_strict(labels, return_dtype=key_dtype)
        return self._with_frame(frame.with_columns(key0=keys))

    def concat(self, others: Sequence[PolarsRows]) -> PolarsRows:
        return self._with_frame(pl.concat(rows.frame for rows in (self, *others)))

    def head(self, n: int) -> PolarsRows:
        return PolarsRows(self.frame.head(n), self.label)

    def aggregate(
        self, keys: Sequence[str], sums: Mapping[str, Aggregate], *, moments: Sequence[str] = ()
    ) -> PolarsRows:
        inputs = {*keys, *(source for function, source in sums.values() if function != "rows")}
        if self.large and keys and self._is_exportable(inputs) and self._has_many_groups(keys):
            from slopewise.engines.duckdb import aggregate_stream

            groups = aggregate_stream(self.frame, keys, sums, moments=moments)
            return PolarsRows(groups.lazy(), self.label)
        values = {name: build_aggregate(*aggregate) for name, aggregate in sums.items()}
        if moments:
            values |= build_moment_aggregates({name: pl.col(name) for name in moments})
        frame = self.frame.group_by(keys).agg(**values) if keys else self.frame.select(**values)
        frame = frame.with_columns(
            pl.col(name) * pl.col("n") for name in get_product_columns(moments)
        )
        return PolarsRows(frame, self.label)

    def _is_exportable(self, names: Collection[str]) -> bool:
        schema = self.schema
        return not any(_POLARS_ONLY_TYPES.search(str(schema[name])) for name in names)

    def _has_many_groups(self, keys: Sequence[str]) -> bool:
        if tuple(keys) not in self._cardinality_cache:
            sample = self.frame.select(keys).head(_SAMPLE_ROWS).collect()
            key_count, half_key_count = sample.n_unique(), sample.head(_SAMPLE_ROWS // 2).n_unique()
            # In rows sorted by key the sample has few groups, but their count grows linearly.
            is_growing = key_count > max(_MAX_POLARS_GROUPS / 30, 1.8 * half_key_count)
            has_many = key_count > _MAX_POLARS_GROUPS or is_growing
            # With about one row per group, Polars needs no more memory, and is faster.
            if has_many and key_count > 0.975 * _SAMPLE_ROWS:
                has_many = self.frame.select(pl.len()).collect().item() > _MAX_IN_MEMORY_ROWS
            self._cardinality_cache[tuple(keys)] = has_many
        return self._cardinality_cache[tuple(keys)]

    def join(
        self, other: PolarsRows | Table, keys: Sequence[str], *, inner: bool = False
    ) -> PolarsRows:
        right = other.frame.lazy()
        if not keys:
            only_row = right.collect()
            values = {name: pl.lit(only_row[name]).first() for name in only_row.columns}
            return self.with_columns(**values)
        joined = self.frame.join(
            right,
            keys,
            "inner" if inner else "left",
            nulls_equal=True,
            maintain_order="left",
            build_side="force_right",
        )
        # An inner join keeps only the groups of `other`.
        has_few_groups = (
            inner and isinstance(other, Table) and other.frame.height < _MAX_POLARS_GROUPS
        )
        return PolarsRows(joined, self.label) if has_few_groups else self._with_frame(joined)

    def with_row_index(self) -> PolarsRows:
        return self._with_frame(self.frame.with_row_index("position"))

    def sort_within_groups(self, keys: Sequence[str], time: str | None) -> tuple[PolarsRows, Order]:
        frame = sort_by_time(self.frame, keys, time).lazy()
        return replace(self._with_frame(frame), large=False), _SortedOrder()

    def cache(self) -> PolarsRows:
        return self._with_frame(self.collect().lazy())

    def collect(self) -> pl.DataFrame:
        return self.frame.collect(engine="streaming")

    def export(self, names: Mapping[str, str]) -> pl.LazyFrame:
        return self.frame.select(pl.col(internal).alias(name) for internal, name in names.items())
