"""Predictions for new rows."""

from typing import Any

import numpy as np
import polars as pl

from slopewise.engines import ColumnInfos, Rows, Table
from slopewise.engines.polars import PolarsRows
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.centering import build_centers, compute_deviations
from slopewise.estimation.design import Design, get_model_columns, resolve_name_conflicts
from slopewise.estimation.dummies import encode_text_controls
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.inference import infer_groups
from slopewise.estimation.residuals import (
    build_cell_projections,
    build_group_projections,
    join_groups,
)
from slopewise.estimation.wide import get_wide_columns, unpivot_columns
from slopewise.formulas import prediction
from slopewise.formulas.inference import MIN_LEVEL_SHARE
from slopewise.formulas.linalg import Symmetric, dot, read_vector, residualize, to_columns
from slopewise.formulas.ops import Lookup
from slopewise.formulas.prediction import Predictor, Smearing
from slopewise.formulas.residuals import Projection
from slopewise.formulas.rows import is_usable, to_fitted_scale
from slopewise.model.options import Column, Model
from slopewise.model.scales import (
    MIXED_TYPES,
    ColumnInfo,
    get_common_dtype,
    get_scale,
    get_type_family,
)
from slopewise.numeric.arrays import Array, evaluate, ops, to_series


def predict(fit: Estimates, new: pl.DataFrame) -> pl.DataFrame:
    model, size = fit.model, fit.design.spec.term_count
    if model.shared_effects is not None:
        raise SlopewiseError(
            t"{Option('shared_effects')} cannot be combined with predict(); use augment() for the "
            t"fitted values of the source's rows"
        )
    if model.wide_role and (key_name := fit.design.key_names[0]) not in new.columns:
        labels = pl.Series(key_name, fit.design.column_labels, fit.groups.schema["key0"])
        new = new.join(labels.to_frame(), how="cross", maintain_order="left_right")
    rows, design = _prepare_new_rows(fit, new)
    cells = fit.cells
    for key in model.cell_keys:
        rows, cells = _unify_key_types(rows, cells, key, fit.design.column_infos[key].name)
    predictors = _build_predictors(fit, design).cast({k: cells.schema[k] for k in model.cell_keys})
    if len(model.absorb) == 2:
        pairs = rows.select(model.cell_keys).collect().unique()
        predictors = _extend_to_new_pairs(predictors, cells, pairs, model)
    rows = rows.join(Table(predictors), model.cell_keys)
    deviations = [pl.col(variable) for variable in model.variables]
    if model.intercept:
        deviations = compute_deviations(rows, design, exact=True)

    def compute_predictions(get: Lookup[Array]) -> dict[str, Array]:
        predictor, lower = (
            Predictor.from_columns(get, size),
            Projection.from_columns(get, size).lower,
        )
        point = [1.0, *residualize(ops, lower, read_vector(get, "deviation", size - 1), "net")]
        if model.intercept:  # the new rows' y is 0, so its deviation gives the cell's own mean
            center = -get(f"deviation_{size - 1}")
            predictor.coef = [center + 0.0 * predictor.coef[0], *predictor.coef[1:]]
        if model.absorb:
            # A robust variance of a cell's mean would need sums for every cell.
            root_bread, is_known = get("root_bread_0"), len(model.absorb) == 1 and not model.robust
            variance = ops.null_unless(is_known, predictor.observation_variance * root_bread**2)
            first_row = [variance, *predictor.vcov.rows[0][1:]]
            predictor.vcov = Symmetric([first_row, *predictor.vcov.rows[1:]])
            point[0] = ops.null_unless(~ops.is_null(root_bread), 1.0)
        predictor.observation_variance = predictor.observation_variance / get("w")
        for dummies in model.text_controls:  # a level that the group lacks has no prediction
            values, means = ([get(f"c{i}{suffix}") for i in dummies] for suffix in ("", "_mean"))
            share = dot(values, means) + (1.0 - sum(values)) * (1.0 - sum(means))
            point[0] = ops.null_unless(share > MIN_LEVEL_SHARE, point[0])
        smearing = Smearing.from_columns(get) if model.log_y else None
        columns = prediction.predict(ops, predictor, point, smearing)
        return {name: ops.null_unless(~np.isinf(v), v) for name, v in columns.items()}

    table = rows.with_columns(**to_columns("deviation", deviations)).collect()
    predictions = evaluate(compute_predictions, table)
    names = resolve_name_conflicts(new.columns, predictions)
    return new.hstack([to_series(names[name], values) for name, values in predictions.items()])


