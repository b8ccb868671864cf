"""Sums over many windows of one series, at a cost that does not depend on their length.

Each window is cut at a pivot that lies inside it, and is a running sum leftward from the pivot
plus one rightward. Windows of similar length share pivots. Nothing is ever subtracted, so a value
outside a window leaves no trace in it; and values are measured from the pivot's own, so a large
offset costs no digits.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, repeat

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slopewise.formulas.linalg import Symmetric, to_columns


class WindowSums:
    """The variables, as floats or whole ticks, padded so that no running sum reads past an end."""

    def __init__(self, variables: Sequence[np.ndarray], max_length: int) -> None:
        self.padding = max(max_length, 1)
        self.values = [np.pad(v, self.padding, "edge" if len(v) else "constant") for v in variables]
        products = Symmetric.build(len(variables), lambda i, j: 0.0).to_columns("product")
        self.names = [*to_columns("base", variables), *to_columns("sum", variables), *products]

    def compute(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """The raw sums of the windows, each variable measured from its `base`."""
        max_length = int(lengths.max(initial=0))
        if not max_length:
            return {name: np.zeros(len(starts)) for name in self.names}
        # Most windows are nearly the longest. To spare a copy, each of the others first takes
        # the bounds of one that is, and is then summed with those down to half its length.
        is_long = lengths >= (max_length + 1) // 2
        substitute = np.maximum.accumulate(
            np.where(is_long, np.arange(len(is_long)), is_long.argmax())
        )
        out = list(self._sum_similar(starts[substitute], lengths[substitute]))
        others = np.flatnonzero(~is_long)
        while len(others):
            is_similar = lengths[others] >= (lengths[others].max() + 1) // 2
            members, others = others[is_similar], others[~is_similar]
            empty = not lengths[members[0]]
            sums = repeat(0.0) if empty else self._sum_similar(starts[members], lengths[members])
            for column, values in zip(out, sums):
                column[members] = values
        return dict(zip(self.names, out))

    def _sum_similar(self, starts: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
        spacing = int(lengths.min())
        pivot = (starts + (spacing - 1)) // spacing * spacing
        is_new = np.ones(len(pivot), bool)
        np.not_equal(pivot[1:], pivot[:-1], out=is_new[1:])
        pivots, row = pivot[is_new] + self.padding, np.cumsum(is_new) - 1
        before = pivot - starts
        after = lengths - before - 1
        width = int(max(before.max(), after.max())) + 1
        # Both directions start at the pivot, which is 0 from itself and so is not counted twice.
        at_left, at_right = 2 * (row * width + before), 2 * (row * width + after) + 1
        distances = [self._compute_distances(values, pivots, width) for values in self.values]
        for values in self.values:
            yield values[pivots].astype(float).take(row)
        running = np.empty_like(distances[0])

        def sum_windows(terms: np.ndarray) -> np.ndarray:
            # As the two parts of a complex number, both directions are summed in the time of one.
            np.cumsum(terms.view(complex), axis=1, out=running.view(complex))
            total = running.take(at_left)
            total += running.take(at_right)
            return total

        yield from map(sum_windows, distances)
        for a, b in combinations_with_replacement(distances, 2):
            yield sum_windows(np.multiply(a, b, out=running))

    @staticmethod
    def _compute_distances(values: np.ndarray, pivots: np.ndarray, width: int) -> np.ndarray:
        """For each pivot and each step away from it: the value to the left, and to the right."""
        windows, base = sliding_window_view(values, width), values[pivots, None]
        both = np.empty((len(pivots), width, 2))
        np.subtract(windows[pivots - (width - 1)][:, ::-1], base, out=both[..., 0])
        np.subtract(windows[pivots], base, out=both[..., 1])
        return both
