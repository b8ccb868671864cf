"""Fixed effects on rows in memory, where the moments of cells would only be a copy of them."""

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce
from operator import iadd

import numpy as np
import polars as pl

from slopewise.engines import Rows, Table
from slopewise.engines.polars import PolarsRows
from slopewise.estimation.design import Design
from slopewise.estimation.inference import get_vcov_estimator
from slopewise.estimation.residuals import build_group_projections
from slopewise.estimation.vcov_cluster import ClusterVcov
from slopewise.formulas.linalg import Gram, Symmetric, factorize, to_columns
from slopewise.formulas.moments import Counts, Moments, PseudoObservation, PseudoObservationGram
from slopewise.formulas.precision import MAX_CONDITION_NUMBER, RankTest, is_constant
from slopewise.formulas.residuals import Projection, fit_row
from slopewise.formulas.rows import FLAG_COLUMNS
from slopewise.formulas.segments import Segments
from slopewise.formulas.vcov_cluster import ClusterSums
from slopewise.model.options import Column, is_same_column
from slopewise.numeric.arrays import BLOCK, Array, ops, run_in_threads, to_arrays, to_frame
from slopewise.numeric.demean import Demeaned, FixedEffects, sum_products
from slopewise.numeric.levels import Levels, encode_levels
from slopewise.numeric.merging import to_moment_frame
from slopewise.numeric.segments import find_segment_starts, sort_by_keys

# Cells with this many rows each, among the first rows, are summed more quickly by the engine.
MAX_ROWS_PER_CELL = 20
SAMPLE_ROWS = 20_000
# The most values that are loaded from a source outside memory, with one and two fixed effects. The
# moments of pairs of levels usually take more memory than their rows.
MAX_LOADED_VALUES = {1: 8_000_000, 2: 60_000_000}
# If the fixed effects and earlier variables leave less than this share of a variable's standard
# deviation, one solve and the cross-products give fewer than 9 digits.
MIN_RESIDUAL_SHARE = 0.01
MAX_BLOCK_VALUES = 4_000_000


def load_rows(rows: Rows, design: Design, *, in_memory: bool) -> pl.DataFrame | None:
    """A copy of the prepared rows sorted by group, or None if the moments of cells serve better."""
    model = design.model
    if not (model.absorb and isinstance(rows, PolarsRows)) or model.se == "ar1":
        return None
    if len(model.absorb) == 1 and model.by and not model.robust:
        return None  # one pass is quicker than sorting the rows
    flags = [name for name in FLAG_COLUMNS if name in rows.columns]
    frame = rows.frame.select(*design.row_columns, *model.cluster_keys, *flags)
    sample = frame.select(model.cell_keys).head(SAMPLE_ROWS).collect()
    if sample.height >= MAX_ROWS_PER_CELL * sample.n_unique():
        return None
    max_rows = MAX_LOADED_VALUES[len(model.absorb)] // len(frame.collect_schema())
    if not in_memory and frame.select(pl.len()).collect().item() > max_rows:
        return None
    loaded = frame.collect(engine="in-memory")
    if "n_negative" in flags and loaded["n_negative"].count():
        raise model.build_negative_weight_error()
    copied = pl.DataFrame([_copy_column(column) for column in loaded])
    return sort_by_keys(copied, model.keys) if _are_ticks_exact(copied, design) else None


def _copy_column(column: pl.Series) -> pl.Series:
    """The fit keeps its rows, so they must not share buffers that pandas or NumPy can change."""
    if column.dtype in (pl.Float64, pl.Int64) and not column.has_nulls():
        return pl.Series(column.name, column.to_numpy(writable=True))
    return pl.concat([column[:1], column[1:]], rechunk=True)


def _are_ticks_exact(frame: pl.DataFrame, design: Design) -> bool:
    """Whether floats hold integers exactly, and decimals and times to 9 digits of a tick."""
    if any(frame[f"{variable}_remainder"].abs().sum() for variable in design.remainder_variables):
        return False
    return all(
        (frame[variable].abs() * scale.per_unit <= max_ticks).all()
        for variable in design.model.variables
        if (scale := design.get_exact_scale(variable))
        for max_ticks in [2.0**52 if scale.per_unit == 1 else MAX_CONDITION_NUMBER]
    )


