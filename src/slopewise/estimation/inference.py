"""From the columns of the groups to their `Inference`, under the model's kind of standard error."""

import polars as pl

from slopewise.estimation.design import Design
from slopewise.estimation.fixed_effects import solve_groups
from slopewise.estimation.shared_effects import infer_shared_effects
from slopewise.estimation.vcov import ClassicalVcov, HcVcov, VcovEstimator
from slopewise.estimation.vcov_ar1 import Ar1Vcov
from slopewise.estimation.vcov_cluster import ClusterVcov
from slopewise.estimation.vcov_hac import HacVcov
from slopewise.formulas.inference import Inference
from slopewise.formulas.ops import Lookup
from slopewise.model.options import VcovType
from slopewise.numeric.arrays import Array, evaluate, ops
from slopewise.numeric.results import ResultBuffers, compute_result_columns

_VCOV_ESTIMATORS: dict[VcovType, type[VcovEstimator]] = {
    "classical": ClassicalVcov,
    "hc0": HcVcov,
    "hc1": HcVcov,
    "hc2": HcVcov,
    "hc3": HcVcov,
    "cr1": ClusterVcov,
    "cr3": ClusterVcov,
    "hac": HacVcov,
    "ar1": Ar1Vcov,
}


def get_vcov_estimator(design: Design) -> VcovEstimator:
    return _VCOV_ESTIMATORS[design.model.se](design)


def infer_groups(design: Design, get: Lookup[Array]) -> Inference[Array]:
    if design.spec.has_shared_effects:
        return infer_shared_effects(design, get)
    solution = solve_groups(design, get)
    return Inference(ops, solution, get_vcov_estimator(design).compute_vcov(solution, get))


def build_result_table(design: Design, groups: pl.DataFrame) -> pl.DataFrame:
    """The internal keys and the result row."""
    buffers = ResultBuffers(len(design.model.controls), groups.height)
    evaluate(
        lambda get: compute_result_columns(infer_groups(design, get)),
        groups,
        fill_null=0.0,
        out=buffers.arrays,
    )
    keys = [groups[key] for key in design.model.keys]
    return pl.DataFrame([*keys, *buffers.build_columns(design.control_names)])
