"""maketables' plug-in protocol, by which `maketables.ETable` takes a fit of one group."""

from typing import TYPE_CHECKING, Any

from slopewise.facade.base import ResultBase

if TYPE_CHECKING:
    from slopewise.display.maketables_adapter import MaketablesAdapter


class MaketablesMixin(ResultBase):
    def _build_adapter(self) -> MaketablesAdapter:
        from slopewise.display.maketables_adapter import MaketablesAdapter

        return MaketablesAdapter(self._estimates)

    @property
    def __maketables_coef_table__(self) -> Any:
        return self._build_adapter().build_coefficient_table()

    @property
    def __maketables_depvar__(self) -> str:
        return self._build_adapter().get_outcome()

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return self._build_adapter().format_fixed_effects()

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return self._build_adapter().get_default_statistics()

    def __maketables_stat__(self, key: str) -> Any:
        return self._build_adapter().get_statistic(key)
