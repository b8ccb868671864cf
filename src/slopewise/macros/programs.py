"""The formulas that the macros run. In SQL the options are values, and not Python branches."""

from dataclasses import replace

from slopewise.engines.sqltext import Sql
from slopewise.formulas.contrast import compute_welch_df
from slopewise.formulas.inference import Inference, compute_result_row
from slopewise.formulas.linalg import LDL, Symmetric, read_vector
from slopewise.formulas.moments import Counts, CrossProducts
from slopewise.formulas.ols import FixedEffects, Shift, Solution, Specification, solve_one_pass
from slopewise.formulas.ops import divide
from slopewise.formulas.precision import RankTest, Resolution, compute_sd, is_constant
from slopewise.formulas.residuals import Projection, fit_row
from slopewise.formulas.vcov import Vcov, apply_bread, compute_classical_vcov
from slopewise.formulas.vcov_cluster import (
    SINGULAR_TOLERANCE,
    ClusterSums,
    compute_cluster_leverage,
    compute_cluster_vcov,
    compute_dfbeta,
    factorize_without_cluster,
    find_unidentified_directions,
)
from slopewise.formulas.vcov_hc import HcSums, HcType, compute_hc_meat, compute_hc_vcov
from slopewise.macros.tracing import Columns, Schedule, Trace, refer_to

type Variables = tuple[str, ...]


def _build_spec(ops: Trace, variables: Variables = ("x", "y")) -> Specification[Sql]:
    # Whatever a control's type, doubles tell its values apart only as they do integers.
    resolutions = [Resolution[Sql](tick=float(name not in "xy")) for name in variables]
    has_controls, has_intercept = len(variables) > 2, ops.read("has_intercept")
    return Specification(
        resolutions=resolutions,
        has_intercept=has_intercept,
        reports_intercept=has_intercept & ~ops.read("absorbed") if has_controls else has_intercept,
        absorb_count=int(has_controls),
        level=ops.read("level"),
    )


def _solve_moments(ops: Trace, variables: Variables) -> Solution[Sql]:
    read, spec = ops.read, _build_spec(ops, variables)
    products = CrossProducts.from_columns(Counts.from_columns(read), read, variables)
    if not spec.control_count:
        return solve_one_pass(ops, spec, products)

    # With fixed effects, the means given here are the root mean squares of the cells' means, which
    # set the rounding of the demeaned values.
    between_sd = [Sql("0e0")] * (len(variables) - 1)
    effects = FixedEffects(ops.where(spec.has_intercept, read("n_cells"), 0.0), between_sd)
    solution = solve_one_pass(ops, spec, products, effects=effects)
    mean = [*products.mean[:-2], read("x_pooled"), read("y_pooled")]
    # With controls, an x that varies only between cells is collinear, and not constant.
    is_flat = is_constant(read("x_range") / 2.0, ops.abs(mean[-2])) | ~read("has_controls")
    x_constant = ops.named("x_constant", solution.precision.x_constant & is_flat)

    # A FLOAT column has fewer digits to tell x from a combination of the controls.
    resolutions = [Resolution(coarseness=read(f"{name}_coarseness")) for name in variables[:-1]]
    weight, ldl = products.counts.weight, solution.ldl
    magnitudes = [ops.abs(value) for value in solution.center]
    test = RankTest(ops, weight, magnitudes, resolutions, input_rounding=True)
    for name, pivot, total in zip(variables[:-1], ldl.pivots, products.sums.diagonal):
        sd = ops.named(f"{name}_sd", compute_sd(ops, total, weight))
        is_collinear = test.is_collinear(ldl, pivot, sd)
    sxx = ops.named("net_sxx", ops.where(read("has_float") & is_collinear, 0.0, solution.sxx))
    return replace(
        solution,
        mean=mean,
        ldl=LDL(ldl.lower, [*ldl.pivots[:-2], sxx, solution.rss]),
        precision=replace(solution.precision, x_constant=x_constant),
    )


def _read_hc_type(ops: Trace) -> HcType[Sql]:
    return HcType(*(ops.read("se") == name for name in ("hc1", "hc2", "hc3")))


def _select_vcov(ops: Trace, solution: Solution[Sql], meat: Symmetric[Sql]) -> Vcov[Sql]:
    """The classical, HC or cluster-robust vcov, as the columns `se` and `clustered` say."""
    read, size = ops.read, solution.spec.term_count
    sums, clustered = HcSums(meat, read("slope_leverage"), read("any_leverage")), read("clustered")
    n_singletons, df_nested = (read("n_singletons"), read("df_nested")) if size > 2 else (0.0, 0.0)
    classical = compute_classical_vcov(ops, solution)
    hc = compute_hc_vcov(ops, solution, _read_hc_type(ops), sums, n_singletons)
    cluster = compute_cluster_vcov(
        ops,
        solution,
        sums.meat,
        cluster_count=read("cluster_count"),
        max_leverage=sums.slope_leverage,
        n_singletons=n_singletons,
        df_nested=df_nested,
    )
    is_robust = ops.named("is_robust", clustered | ~(read("se") == "classical"))

    def select_entry(i: int, j: int) -> Sql:
        robust = ops.where(clustered, cluster.matrix[i, j], hc.matrix[i, j])
        return ops.named(
            f"covariance_{i}_{j}", ops.where(is_robust, robust, classical.matrix[i, j])
        )

    assert hc.noise_floor is not None
    return Vcov(
        Symmetric.build(size, select_entry),
        ops.named("df", ops.where(clustered, cluster.df, hc.df)),
        noise_floor=ops.named("min_variance", ops.where(is_robust, hc.noise_floor, 0.0)),
        slope_defined=~is_robust | ops.where(clustered, cluster.slope_defined, hc.slope_defined),
        others_defined=hc.others_defined,
    )


