"""statsmodels, pyfixest, fereg and Spark, with our calls that need the same setup."""

import os
import sys
from importlib import import_module
from pathlib import Path

import polars as pl

from contenders.common import build_column_getter, get_control_names, scan_input


def prepare_statsmodels_loop(path, keys, job="fit"):
    import numpy as np
    import statsmodels.api as sm

    def fit_ols(group, **options):
        return sm.OLS(group["y"].to_numpy(), sm.add_constant(group["x"].to_numpy())).fit(**options)

    def compute_inference(result):
        return result.pvalues, result.conf_int(), result.rsquared, result

    def fit_dummies(group):
        design = np.column_stack([np.ones(len(group)), group["k"] == "mid", group["k"] == "top"])
        return compute_inference(sm.OLS(group["y"].to_numpy(), design).fit())[-1].bse[1:]

    def compute_influence(group):
        result = fit_ols(group)
        statistics = result.get_influence()
        # Its externally studentized residuals refit once per row, so they are left out.
        return (
            result.fittedvalues,
            statistics.hat_matrix_diag,
            statistics.resid_studentized_internal,
            statistics.cooks_distance[0],
        )

    jobs = dict(
        fit=lambda g: compute_inference(fit_ols(g))[-1].params[1:],
        cluster=lambda g: compute_inference(
            fit_ols(g, cov_type="cluster", cov_kwds={"groups": g["c"].to_numpy()})
        )[-1].bse[1:],
        hac=lambda g: fit_ols(
            g, cov_type="HAC", cov_kwds={"maxlags": 7, "use_correction": True}
        ).bse[1:],
        contrast=fit_dummies,
        predict=lambda g: (
            fit_ols(g).get_prediction([[1, 25], [1, 40], [1, 70]]).summary_frame()["mean"]
        ),
        augment=lambda g: compute_influence(g)[-1],
    )
    columns = [*keys, "x", "y", *dict(cluster=["c"], contrast=["k"]).get(job, [])]

    def run():
        frame = scan_input(path).select(columns).collect().to_pandas()
        return np.concatenate([jobs[job](group) for _, group in frame.groupby(keys)])

    return run, pl.Series


def prepare_statsmodels_formula(path, keys):
    import statsmodels.formula.api as smf

    frame = scan_input(path).collect().to_pandas()
    return lambda: smf.ols("y ~ x", frame).fit(), lambda result: pl.Series([result.params["x"]])


def prepare_fixed_effects(path, keys, absorb, peer=None, controls=1, se="cr1"):
    """Fixed effects a and b, with CR1 by a, which all three libraries have."""
    controls = get_control_names(controls)
    frame = scan_input(path).select("x", "y", *absorb, *controls).collect()
    if peer is None:
        import slopewise as sw

        options = dict(controls=controls, absorb=absorb, cluster="a", se=se)
        return lambda: sw.fit(frame, "y", "x", **options).table, build_column_getter("slope_se")
    feols, frame = import_module(peer).feols, frame if peer == "fereg" else frame.to_pandas()
    formula = f"y ~ {' + '.join(['x', *controls])} | {' + '.join(absorb)}"
    return (
        lambda: feols(formula, frame, vcov={"CRV1": "a"}, lean=True),
        lambda fitted: pl.Series([fitted.se()["x"]]),
    )


def prepare_spark(path, keys, peer=False, stay=False):
    from pyspark.sql import SparkSession, functions

    import slopewise as sw

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "4g",
        "spark.sql.shuffle.partitions": "2",
    }
    frame = (
        SparkSession.builder.master("local[*]")
        .config(map=settings)
        .getOrCreate()
        .read.parquet(str(Path(path).parent))
    )
    regr = [functions.expr(f"regr_{name}(y, x) as {name}") for name in ("slope", "intercept", "r2")]

    def run():
        if peer:
            return pl.DataFrame(frame.groupBy(*keys).agg(*regr).toArrow())
        if stay:
            return pl.DataFrame(sw.fit_in_spark(frame, "y", "x", keys).toArrow())
        return sw.fit(frame, "y", "x", keys).table

    run()  # the JVM compiles as it goes
    return run, build_column_getter("slope")
