"""Student's t for arrays: SciPy's values, at a few nanoseconds each when many share a df."""

from functools import lru_cache
from typing import Any

import numpy as np

# With z² = df·ln(1 + t²/df), the function ln p + z²/2 is so smooth that cubics through knots give
# p to 11 digits. The knots are evenly spaced in z / (z + _KNOT_OFFSET), so closest where its
# curvature is largest. Beyond the last one, p is below 1e-280.
_KNOT_COUNT = 1_500
_KNOT_OFFSET = 7.0
_MAX_Z = 36
_KNOT_SCALE = _KNOT_COUNT * (_MAX_Z + _KNOT_OFFSET) / _MAX_Z
_UNDERFLOW_Z = 39
_MIN_VALUES_PER_TABLE = 256
_MIN_VALUES_FOR_TABLES = 2_048


def t_p(t: Any, df: Any) -> Any:
    """The two-sided p-value; NaN where t is."""
    if np.size(t) < _MIN_VALUES_FOR_TABLES:
        return _compute_exact_p(t, df)
    df = np.broadcast_to(df, t.shape)
    distinct, indexes, counts = _find_distinct(df)
    has_table = (counts >= _MIN_VALUES_PER_TABLE) & (distinct >= 1)
    if not has_table.any():
        return _compute_exact_p(t, df)
    tables = np.concatenate([_fit_cubics(value) for value in distinct[has_table].tolist()], axis=1)
    z_squared = df * np.log1p(t * t / df)
    z = np.fmin(np.sqrt(z_squared), _MAX_Z)
    position = _KNOT_SCALE * z / (z + _KNOT_OFFSET)
    knot = position.astype(np.intp)
    position -= knot
    if len(distinct) > 1:
        first_knot = (np.cumsum(has_table) - 1).clip(0) * (_KNOT_COUNT + 1)
        knot += first_knot[indexes]
    p = tables[0].take(knot)
    for coefficient in tables[1:]:
        p *= position
        p += coefficient.take(knot)
    p -= 0.5 * z_squared
    np.exp(np.minimum(p, 0.0, out=p), out=p)
    # For the smallest df, t² overflows before the last knot.
    is_outside = z_squared > (_MAX_Z**2 if distinct[has_table][0] > 3 else 400)
    is_outside &= z_squared < _UNDERFLOW_Z**2
    remaining = np.flatnonzero(is_outside if has_table.all() else is_outside | ~has_table[indexes])
    p[remaining] = _compute_exact_p(t[remaining], df[remaining])
    return p


def t_crit(level: Any, df: Any) -> Any:
    """The t beyond which, on both sides together, lies 1 − level."""
    from scipy.special import stdtrit

    if np.size(df) < 8:
        return -stdtrit(df, (1 - level) / 2)
    distinct, indexes, _ = _find_distinct(df)
    return -stdtrit(distinct, (1 - level) / 2)[indexes]


def _compute_exact_p(t: Any, df: Any) -> Any:
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(t))


def _find_distinct(df: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
    """The distinct values in df, the index of each value among them, and their counts."""
    low, high = df.min(), df.max()
    if low == high:
        return df[:1], 0, np.array([df.size])
    if not high - low < 8 * df.size or (df != np.floor(df)).any():
        return np.unique(df, return_inverse=True, return_counts=True)
    steps = (df - low).astype(np.intp)
    counts = np.bincount(steps)
    present = np.flatnonzero(counts)
    return present + low, (np.cumsum(counts > 0) - 1)[steps], counts[present]


@lru_cache(maxsize=1_024)
def _fit_cubics(df: float) -> np.ndarray:
    """For each knot, the cubic through it, the one before and two after; highest power first."""
    position = np.arange(-1, _KNOT_COUNT + 3)
    z = _KNOT_OFFSET * position / (_KNOT_SCALE - position)
    with np.errstate(all="ignore"):
        t = np.sqrt(df * np.expm1(z * z / df))
        p = _compute_exact_p(t, df)
        p[0] = 2 - p[0]  # the smooth continuation to a negative t
        smooth = np.nan_to_num(np.log(p) + z * z / 2, posinf=0.0, neginf=0.0)
    before, at, after, last = smooth[:-3], smooth[1:-2], smooth[2:-1], smooth[3:]
    cubic = (last - before) / 6 + (at - after) / 2
    square = (before + after) / 2 - at
    return np.array([cubic, square, after - at - square - cubic, at])
