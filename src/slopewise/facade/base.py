"""What the result classes share."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from slopewise.estimation.estimates import Estimates

if TYPE_CHECKING:
    from slopewise.display.text_tables import Summary


class ResultBase:
    """The public wrapper of `Estimates`."""

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates


class ReprMixin(ABC):
    """Shows its first estimates with their intervals: as text, or in a notebook as HTML."""

    @abstractmethod
    def _build_preview(self) -> Summary: ...

    def __repr__(self) -> str:
        return repr(self._build_preview())

    def _repr_html_(self) -> str:
        return self._build_preview()._repr_html_()
