"""A model bound to a table: the mapping between the user's columns and internal names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast, get_args

import polars as pl

from slopewise.engines import ColumnInfos, Expression, Rows
from slopewise.engines.polars import PolarsRows, parse_condition
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.dummies import encode_text_controls, sort_levels
from slopewise.estimation.wide import KEY_NAMES, get_wide_columns, unpivot_columns
from slopewise.estimation.wide_sums import UnpivotedRows
from slopewise.formulas.ols import Specification
from slopewise.formulas.rows import clean_row
from slopewise.model.expression_names import name_expression
from slopewise.model.options import MAX_CONTROLS, Column, Dummy, Each, Model
from slopewise.model.scales import (
    Scale,
    check_order,
    get_control_names,
    get_scales,
    get_type_family,
)
from slopewise.sources.base import Role, Source
from slopewise.sources.exception_translation import internal_computation

_SAMPLE_ROWS = 50_000
_ROLES = get_args(Role)


@dataclass(frozen=True)
class Design:
    model: Model
    # The user's name and the type of each internal column.
    column_infos: ColumnInfos
    scales: dict[str, Scale]
    # Every pass is known to see the same rows, so none has to check that.
    is_immutable: bool = False
    # The rows already have `demeaned_{index}`, `singleton` and `root_bread_0` from their cells.
    is_demeaned: bool = False

    @property
    def x_name(self) -> str | None:
        return self.column_infos["raw_x"].name if self.model.has_slope else None

    @property
    def y_name(self) -> str:
        return self.column_infos["raw_y"].name

    @property
    def key_names(self) -> list[str]:
        return [self.column_infos[key].name for key in self.model.keys]

    @property
    def column_labels(self) -> list[str]:
        """The names of several outcomes or regressors, which are the values of the first key."""
        return cast("pl.Enum", self.column_infos["key0"].dtype).categories.to_list()

    @property
    def control_names(self) -> list[str]:
        return get_control_names(
            self.model, {v: self.column_infos[f"raw_{v}"].name for v in self.scales}
        )

    def to_picklable(self) -> Design:
        """The design without DuckDB's or Spark's own expressions, which cannot be pickled."""

        picklable = str | pl.Expr | None

        def get_picklable(internal: str, user: Column) -> Column:
            if isinstance(user, Dummy):
                return (
                    user if isinstance(user.column, picklable) else replace(user, column=user.name)
                )
            if isinstance(user, Each):
                return Each(tuple(self.column_labels))
            return user if isinstance(user, picklable) else self.column_infos[internal].name

        model = self.model
        scalar_options = dict(
            y="raw_y", x="raw_x", weights="raw_w", order_by="time", shared_effects="shared"
        )
        list_options = dict(by=model.keys, absorb=model.absorb_keys, cluster=model.cluster_keys)
        list_options["controls"] = [f"raw_{c}" for c in model.control_keys]
        options = {
            o: get_picklable(internal, getattr(model, o)) for o, internal in scalar_options.items()
        }
        options |= {
            o: list(map(get_picklable, keys, getattr(model, o))) for o, keys in list_options.items()
        }
        where = model.where if isinstance(model.where, pl.Expr | None) else str(model.where)
        return replace(self, model=replace(model, where=where, **options))

    def get_exact_scale(self, variable: str) -> Scale | None:
        """A variable's scale, if its values are integer ticks that a float may round."""
        scale = self.scales.get(variable)
        logged = dict(x=self.model.log_x, y=self.model.log_y).get(variable)
        return scale if scale and scale.exact and not logged else None

    @property
    def remainder_variables(self) -> list[str]:
        """The variables of mixed types, whose exact value is the float plus its remainder."""
        return [
            v for v, s in self.scales.items() if s.has_remainder and not self.model.is_logged(v)
        ]

    @property
    def row_columns(self) -> list[str]:
        """The prepared columns that a later pass reads, besides the clusters."""
        model = self.model
        exact = [f"raw_{v}" for v in model.variables if self.get_exact_scale(v)]
        names = [*model.cell_keys, *model.variables, *exact]
        names += [f"{variable}_remainder" for variable in self.remainder_variables]
        if model.order_by is not None:
            names.append("time")
        if model.weights is not None:
            names.append("w")
        return names

    @cached_property
    def spec(self) -> Specification[Any]:
        """The model as the formulas read it. It holds only constants, so it suits any element."""
        return Specification.from_model(self.model, self.scales)

    def restore_names(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A result table with the user's names on its keys."""
        keys = dict(zip(self.model.keys, self.key_names))
        result_names = [name for name in frame.columns if name not in keys]
        names = keys | resolve_name_conflicts(keys.values(), result_names)
        frame = frame.clone()
        frame.columns = [names[name] for name in frame.columns]
        return frame


def build_design(model: Model, column_infos: ColumnInfos) -> Design:
    roles = {role: column_infos[f"raw_{role}"] for role in model.numbers}
    return Design(model, column_infos, get_scales(model, roles))


def resolve_name_conflicts(
    user_names: Iterable[str], result_names: Iterable[str]
) -> dict[str, str]:
    """Prefix each result column with `slr_` until it collides with none of the user's."""
    taken, names = set(user_names), {}
    for name in result_names:
        names[name] = name
        while names[name] in taken:
            names[name] = f"slr_{names[name]}"
        taken.add(names[name])
    return names


def get_model_columns(model: Model) -> dict[str, Column]:
    """The user's columns that the model reads, by internal name."""
    columns = {
        **dict(zip(model.keys, model.by)),
        **{f"raw_{role}": user for role, user in model.numbers.items()},
        **dict(zip(model.absorb_keys, model.absorb)),
        **dict(time=model.order_by, shared=model.shared_effects),
        **dict(zip(model.cluster_keys, model.cluster)),
    }
    return {
        internal: user.column if isinstance(user, Dummy) else user
        for internal, user in columns.items()
        if user is not None
    }


def get_source_columns(model: Model) -> dict[str, Column]:
    """As `get_model_columns`, with each of several outcomes or regressors as its own column."""
    columns = get_model_columns(model).items()
    return {name: user for name, user in columns if not isinstance(user, Each)} | get_wide_columns(
        model
    )


def get_role(model: Model, internal: str) -> Role:
    if internal.startswith("wide"):
        return "number"
    if internal in (model.keys[:-1] if model.categorical else model.keys):
        return "key"
    if internal in (*model.moment_keys, "shared"):
        return "factor"
    if internal.startswith("raw_c"):
        return "control"
    return "order" if internal == "time" else "number"


def get_required_columns(
    model: Model, extra: Iterable[Column] = ()
) -> tuple[dict[str, Role], bool]:
    """The role of each column that the model names, and whether it may read other columns too."""
    uses: list[tuple[Column, Role]] = [
        (user, get_role(model, internal)) for internal, user in get_source_columns(model).items()
    ]
    uses += [(user, "input") for user in extra]
    try:
        uses += [] if model.where is None else [(parse_condition(model.where), "input")]
    except SlopewiseError:  # SQL for another engine
        return {}, True
    roles: dict[str, Role] = {}
    needs_all_columns = False
    for user, role in uses:
        if isinstance(user, str):
            names = [user]
        elif isinstance(user, pl.Expr) and not user.meta.has_multiple_outputs():
            names = user.meta.root_names()
            role = role if user.meta.is_column_selection(allow_aliasing=True) else "input"
        else:
            names, needs_all_columns = [], True
        for name in names:
            roles[name] = min(role, roles.get(name, role), key=_ROLES.index)
    return roles, needs_all_columns


def prepare_rows(
    rows: Rows, model: Model, extra: Mapping[str, Column] | None = None, *, carry: bool = False
) -> tuple[Rows, Design]:
    """The rows under internal names. The variables and w are as fitted, or null if dropped."""
    if model.where is not None:
        rows = rows.apply_where(model.where)
    if model.y is None:
        raise SlopewiseError(t"{Option('y')} must be a column")
    by_keys = model.keys[bool(model.wide_role) :]
    rows, column_infos = rows.select_columns(
        {**get_source_columns(model), **(extra or {})},
        carry=carry,
        group_keys=by_keys[:-1] if model.categorical else by_keys,
        numbers={*(f"raw_{role}" for role in model.numbers), *get_wide_columns(model)},
    )
    rows, column_infos = encode_text_controls(rows, model, column_infos)
    wide = rows
    if model.wide_role:
        taken = [column_infos[key].name for key in by_keys]
        (key_name,) = resolve_name_conflicts(taken, [KEY_NAMES[model.wide_role]]).values()
        rows, column_infos = unpivot_columns(rows, model, column_infos, key_name)
    design = build_design(model, column_infos)
    if len(set(design.key_names)) < len(model.by):
        raise SlopewiseError(
            t"{Option('by')} names a column twice: {design.key_names}; give each an alias"
        )

    if "time" in column_infos:
        check_order(column_infos["time"])

    m = rows.ops
    complete: Expression = True
    for name in (*model.absorb_keys, "time", "category", "shared", *model.cluster_keys):
        if name in column_infos:
            present = ~m.is_null(m.col(name))
            if column_infos[name].dtype.is_float():
                present = m.between(m.col(name), -1.7e308, 1.7e308)
            complete = present if complete is True else complete & present
    values = {role: rows.to_float(f"raw_{role}", scale) for role, scale in design.scales.items()}
    clean = partial(clean_row, m, log_x=model.log_x, log_y=model.log_y, has_labels=complete)
    rows = rows.with_columns(**clean(values))
    if model.wide_role and isinstance(rows, PolarsRows) and isinstance(wide, PolarsRows):
        frame = wide.frame.with_columns(**clean(values | {model.wide_role: pl.lit(1.0)}))
        rows = UnpivotedRows(
            rows.frame,
            rows.label,
            rows.large,
            wide=frame,
            wide_schema=wide.schema,
            key_dtype=cast("pl.Enum", column_infos["key0"].dtype),
        )
    return rows, design


def expand_text_controls(rows: Rows, model: Model, extra: Mapping[str, Column] | None) -> Model:
    """The model with a `Dummy` for each level of a text control, apart from the first."""
    controls = {f"text{i}": c for i, c in enumerate(model.controls) if not isinstance(c, Dummy)}
    infos = rows.select_columns(controls)[1] if controls else {}
    texts = {key: c for key, c in controls.items() if get_type_family(infos[key].dtype) == "text"}
    if not texts:
        return model
    numeric = replace(model, controls=[c for key, c in controls.items() if key not in texts])
    rows = prepare_rows(rows, numeric, {**(extra or {}), **texts})[0]
    for key in ("y", *texts):
        rows = rows.filter(~rows.ops.is_null(rows.ops.col(key)))
    expanded: list[Column] = []
    # Without an intercept, the first text control keeps all its levels, as in R.
    keeps_reference = not model.intercept
    for position, (key, control) in enumerate(controls.items(), 1):
        if key not in texts:
            expanded.append(control)
            continue
        name = name_expression(control, infos[key].name)
        max_count = MAX_CONTROLS - len(expanded) - (len(controls) - position) + 1 - keeps_reference
        for part in (rows.head(_SAMPLE_ROWS), rows):
            values = part.aggregate([key], {"n": ("rows", "y")}).head(max_count + 1).collect()[key]
            if len(values) > max_count:
                raise SlopewiseError(
                    t"{Option('controls')} takes at most {MAX_CONTROLS} columns and dummies in "
                    t"all, and text column {name!r} has more than {max_count} levels; merge the "
                    t"rare levels, or give the column to {Option('absorb')}"
                )
        levels = tuple(sort_levels(values))
        # A single level keeps its dummy, so that a null still drops its row.
        indexes = range(0 if keeps_reference else 1, len(levels)) or [0]
        expanded += [Dummy(control, index, name, levels) for index in indexes]
        keeps_reference = False
    return replace(model, controls=expanded)


def read[T](
    source: Source,
    model: Model,
    job: Callable[[Rows, Design], T],
    extra: Mapping[str, Column] | None = None,
    *,
    again: bool = False,
    allow_text_controls: bool = False,
) -> T:
    """Run a job on the source's prepared rows. `again` says that an earlier call read them."""
    roles, needs_all_columns = get_required_columns(model, (extra or {}).values())
    # An expression may be random, even where the source never changes.
    arguments = [*get_source_columns(model).values(), model.where]
    is_stable = source.is_immutable or (source.in_memory and not again)
    is_immutable = is_stable and all(isinstance(user, str | None) for user in arguments)

    def run_job(rows: Rows) -> T:
        expanded = expand_text_controls(rows, model, extra) if allow_text_controls else model
        rows, design = prepare_rows(rows, expanded, extra)
        with internal_computation(rows):
            return job(rows, replace(design, is_immutable=is_immutable))

    return (source.read_all_columns if needs_all_columns else source.read)(run_job, roles)