def _infer_classical(ops: Trace, solution: Solution[Sql]) -> Inference[Sql]:
    return Inference(ops, solution, compute_classical_vcov(ops, solution))


def _compute_typed_row(inference: Inference[Sql]) -> dict[str, Sql]:
    row = compute_result_row(inference)
    row |= {name: row[name].cast("bigint") for name in ("n", "n_dropped", "df")}
    return row | {"status": Sql(f"{row['status']} || scale_tag")}


def trace_classical_fit() -> Schedule:
    """From the moments of a simple regression to its result row."""
    ops = Trace()
    inference = _infer_classical(ops, _solve_moments(ops, ("x", "y")))
    inference.t_critical = ops.read("t_critical")
    return ops.schedule(_compute_typed_row(inference))


def trace_fit(variables: Variables) -> tuple[Schedule, Schedule]:
    """From moments to the solution, and from that and a later pass's meat to the result row."""
    ops = Trace()
    solution = _solve_moments(ops, variables)
    outputs = Projection.from_solution(ops, solution).to_columns()
    outputs["has_coef"] = _infer_classical(ops, solution).has_coef
    computed = {*ops.input_names, *ops.bindings, "n_singletons", "df_nested"}
    vcov = _select_vcov(ops, solution, Symmetric.from_columns(ops.read, "meat", len(variables)))
    if solution.spec.control_count:
        directions = Symmetric.from_columns(ops.read, "unidentified", len(variables))
        vcov.unidentified = apply_bread(ops, solution, directions)
    finish = ops.schedule(_compute_typed_row(Inference(ops, solution, vcov)), computed)
    return ops.schedule(outputs | refer_to(n for n in finish.inputs if n in computed)), finish


def trace_row_terms(variables: Variables) -> Schedule:
    """From a row's deviations from its center to its residual, HC meat and cluster terms."""
    ops = Trace()
    spec, projection = (
        _build_spec(ops, variables),
        Projection.from_columns(ops.read, len(variables)),
    )
    row = fit_row(ops, projection, [ops.read(f"d{name}") for name in variables], ops.read("w"))
    row.regressors = [ops.named(f"regressor_{i}", value) for i, value in enumerate(row.regressors)]
    hc = compute_hc_meat(ops, spec, _read_hc_type(ops), row)
    return ops.schedule(
        {"residual": row.residual, "slope_leverage": hc.slope_leverage}
        | {"any_leverage": hc.any_leverage}
        | hc.meat.to_columns("meat")
        | ClusterSums.from_row(spec, row).to_columns()
    )


def compute_cell_terms(size: int) -> Columns:
    """What a cluster's rows in one cell add to its sums, where the constant is the cell's dummy.

    CR3 works on the demeaned data, without that dummy. `net_hat` has it partialled out, and so
    shows what is left of x when the cluster's raw rows are dropped.
    """
    ops, sums = Trace(), ClusterSums.from_columns(Sql, size)
    if size == 2:
        return sums.to_columns()
    hat, remainder = sums.leverage, 1.0 - Sql("hat_0_0")
    net_hat = Symmetric[Sql].build(
        size - 1,
        lambda i, j: (
            hat[i + 1, j + 1]
            + ops.where(
                remainder > SINGULAR_TOLERANCE, hat[0, i + 1] * hat[0, j + 1] / remainder, 0.0
            )
        ),
    )
    demeaned = {
        name: ops.where(Sql("absorbed"), 0.0, value) if name.split("_")[1] == "0" else value
        for name, value in sums.to_columns().items()
    }
    return demeaned | net_hat.to_columns("net_hat")


def trace_cluster_terms(variables: Variables) -> Schedule:
    """From a cluster's sums to its influence function, and its terms of the meat."""
    ops, size = Trace(), len(variables)
    sums = ClusterSums.from_columns(ops.read, size)
    others = net_others = factorize_without_cluster(ops, sums)
    influence = [
        ops.named(f"influence_{index}", ops.where(ops.read("is_cr3"), dfbeta, score))
        for index, (dfbeta, score) in enumerate(zip(compute_dfbeta(ops, sums, others), sums.score))
    ]
    outputs = Symmetric.from_outer_product(influence, ops.read("way_factor")).to_columns("meat")
    if size > 2:
        net_hat = Symmetric.from_columns(ops.read, "net_hat", size - 1)
        net_others = factorize_without_cluster(ops, ClusterSums(sums.score[1:], net_hat))
        directions = find_unidentified_directions(ops, others).to_columns("unidentified")
        outputs |= {name: ops.null_unless(ops.read("is_cr3"), v) for name, v in directions.items()}
    outputs["slope_leverage"] = compute_cluster_leverage(_build_spec(ops), net_others)
    # A contrast needs the cluster's influence on the mean, and its share of the weight.
    return ops.schedule(
        outputs | {"influence_0": influence[0], "any_leverage": sums.leverage[0, 0]}
    )


