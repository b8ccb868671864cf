"""A fit of one group as a model for maketables, which writes LaTeX, Word and HTML tables."""

from dataclasses import dataclass
from typing import Any

from slopewise.display import descriptions
from slopewise.display.summary import collect_coefficients, get_model_df
from slopewise.errors import SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.model.numerals import format_count, format_percent

_IN_DIAGNOSTICS = dict(ll="log_likelihood", aic="aic", bic="bic", fvalue="f", f_pvalue="f_p")


@dataclass(frozen=True)
class MaketablesAdapter:
    fit: Estimates

    def build_coefficient_table(self) -> Any:
        """A pandas frame. maketables suppresses exceptions here, so `get_outcome` raises."""
        level = format_percent(self.fit.model.level).removesuffix("%")
        names = dict(term="Coefficient", estimate="b", se="se", t="t", p="p")
        names |= dict(low=f"ci{level}l", high=f"ci{level}u")
        if self.fit.groups.height != 1:
            return None
        table = (
            collect_coefficients(self.fit, intercept="Intercept")
            .statistics.select(*names)
            .rename(names)
        )
        return table.to_pandas().set_index("Coefficient")

    def get_outcome(self) -> str:
        if (groups := self.fit.groups.height) != 1:
            raise SlopewiseError(
                f"maketables takes a fit of one group, and this has {format_count(groups)}; "
                "fit each group on its own with where=, and pass the list of those fits"
            )
        return descriptions.get_variable_name(self.fit.design, "y", fitted=True)

    def format_fixed_effects(self) -> str | None:
        return "+".join(descriptions.get_fixed_effect_names(self.fit.design)) or None

    def get_default_statistics(self) -> list[str]:
        return ["N", "se_type", self._r2]

    def get_statistic(self, key: str) -> Any:
        """By maketables' name for it, or None if the fit has no such statistic."""
        fit, row = self.fit, self.fit.result.row(0, named=True)
        if key in _IN_DIAGNOSTICS:
            return None if fit.source is None else fit.diagnostics[_IN_DIAGNOSTICS[key]][0]
        statistics = dict(
            N=row["n"], df_resid=row["df"], rmse=row["sigma"], df_model=get_model_df(fit)
        )
        statistics |= {self._r2: row["r2"], f"adj_{self._r2}": row["adj_r2"]}
        return (statistics | dict(se_type=descriptions.describe_vcov(fit))).get(key)

    @property
    def _r2(self) -> str:
        return "r2_within" if self.fit.model.has_fixed_effects else "r2"