@np.errstate(all="ignore")
def fit_loaded_rows(frame: pl.DataFrame, design: Design) -> Table | None:
    """The groups as `fit_tables` gives them, or None if only the moments of cells can tell."""
    model = design.model
    used = frame.drop_nulls("y")
    if used.is_empty():
        return None
    rows = DemeanedRows(used, replace(design, is_immutable=True, is_demeaned=True))
    if (moments := rows.compute_moments()) is None:
        return None
    groups = rows.add_vcov_sums(moments)
    if used.height == frame.height and not model.log_y:
        return groups
    nonpositive = pl.col("n_nonpositive").count() if model.log_y else pl.lit(0)
    counts = dict(n_dropped=pl.col("y").null_count(), n_nonpositive=nonpositive)
    totals = frame.group_by(model.keys).agg(**counts) if model.keys else frame.select(**counts)
    # This adds the groups whose rows were all dropped.
    joined = Table(groups.frame.drop(counts)).join(Table(totals), model.keys).frame
    filled = joined.with_columns(pl.exclude(model.keys).fill_null(0))
    return Table(filled.cast(dict.fromkeys(counts, pl.Int64)))


class DemeanedRows:
    """The used rows, sorted by group. `compute_moments` sets their variables' `residuals`."""

    def __init__(self, frame: pl.DataFrame, design: Design) -> None:
        self.frame, self.design, self.threads = frame, design, frame.height > BLOCK
        self.groups = Segments(find_segment_starts(frame, design.model.keys), frame.height)
        self.weight = None if design.model.weights is None else frame["w"].to_numpy()
        levels = [encode_levels(frame[key], self.groups) for key in design.model.absorb_keys]
        self.fixed_effects = FixedEffects(levels, self.groups, self.weight)
        self.residuals: list[Array] = []

    def _demean_variable(self, variable: str, *, precise: bool) -> Demeaned:
        values, groups = self.frame[variable].to_numpy(), self.groups
        mean = groups.sum(self.fixed_effects.apply_weight(values)) / groups.sizes
        if precise:  # within these bounds, the mean of a constant is exact
            mean = mean.clip(*(f.reduceat(values, groups.starts) for f in (np.minimum, np.maximum)))
        return self.fixed_effects.demean(values, mean, precise=precise)

    def compute_moments(self, *, precise: bool = False) -> pl.DataFrame | None:
        """Each group's moments, as `absorb_fixed_effects` gives them."""
        model, groups, resolutions = self.design.model, self.groups, self.design.spec.resolutions
        weight = groups.sizes.astype(float) if self.weight is None else groups.sum(self.weight)
        demean = partial(self._demean_variable, precise=precise)
        variables = run_in_threads(demean, model.variables, threads=self.threads)
        self.residuals, between_sds, magnitudes = [v.residuals for v in variables], [], []
        for variable, resolution in zip(variables, resolutions):
            if (is_absorbed := variable.is_absorbed(resolution) & (variable.total_sd > 0.0)).any():
                if len(model.absorb) == 1:
                    return None  # the moments of cells test each level at its own magnitude
                variable.residuals[groups.repeat(is_absorbed)] = 0.0
            sd = np.sqrt((variable.total_sd**2 - variable.residual_sd**2).clip(0.0))
            is_rounding = is_constant(sd, np.minimum(abs(variable.mean), resolution.max_magnitude))
            between_sds.append(np.where(is_rounding, 0.0, sd))
            magnitudes.append(abs(variable.mean) + sd)
        rank_test = RankTest(ops, weight, magnitudes, resolutions)
        ldl = factorize(ops, self._build_gram(precise), rank_test)
        if not precise and not all(
            (pivot >= weight * (MIN_RESIDUAL_SHARE * variable.total_sd) ** 2).all()
            for pivot, variable in zip(ldl.pivots, variables)
        ):
            return self.compute_moments(precise=True)
        means, zero = [variable.mean for variable in variables], np.zeros(len(weight))
        moments = Moments[Array](
            Counts(groups.sizes, zero, zero, weight), means, [zero] * len(means), ldl
        )
        columns = moments.to_columns(model.variables) | to_columns("between_sd", between_sds[:-1])
        counts = self.fixed_effects.count_effects(model.absorb_keys)
        columns |= {name: count.astype(float) for name, count in counts.items()}
        keys = [self.frame[key].gather(groups.starts) for key in model.keys]
        return to_moment_frame(columns, keys, len(weight))

    def _build_gram(self, precise: bool) -> Gram[Array]:
        groups, residuals, weight = self.groups, self.residuals, self.weight
        if precise:
            rows = PseudoObservation[Array](np.ones(1) if weight is None else weight, residuals)
            return PseudoObservationGram([rows], groups.sum, groups.repeat)
        weighted = residuals if weight is None else [weight * values for values in residuals]
        return Symmetric[Array].build(
            len(residuals), lambda i, j: sum_products(weighted[i], residuals[j], groups)
        )

    def add_vcov_sums(self, moments: pl.DataFrame) -> Table:
        """The groups, with the sums that the model's `VcovEstimator` reads."""
        model, groups, first = self.design.model, Table(moments), self.fixed_effects.levels[0]
        estimator = get_vcov_estimator(self.design)
        frame = self.frame.with_columns(singleton=self.fixed_effects.flag_singletons())
        if isinstance(estimator, ClusterVcov):
            ways = {
                key: self._encode_cluster(key, c)
                for key, c in zip(model.cluster_keys, model.cluster)
            }
            rows = PolarsRows(
                frame.with_columns(**{key: way.codes for key, way in ways.items()}).lazy()
            )
            clusters = Table(self._sum_clusters(moments, ways))
            return estimator.accumulate_from_clusters(clusters, groups, rows, rows)
        frame = frame.with_columns(**to_columns("demeaned", self.residuals), root_bread_0=0.0)
        if len(model.absorb) == 1 and model.robust:
            frame = frame.with_columns(root_bread_0=(first.sum(self.weight) ** -0.5)[first.codes])
        return estimator.accumulate(PolarsRows(frame.lazy()), groups, groups)

    def _encode_cluster(self, key: str, column: Column) -> Levels:
        for absorbed, levels in zip(self.design.model.absorb, self.fixed_effects.levels):
            if is_same_column(absorbed, column):
                return levels
        return encode_levels(self.frame[key], self.groups)

    def _sum_clusters(self, moments: pl.DataFrame, ways: dict[str, Levels]) -> pl.DataFrame:
        """As `sum_clusters`, but labelled and indexed by codes, which is quicker than hashing."""
        model, spec = self.design.model, self.design.spec
        clusters = reduce(Levels.combine, ways.values())
        count = len(clusters.sizes)
        group_indexes = clusters.split(self.groups).locate(np.arange(count))
        projections = build_group_projections(self.design, moments).with_columns(root_bread_0=0.0)
        per_group = to_arrays(projections, projections.drop(model.keys).columns)
        # A block has a term for each pair of variables, and each thread has totals of its own.
        block_size = min(max(BLOCK // 2, count), MAX_BLOCK_VALUES // spec.term_count**2)
        starts = range(0, self.frame.height, block_size)
        thread_count = min(pl.thread_pool_size(), starts.stop // count // spec.term_count) or 1

        def sum_blocks(thread: int) -> dict[str, Array]:
            totals: dict[str, Array] = defaultdict(lambda: np.zeros(count))
            for start in starts[thread::thread_count]:
                block = slice(start, start + block_size)
                group = group_indexes[clusters.codes[block]] if model.keys else 0
                own = {name: values[group] for name, values in per_group.items()}
                projection = Projection.from_columns(own.__getitem__, spec.term_count)
                weight = 1.0 if self.weight is None else self.weight[block]
                row = fit_row(ops, projection, [values[block] for values in self.residuals], weight)
                for name, terms in ClusterSums.from_row(spec, row).to_columns().items():
                    clusters.add_block(totals[name], np.asarray(terms), start)
            return totals

        parts = run_in_threads(sum_blocks, range(thread_count), threads=self.threads, min_items=2)
        columns = {name: reduce(iadd, (part[name] for part in parts)) for name in parts[0]}
        singletons = np.bincount(clusters.codes[self.fixed_effects.singletons], minlength=count)
        columns |= dict(weight=clusters.sum(self.weight), counted_rows=clusters.sizes - singletons)
        for key, way in ways.items():
            columns[key] = np.arange(count)
            if len(ways) > 1:
                columns[key][clusters.codes] = way.codes
        return to_frame(columns, [moments[key].gather(group_indexes) for key in model.keys])