def _prepare_new_rows(fit: Estimates, new: pl.DataFrame) -> tuple[Any, Design]:
    """The new rows under internal names, and the design with their own types."""
    model, column_infos = fit.model, fit.design.column_infos
    names = {internal: named.name for internal, named in column_infos.items()}
    names |= {f"raw_{c}": name for c, name in zip(model.control_keys, fit.design.control_names)}
    names |= {f"raw_c{i}": model.controls[i].name for text in model.text_controls for i in text}
    regressors = [v for v in model.numbers if v not in ("y", "w")]
    required = [*model.cell_keys, *(f"raw_{v}" for v in regressors)]
    columns = {}
    for internal, user in get_model_columns(model).items():
        name = user if isinstance(user, str) else names[internal]
        is_weight = internal == "raw_w" and (_has_inputs(user, new) or name in new.columns)
        if internal in required or is_weight:
            columns[internal] = _select_new_column(user, name, new)
    if model.wide_role == "x":
        del columns["raw_x"]
        wide_columns = zip(get_wide_columns(model).items(), fit.design.column_labels)
        columns |= {
            wide: _select_new_column(user, name, new) for (wide, user), name in wide_columns
        }
    start: Rows = PolarsRows(new.lazy(), "the new rows")
    rows, types = start.select_columns(columns | {"row": pl.int_range(pl.len())})
    rows, types = encode_text_controls(rows, model, types)
    if model.wide_role == "x":
        rows, types = _select_own_regressor(rows, model, types)
    engine, scales = rows.ops, {}
    values = dict(x=pl.lit(0.0), y=pl.lit(0.0), w=pl.lit(1.0))
    for v in (v for v in model.numbers if f"raw_{v}" in types):
        scales[v] = get_scale(*types[f"raw_{v}"], model.per, role=v)
        if v != "w":
            _check_type_family(column_infos[f"raw_{v}"], scales[v].dtype)
        value, logged = rows.to_float(f"raw_{v}", scales[v]), v == "x" and model.log_x
        values[v] = engine.null_unless(
            is_usable(engine, value, logged or v == "w"), to_fitted_scale(engine, value, logged)
        )
    return rows.with_columns(**values), Design(model, column_infos, scales)


def _select_own_regressor(rows: Any, model: Model, types: ColumnInfos) -> tuple[Any, ColumnInfos]:
    """Each new row with the value of the regressor that its key names, or null for another key."""
    long, types = unpivot_columns(
        rows.select(["row", *get_wide_columns(model)]), model, types, "regressor"
    )
    as_text = dict(key0=pl.col("key0").cast(pl.String))
    return rows.with_columns(**as_text).join(long.with_columns(**as_text), ["row", "key0"]), types


def _has_inputs(user: Column, new: pl.DataFrame) -> bool:
    return isinstance(user, pl.Expr) and set(user.meta.root_names()) <= set(new.columns)


def _select_new_column(user: Column, name: str, new: pl.DataFrame) -> Column:
    """An expression if the new rows can compute it, or else the name of its result."""
    if not _has_inputs(user, new):
        return name
    if user.meta.is_row_separable(schema=new.schema):
        return user
    if name in new.columns and name not in user.meta.root_names():
        return name
    raise SlopewiseError(
        f"{user} depends on other rows, so the new rows would give it another meaning; give it "
        "an alias in the fit, and its values under that name here"
    )


def _check_type_family(fitted: ColumnInfo, dtype: pl.DataType) -> None:
    if fitted.dtype == MIXED_TYPES:
        return
    if dtype != pl.Null and get_type_family(dtype) != (kind := get_type_family(fitted.dtype)):
        raise SlopewiseError(f"column {fitted.name!r} was a {kind} in the fit, but is {dtype} here")


def _build_predictors(fit: Estimates, design: Design) -> pl.DataFrame:
    """Each cell's `Predictor` and `Projection`, with centers for rows of the types of `design`."""
    model = fit.model
    groups = build_group_projections(
        fit.design,
        fit.groups,
        extra=lambda get: Predictor.from_inference(infer_groups(fit.design, get)).to_columns(),
    )
    groups = groups.hstack([fit.groups[f"c{i}_mean"] for text in model.text_controls for i in text])
    if model.log_y:
        groups = join_groups(groups, fit.smearing, model.keys)
    if model.absorb:
        return join_groups(
            build_cell_projections(design, fit.cells, exact=True), groups, model.keys
        )
    return groups.hstack(build_centers(fit.groups, design, exact=True))


def _extend_to_new_pairs(
    predictors: pl.DataFrame, cells: pl.DataFrame, new: pl.DataFrame, model: Model
) -> pl.DataFrame:
    """The predictors of new pairs of absorbed values, which must be linked by the fitted rows.

    Each is that of a cell with the same second value, moved by the gap between the first effects.
    """
    first, second = ([*model.keys, key] for key in model.absorb_keys)
    effects = [f"{v}_effect" for v in model.variables]
    seen = predictors.hstack(cells.select("component", *effects)).drop_nulls("root_bread_0")
    own = seen.select(*first, "component", pl.col(effects).name.prefix("own_")).unique(first)
    linked = new.join(own, first, nulls_equal=True).join(
        seen.drop(first[-1]).unique(second), [*second, "component"], nulls_equal=True
    )
    return linked.with_columns(
        pl.col(f"center_correction_{index}") + pl.col(f"own_{effect}") - pl.col(effect)
        for index, effect in enumerate(effects)
    )


def _unify_key_types(
    rows: Any, predictors: pl.DataFrame, key: str, name: str
) -> tuple[Any, pl.DataFrame]:
    """Give a key one type on both sides, without making unequal values equal."""
    new_dtype, fitted_dtype = rows.frame.collect_schema()[key], predictors.schema[key]
    if isinstance(fitted_dtype, pl.Enum) and (
        new_dtype.is_numeric() or new_dtype in (pl.Boolean, pl.Date)
    ):
        # An ordered pandas category of such values was fitted under their labels.
        labels = rows.with_columns(**{key: pl.col(key).cast(pl.String)})
        if labels.select([key]).collect()[key].is_in(fitted_dtype.categories.implode()).any():
            rows, new_dtype = labels, pl.String()
    if (common := get_common_dtype(fitted_dtype, new_dtype)) is None:
        raise SlopewiseError(
            f"column {name!r} was {fitted_dtype} in the fit, but is {new_dtype} here"
        )
    return rows.with_columns(**{key: pl.col(key).cast(common)}), predictors.cast({key: common})
