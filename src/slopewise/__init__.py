"""One simple regression per group, with full inference, at the speed of reading the file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slopewise.errors import SlopewiseError, SourceChangedError

if TYPE_CHECKING:
    from slopewise.analysis.comparison import Comparison
    from slopewise.display.charts.rolling import plot_rolling
    from slopewise.display.text_tables import Summary
    from slopewise.expression import slr, slr_fitted, slr_residual
    from slopewise.facade.contrast import Contrast, contrast
    from slopewise.facade.fit import Fit, fit
    from slopewise.facade.moments import Moments, load, moments, refresh
    from slopewise.facade.plots import Plots
    from slopewise.facade.rolling import rolling
    from slopewise.facade.simulate import Simulation, simulate
    from slopewise.facade.spark import fit_in_spark
    from slopewise.macros import register
    from slopewise.model.options import each

__version__ = "0.3.0"
__all__ = [
    "Comparison",
    "Contrast",
    "Fit",
    "Moments",
    "Plots",
    "Simulation",
    "SlopewiseError",
    "SourceChangedError",
    "Summary",
    "contrast",
    "each",
    "fit",
    "fit_in_spark",
    "load",
    "moments",
    "plot_rolling",
    "refresh",
    "register",
    "rolling",
    "simulate",
    "slr",
    "slr_fitted",
    "slr_residual",
]

# Each name is imported on first use, so that `import slopewise` costs next to nothing.
_HOMES = {
    "slr": "expression",
    "slr_fitted": "expression",
    "slr_residual": "expression",
    "register": "macros",
    "each": "model.options",
    "fit": "facade.fit",
    "Fit": "facade.fit",
    "fit_in_spark": "facade.spark",
    "contrast": "facade.contrast",
    "Contrast": "facade.contrast",
    "moments": "facade.moments",
    "Moments": "facade.moments",
    "load": "facade.moments",
    "refresh": "facade.moments",
    "rolling": "facade.rolling",
    "plot_rolling": "display.charts.rolling",
    "simulate": "facade.simulate",
    "Simulation": "facade.simulate",
    "Plots": "facade.plots",
    "Comparison": "analysis.comparison",
    "Summary": "display.text_tables",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'slopewise' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"slopewise.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
