"""Write `slr.sql`: the hand-written templates in this directory, filled in from the formulas."""

from collections.abc import Iterable
from math import exp, pi
from pathlib import Path
from string import Template

from slopewise.engines.sqltext import Sql, to_literal
from slopewise.formulas.moments import Counts, compute_raw_terms, read_raw_sums
from slopewise.formulas.rows import clean_row, is_usable, to_fitted_scale
from slopewise.formulas.vcov_cluster import compute_cluster_correction
from slopewise.macros import programs
from slopewise.macros.stored_fit import trace_prediction
from slopewise.macros.tracing import CONSTANTS, Columns, Trace, format_columns, wrap_text
from slopewise.model.options import MAX_CONTROLS
from slopewise.model.result_schema import RESULT_COLUMNS, RESULT_SCHEMA

_CONTROLS = ("c0", "c1", "c2", "c3")
_SIMPLE, _CONTROLLED = ("x", "y"), (*_CONTROLS, "x", "y")
_T_SPACING = 0.47
_T_POINTS = [(index + 0.5) * _T_SPACING for index in range(10)]

# A cell is nested in a way of clustering if all its rows lie in one cluster.
_CELL_FLAGS = """any_value(columns('^(absorbed|has_controls|is_float)$')),
            coalesce(min(cluster_a) filter (y is not null) = max(cluster_a) filter (y is not null),
                false) as nested_a,
            coalesce(min(cluster_b) filter (y is not null) = max(cluster_b) filter (y is not null),
                false) as nested_b"""

type Substitutions = dict[str, object]


def _apply_pattern(pattern: str, columns: Columns) -> dict[str, Sql]:
    return {name: Sql(pattern.format(to_literal(value))) for name, value in columns.items()}


def _format_each(pattern: str, names: Iterable[str]) -> str:
    return (",\n" + " " * 12).join(wrap_text(pattern.format(name), 12) for name in names)


def _format_numbers(values: Iterable[float]) -> str:
    """A list to 13 digits, on which every platform's exp() agrees."""
    return wrap_text(f"[{', '.join(f'{value:.13g}' for value in values)}]", 4)


def _get_product_names(variables: programs.Variables) -> list[str]:
    return [f"s{a}{b}" for index, a in enumerate(variables) for b in variables[index:]]


def _build_common_substitutions() -> Substitutions:
    ops, value, width = Trace(), Sql("_slr_to_double(v)"), max(map(len, RESULT_COLUMNS))
    raw_row = {role: Sql(f"raw_{role}") for role in "xyw"}
    clean = clean_row(
        ops, raw_row, log_x=Sql("log_x"), log_y=Sql("log_y"), has_labels=Sql("has_labels")
    )
    window_sums: dict[str, Sql] = {}
    for half in ("head", "tail"):
        terms = compute_raw_terms(Sql("1e0"), [Sql(f"{half}_dx"), Sql(f"{half}_dy")])
        sums = _apply_pattern(f"coalesce(sum({{}}) over {half}, 0e0)", terms)
        sums["weight"] = Sql(f"(count(x) over {half})::double")
        window_sums |= {f"{half}_{name}": total for name, total in sums.items()}
    return dict(
        max_controls=len(_CONTROLS),
        max_python_controls=MAX_CONTROLS,
        result_columns="\n".join(f"--   {c.name:{width}}  {c.meaning}" for c in RESULT_SCHEMA),
        constants="\n".join(
            f"-- {comment}\ncreate or replace macro _slr_{name}() as {to_literal(constant)};\n"
            for name, constant, comment in CONSTANTS
        ),
        t_spacing=to_literal(_T_SPACING),
        t_squares=_format_numbers(r * r for r in _T_POINTS),
        t_weights=_format_numbers(4 * _T_SPACING * r * exp(-r * r) / pi for r in _T_POINTS),
        is_usable=is_usable(ops, value, Sql("positive")),
        fitted_scale=to_fitted_scale(ops, value, Sql("take_log")),
        classical_fit=programs.trace_classical_fit().format_lambdas("records"),
        prediction=trace_prediction().format_lambdas("records"),
        clean_row=format_columns(clean),
        cluster_correction=compute_cluster_correction(ops, Sql("cluster_count")),
        contrast=programs.trace_contrast().format_query(
            "query_table(pairs_name)", "group_key, pair"
        ),
        controls=format_columns(
            {
                c: Sql(f"_slr_get_control(extra['controls'], {i})")
                for i, c in enumerate(_CONTROLS, 1)
            }
        ),
        coarseness=format_columns(
            {
                f"{name}_coarseness": Sql(
                    f"if(is_float[least({index}, len(is_float))], 2e0 ** 27, 1e0)"
                )
                for index, name in enumerate(("x", *_CONTROLS), 1)
            }
        ),
        controls_usable="\n            and ".join(str(is_usable(ops, Sql(c))) for c in _CONTROLS),
        cell_magnitudes=_format_each(
            "if(absorbed, sqrt(_slr_divide(sum(weight * {0}_mean * {0}_mean), sum(weight))), "
            "any_value({0}_mean)) as {0}_mean",
            _CONTROLLED,
        ),
        within_sums=_format_each("sum({0}) as {0}", _get_product_names(_CONTROLLED)),
        window_sums=format_columns(window_sums),
        window_fit=programs.trace_window().format_query(
            "query_table(windows_name)", "group_key, time"
        ),
    )


