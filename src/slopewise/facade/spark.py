"""`fit_in_spark()`: a result table that is too large for the driver."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from slopewise.engines import Rows
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.design import expand_text_controls, prepare_rows, resolve_name_conflicts
from slopewise.estimation.estimates import fit_tables
from slopewise.estimation.inference import build_result_table
from slopewise.estimation.wide import expand_columns
from slopewise.model.options import Column, Columns, Model
from slopewise.sources import open_source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from slopewise.engines.spark import SparkRows


def fit_in_spark(
    frame: DataFrame, y: Column, x: Column | None, by: Columns = None, **options: Any
) -> DataFrame:
    """The table of `fit` as a Spark frame, in no particular order. No group reaches the driver.

    The executors run the formulas, so slopewise must be installed on them.
    """
    if not hasattr(frame, "sparkSession"):
        raise SlopewiseError(f"fit_in_spark needs a Spark frame, not a {type(frame).__name__}")
    source = open_source(frame)
    model = expand_columns(source, Model(y=y, x=x, by=by, **options))
    if model.shared_effects is not None:
        raise SlopewiseError(
            t"{Option('shared_effects')} cannot be combined with fit_in_spark, since all groups "
            t"are fitted together; use slopewise.fit"
        )
    return source.read(partial(_build_result_frame, model), None)


def _build_result_frame(model: Model, source_rows: Rows) -> DataFrame:
    distributed = replace(cast("SparkRows", source_rows), partition_keys=model.keys)
    rows, design = prepare_rows(distributed, expand_text_controls(source_rows, model, None))
    design = design.to_picklable()
    result: DataFrame = fit_tables(rows, design)[1].apply(partial(build_result_table, design)).frame
    # Spark parses dots and backticks in a name, so the keys are renamed last.
    result_names = resolve_name_conflicts(design.key_names, result.columns[len(model.by) :])
    return result.toDF(*design.key_names, *result_names.values())
