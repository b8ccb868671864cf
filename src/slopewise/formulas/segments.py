"""Arrays whose groups are contiguous."""

import numpy as np


class Segments:
    """An array of `length` values, cut into segments at `starts`."""

    def __init__(self, starts: np.ndarray, length: int) -> None:
        self.starts = starts
        self.sizes = np.concatenate((starts[1:], [length])) - starts

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def locate(self, indexes: np.ndarray) -> np.ndarray:
        """The segment of each index."""
        return np.searchsorted(self.starts, indexes, side="right") - 1

    def count(self, indexes: np.ndarray) -> np.ndarray:
        """How many of the indexes lie in each segment."""
        return np.bincount(self.locate(indexes), minlength=len(self.starts))

    def repeat(self, per_segment: np.ndarray) -> np.ndarray:
        """Each segment's value for each of its members."""
        return per_segment if np.ndim(per_segment) == 0 else np.repeat(per_segment, self.sizes)

    def center(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The deviations from each segment's weighted mean."""
        return values - self.repeat(self.sum(weights * values) / self.sum(weights))