def _build_model_substitutions(variables: programs.Variables) -> Substitutions:
    """For model.sql, which is rendered once for the simple regression and once with controls."""
    size, has_controls = len(variables), variables == _CONTROLLED

    def skip_unused_controls(columns: dict[str, Sql]) -> str:
        optional = {
            name: sql for name, sql in columns.items() if any(c in sql.text for c in _CONTROLS)
        }
        return format_columns(columns | _apply_pattern("if(any_controls, {}, 0e0)", optional))

    terms = compute_raw_terms(Sql("w"), [Sql(f"d{name}") for name in variables])
    products = read_raw_sums(Trace(), Counts.from_columns(Sql), Sql, size)
    moments = {f"{v}_mean": Sql(f"{v}_base") + mean for v, mean in zip(variables, products.mean)}
    sums = dict(zip(_get_product_names(variables), products.sums.to_columns("").values()))
    solve, finish = programs.trace_fit(variables)
    row_terms, cluster_terms = (
        programs.trace_row_terms(variables),
        programs.trace_cluster_terms(variables),
    )
    projection = [name for name in row_terms.inputs if name.startswith(("lower", "root_bread"))]
    row_keys = "group_key, fit_key, cell, cluster_a, cluster_b, absorbed, is_singleton, clustered"
    row_keys += ", two_way, is_cr3, is_hc" + (", has_coef, source_row" if has_controls else "")
    cluster_keys = "group_key, fit_key, way, id, cluster_count, way_factor"
    return dict(
        title=f"The model {'with' if has_controls else 'without'} controls ".ljust(96, "-"),
        model="controlled" if has_controls else "simple",
        bases=skip_unused_controls(
            {f"{v}_base": Sql(f"coalesce(sum(w * {v}) / sum(w), 0e0)") for v in variables}
        ),
        deviations_from_bases=_format_each("r.{0} - m.{0}_base as d{0}", variables),
        raw_sums=skip_unused_controls(_apply_pattern("coalesce(sum({}), 0e0)", terms)),
        moments=format_columns(moments | sums),
        solve=solve.format_query("query_table(groups_name)", "group_key, fit_key"),
        centers=_format_each("if(s.has_intercept, c.{0}_mean, 0e0) as {0}_center", variables),
        projection=wrap_text(", ".join(n for n in projection if n != "root_bread_0"), 12),
        deviations=_format_each("r.{0} - p.{0}_center as d{0}", variables),
        row_terms=row_terms.format_query("deviations", row_keys),
        cell_terms=format_columns(_apply_pattern("sum({})", programs.compute_cell_terms(size))),
        cluster_terms=cluster_terms.format_query("weighted_clusters", cluster_keys),
        finish=finish.format_query("joined"),
        fit_key="true" if has_controls else "c.cell",
        cell_flags=_CELL_FLAGS if has_controls else "false as absorbed",
    )


def render_sql() -> str:
    def render_template(name: str, **substitutions: object) -> str:
        template = Template(Path(__file__).with_name(f"{name}.sql").read_text("utf-8"))
        return template.substitute(common, **substitutions)

    common = _build_common_substitutions()
    return "\n".join(
        [
            *map(
                render_template, ("header", "student", "inputs", "aggregates", "rows", "controls")
            ),
            *(
                render_template("model", **_build_model_substitutions(v))
                for v in (_SIMPLE, _CONTROLLED)
            ),
            *map(render_template, ("by", "contrast", "rolling")),
        ]
    )
