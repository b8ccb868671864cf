"""Whether Polars is planning a call on a DataFrame, which it has no public way to tell."""

import sys
from collections.abc import Iterator
from types import FrameType

import polars as pl

_CACHE_KEY = "slopewise is eager"


def is_eager() -> bool:
    """Both plans give the same row, so a wrong answer costs only time.

    Calls on windows do not count: those may overlap, and their lists would all be held at once.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("slopewise.", "polars.")):
        name, frame = frame.f_code.co_name, frame.f_back
        if frame and name == "_collect_eager":
            # The call's own frame keeps the answer, since it may have thousands of arguments.
            if _CACHE_KEY not in frame.f_locals:
                on_windows = frame.f_code.co_qualname in (
                    "RollingGroupBy.agg",
                    "DynamicGroupBy.agg",
                )
                frame.f_locals[_CACHE_KEY] = not (on_windows or _may_roll(dict(frame.f_locals)))
            return frame.f_locals[_CACHE_KEY]
    return False


def _may_roll(argument: object) -> bool:
    """Whether `Expr.rolling` is among a call's arguments. A spent iterator may have held it."""
    if isinstance(argument, pl.Expr):
        return ".rolling(" in str(argument)
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, list | tuple):
        return any(map(_may_roll, argument))
    return isinstance(argument, Iterator)