def trace_contrast() -> Schedule:
    """A difference of two means, as the slope on a dummy with the other categories absorbed."""
    ops = Trace()
    read, zero = ops.read, Sql("0e0")
    weights = read("category_weight"), read("reference_weight")
    sxx = ops.named("sxx", divide(ops, weights[0], weights[0] + weights[1]) * weights[1])
    # This sxy explains the whole sum of squares between categories, so the residual is ss_within.
    sxy = ops.sqrt(sxx) * ops.sqrt(ops.greatest(read("syy") - read("ss_within"), 0.0))
    sums = Symmetric[Sql]([[sxx, sxy], [read("syy")]])
    solution = solve_one_pass(
        ops,
        Specification(resolutions=[Resolution()] * 2, reports_intercept=False, level=read("level")),
        CrossProducts(Counts.from_columns(read), [zero, read("y_mean")], sums),
        effects=FixedEffects(ops.greatest(read("n_categories") - 1, 0), [zero]),
    )
    solution.ldl = LDL([[], [read("mean_difference")]], [sxx, read("ss_within")])
    variance = read("variance")
    vcov = _select_vcov(ops, solution, Symmetric([[variance * sxx]]))
    inference = Inference(ops, solution, vcov)
    dfs = (
        ops.named(f"{role}_df", ops.greatest(1.0 / read(f"{role}_squared_leverage") - 1.0, 1.0))
        for role in ("category", "reference")
    )
    welch_df = compute_welch_df(ops.named("share", read("category_variance") / variance), *dfs)
    is_welch = inference.is_ok & (read("se") == "hc2")
    inference.df = ops.named("test_df", ops.where(is_welch, welch_df, vcov.df))
    statistics = inference.test(inference.estimate_term(-1))
    columns = dict(zip(("difference", *statistics._fields[1:]), statistics))
    return ops.schedule(columns | {"df": inference.df, "status": inference.status})


def trace_window() -> Schedule:
    """From the sums of a window's head and tail, each about its own base, to the result row."""
    ops = Trace()
    read = ops.read
    n = ops.named("n", read("head_weight") + read("tail_weight"))
    counts = Counts(n, read("window_rows") - n, read("n_nonpositive"), n)
    has_head, has_tail = read("head_weight") > 0, read("tail_weight") > 0
    bases = [
        ops.where(has_head, read(f"head_{v}"), ops.where(has_tail, read(f"tail_{v}"), 0.0))
        for v in "xy"
    ]
    # Move the tail's sums to the head's base.
    shift = [
        ops.named(
            f"{v}_shift", ops.where(has_head & has_tail, read(f"tail_{v}") - read(f"head_{v}"), 0.0)
        )
        for v in "xy"
    ]
    head, tail = (read_vector(read, f"{half}_sum", 2) for half in ("head", "tail"))
    moved = [ops.named("moved", t + read("tail_weight") * s) for t, s in zip(tail, shift)]
    products = Symmetric[Sql].build(
        2,
        lambda i, j: (
            read(f"head_product_{i}_{j}")
            + (read(f"tail_product_{i}_{j}") + (shift[i] * moved[j] + shift[j] * tail[i]))
        ),
    )
    totals = [ops.named("sum", a + b) for a, b in zip(head, moved)]
    shifted = CrossProducts.from_raw_sums(ops, counts, totals, products)

    # Convert from ticks to units. The base that is farther from the mean sets the error bound.
    ticks = [ops.greatest(read(f"{v}_ticks"), 1.0) for v in "xy"]
    gaps = [ops.named("gap", value) for value in shifted.mean]
    mean = [ops.named("mean", (base + gap) / tick) for base, gap, tick in zip(bases, gaps, ticks)]
    sums = Symmetric[Sql].build(
        2, lambda i, j: ops.named(f"sum_{i}_{j}", shifted.sums[i, j] / (ticks[i] * ticks[j]))
    )
    shifts = [
        Shift(
            ops.greatest(ops.abs(gap), ops.abs(gap - offset)) / tick,
            is_exact=read(f"{v}_ticks") > 0.0,
            is_rounded=read(f"{v}_rounded"),
        )
        for v, gap, offset, tick in zip("xy", gaps, shift, ticks)
    ]
    solution = solve_one_pass(
        ops, _build_spec(ops), CrossProducts(counts, mean, sums), shifts=shifts
    )
    return ops.schedule(_compute_typed_row(_infer_classical(ops, solution)))
