"""`simulate()`: the estimator's sampling distribution, by Monte Carlo with x held fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from slopewise.errors import Option, SlopewiseError
from slopewise.formulas.inference import compute_result_row
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.moments import Counts, CrossProducts
from slopewise.formulas.ols import Solution, Specification, solve_one_pass
from slopewise.formulas.ops import Lookup
from slopewise.formulas.residuals import RowFit
from slopewise.formulas.rows import MAX_MAGNITUDE
from slopewise.formulas.vcov_hc import HcSums, HcType, compute_hc_meat
from slopewise.model.options import Model, VcovType, normalize_choice
from slopewise.numeric.arrays import Array, evaluate, ops, run_in_threads
from slopewise.numeric.results import ResultBuffers, infer_one_pass

# A number, a value for each row, or a function from the array of x to either.
type FunctionOfX = float | Sequence[float] | np.ndarray | Callable[[np.ndarray], Any]

_VCOV_TYPES = ("classical", "hc0", "hc1", "hc2", "hc3")
# Samples are drawn a block at a time, so that a block's temporaries stay in the processor's cache.
_BLOCK_VALUES = 65_536
# Each run of blocks has a random stream of its own, which no choice of threads can change.
_BLOCKS_PER_STREAM = 4
_HC_COLUMNS = ("meat_0_0", "meat_0_1", "meat_1_1", "slope_leverage")


def draw_samples(
    *,
    n: int | None,
    reps: int,
    intercept: float,
    slope: float,
    x: Any,
    error_mean: FunctionOfX,
    error_sd: FunctionOfX,
    se: VcovType | Sequence[VcovType],
    level: float,
    seed: int | None,
) -> Draws:
    kinds: list[Any] = list(se) if isinstance(se, list | tuple) and se else [se]
    kinds = [normalize_choice("se", kind, _VCOV_TYPES) for kind in kinds]
    models = [Model(y="y", x="x", se=kind, level=level) for kind in dict.fromkeys(kinds)]
    for name, value, minimum in (("n", n, 3), ("reps", reps, 1), ("seed", seed, 0)):
        optional = value is None and name != "reps"
        if not optional and not (isinstance(value, Integral) and int(value) >= minimum):
            raise SlopewiseError(
                t"{Option(name, value)} is not valid; give a whole number from {minimum}"
            )
    for_x, for_errors = np.random.SeedSequence(seed).spawn(2)
    values = _build_regressor(x, n, np.random.default_rng(for_x))
    truth = {
        k: _to_numbers(k, v, 1).item() for k, v in dict(intercept=intercept, slope=slope).items()
    }
    mean, sd = (
        _to_numbers(name, given(values.copy()) if callable(given) else given, len(values))
        for name, given in dict(error_mean=error_mean, error_sd=error_sd).items()
    )
    if (sd < 0).any():
        raise SlopewiseError("error_sd is negative for some x")
    sampler = _Sampler(values, truth["intercept"] + truth["slope"] * values + mean, sd)
    sums = sampler.draw_sums(int(reps), models, for_errors)
    draws = [
        sampler.build_results(sums[model.se], model).select(
            pl.int_range(pl.len()).alias("rep"), pl.lit(model.se).alias("errors"), pl.all()
        )
        for model in models
    ]
    return Draws(pl.concat(draws), values, int(reps), level, truth, sampler.compute_true_sd())


def _to_numbers(name: str, given: Any, size: int | None) -> np.ndarray:
    try:
        values = np.array(given, np.float64)
    except TypeError, ValueError:
        raise SlopewiseError(f"{name} must give numbers, not {given!r}") from None
    size = values.size if size is None else size
    if values.shape not in ((), (size,)):
        raise SlopewiseError(
            f"{name} has shape {values.shape}; expected a number or {size} of them"
        )
    if not (np.abs(values) <= MAX_MAGNITUDE).all():
        raise SlopewiseError(f"{name} has a value that is missing, infinite or above 1e100")
    return values + np.zeros(size)


def _build_regressor(x: Any, n: int | None, generator: np.random.Generator) -> np.ndarray:
    size = 100 if n is None else int(n)
    if x is None:
        x = generator.standard_normal(size)
    elif hasattr(x, "rvs"):
        x, n = x.rvs(size=size, random_state=generator), size
    elif callable(x):
        x, n = x(generator, size), size
    values = _to_numbers("x", x, n)
    if len(values) < 3 or values.min() == values.max():
        raise SlopewiseError("x needs at minimum 3 values, and not all the same")
    return values


class _Sampler:
    """Draws y about its mean given x, and keeps only each sample's sums."""

    def __init__(self, x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> None:
        self.n, self.sd = len(x), sd
        self.dx = x - x.mean()
        self.dx -= self.dx.mean()
        # y is drawn less this offset, so that a high line costs the errors no digits.
        self.offset = mean.mean()
        self.mean = mean - self.offset
        sxx = np.einsum("i,i", self.dx, self.dx)
        self.x_mean, self.sxx = x.mean(), sxx

    def draw_sums(
        self, reps: int, models: list[Model], seeds: np.random.SeedSequence
    ) -> dict[str, dict[str, np.ndarray]]:
        """For each kind of error, the moments and any robust sums of every sample."""
        moments = {name: np.empty(reps) for name in ("y_mean", "sxy", "syy")}
        sandwiches = {
            model: {name: np.empty(reps) for name in _HC_COLUMNS}
            for model in models
            if model.robust
        }
        block = max(1, _BLOCK_VALUES // self.n)
        stream = block * _BLOCKS_PER_STREAM

        def fill_stream(first: int) -> None:
            own = np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, first))
            generator = np.random.Generator(np.random.SFC64(own))
            buffer = np.empty((block, self.n))
            for start in range(first, min(first + stream, reps), block):
                y = generator.standard_normal(out=buffer[: reps - start])
                index, found = slice(start, start + len(y)), self._center_draws(y)
                for name, column in moments.items():
                    column[index] = found[name]
                for model, columns in sandwiches.items():
                    for name, values in self._sum_meat(y, found, model).items():
                        columns[name][index] = values

        run_in_threads(fill_stream, range(0, reps, stream))
        return {model.se: moments | sandwiches.get(model, {}) for model in models}

    def _center_draws(self, y: np.ndarray) -> dict[str, np.ndarray]:
        """Turn standard normal draws into y less its mean, in index, and give their moments."""
        y *= self.sd
        y += self.mean
        means = y.mean(axis=1)
        y -= means[:, None]
        # Unlike a matrix product, einsum starts no threads of its own and always sums alike.
        sxy, syy = np.einsum("ij,j->i", y, self.dx), np.einsum("ij,ij->i", y, y)
        return dict(y_mean=means + self.offset, sxy=sxy, syy=syy)

    def _solve_samples(self, model: Model, get: Lookup[Array]) -> Solution[Array]:
        n, zero = ops.named("n", float(self.n)), ops.named("zero", 0.0)
        sums = Symmetric[Array]([[self.sxx, get("sxy")], [get("syy")]])
        products = CrossProducts(Counts(n, zero, zero, n), [self.x_mean, get("y_mean")], sums)
        return solve_one_pass(ops, Specification.from_model(model, {}), products)

    def _compute_hc_terms(self, model: Model, residuals: Array) -> HcSums[Array]:
        """Each row's terms if it had these residuals. x is fixed, so all samples share them."""
        regressors = [self.n**-0.5, self.dx / np.sqrt(self.sxx)]
        row = RowFit(1.0, regressors, residuals, self.dx, residuals)
        spec = Specification[Array].from_model(model, {})
        return compute_hc_meat(ops, spec, HcType.from_name(model.se), row)

    def _sum_meat(self, dy: Array, moments: dict[str, Array], model: Model) -> dict[str, Array]:
        residuals = dy - (moments["sxy"] / self.sxx)[:, None] * self.dx
        squares, unit = (
            np.square(residuals, out=residuals),
            self._compute_hc_terms(model, np.ones(self.n)),
        )
        meat = unit.meat.to_columns("meat")
        sums = {name: np.einsum("ij,j->i", squares, terms) for name, terms in meat.items()}
        return sums | dict(slope_leverage=unit.slope_leverage.max())

    def build_results(self, sums: dict[str, Array], model: Model) -> pl.DataFrame:
        buffers = ResultBuffers(0, len(sums["sxy"]))

        def compute_results(get: Lookup[Array]) -> dict[str, Array]:
            return compute_result_row(infer_one_pass(model, self._solve_samples(model, get), get))

        evaluate(compute_results, sums, out=buffers.arrays)
        return pl.DataFrame(buffers.build_columns(()))

    def compute_true_sd(self) -> dict[str, float]:
        """The estimates' exact standard deviations, which are linear in the errors."""
        slope_weights = self.dx / self.sxx * self.sd
        intercept_weights = self.sd / self.n - self.x_mean * slope_weights
        return dict(
            intercept=float(np.linalg.norm(intercept_weights)),
            slope=float(np.linalg.norm(slope_weights)),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """The fits of many samples from one known model."""

    # A row per kind of error and sample: `rep`, `errors` and the result row.
    draws: pl.DataFrame
    x: np.ndarray
    reps: int
    level: float
    truth: dict[str, float]
    theory_sd: dict[str, float]

    @property
    def n(self) -> int:
        return len(self.x)

    @cached_property
    def table(self) -> pl.DataFrame:
        """A row per term and kind of error: bias, spread, mean standard error and coverage."""
        tables = []
        for term, true in self.truth.items():
            estimate, low, high = (pl.col(term + end) for end in ("", "_low", "_high"))
            statistics = self.draws.group_by("errors", maintain_order=True).agg(
                true=pl.lit(true),
                mean=estimate.mean(),
                bias=estimate.mean() - true,
                sd=estimate.std(),
                theory_sd=pl.lit(self.theory_sd[term]),
                mean_se=pl.col(f"{term}_se").mean(),
                coverage=((low <= true) & (high >= true)).mean(),
            )
            tables.append(statistics.select(pl.lit(term).alias("term"), pl.all()))
        return pl.concat(tables)
