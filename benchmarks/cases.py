"""The table of benchmarks: each call of ours, on an input, beside its peers.

docs/benchmarks.md publishes the first three sections.
"""

from typing import NamedTuple


class Call(NamedTuple):
    label: str
    contender: str
    options: dict


class Case(NamedTuple):
    section: str
    data: str
    ours: Call
    peers: list[Call]


def build_call(label, contender, **options):
    return Call(label, contender, options)


def with_options(calls, **options):
    return [call._replace(options=call.options | options) for call in calls]


def with_controls(call, count):
    label = f"{call.label}, {count} control{'s' if count > 1 else ''}"
    return Call(label, call.contender, call.options | dict(controls=count))


def build_fit(arguments, statistic="slope_se", **options):
    return build_call(f"`fit({arguments})`", "fit", statistic=statistic, **options)


def build_method(step, **options):
    return build_call(f"`.{step}()`", "method", step=step, **options)


def build_loop(job):
    return build_call("statsmodels loop", "statsmodels_loop", job=job)


def build_sql(label, query, **options):
    return build_call(label, "sql", query=query, **options)


SUM = build_call("Polars `sum`", "plain_sum")
LAZY, EAGER = build_call("`slr()` lazy", "slr"), build_call("`slr()` eager", "slr", eager=True)
FIT = build_call("`fit()` on files", "fit")
PLAIN_FIT = build_call("the plain fit", "fit", statistic=None)
REGR, SQL = build_sql("DuckDB `regr_*`", "regr"), build_sql("`slr_fit`, unnested outside", "fit")
INLINE_SQL = build_sql("`unnest(slr_fit())`", "inline")
DS = build_call("polars-ds", "polars_ds")
DS_EAGER = build_call("polars-ds", "polars_ds", eager=True)
STATISTICS = build_call("polars-statistics", "polars_statistics")
PLUGINS = [DS, build_call("polars-ols", "polars_ols"), STATISTICS]
ROLLING = build_call("`rolling(window=250)`", "rolling")
ROLLING_PLUGINS = [build_call(f"polars-{name}", f"rolling_polars_{name}") for name in ("ols", "ds")]
OUTCOMES = build_call("`fit()`", "outcomes", call="fit")
DS_OUTCOMES = build_call("polars-ds", "outcomes", call="polars_ds")
CR1 = build_fit("cluster=, se='cr1'", cluster="c", se="cr1")
SHAPES = ("tiny", "small", "text", "keys", "skewed", "sorted", "nulls", "integers", "decimals")
SHAPES += ("times", "files", "wide", "flights")


def build_fixed_effects_case(data, absorb, controls=1, peer="fereg"):
    label = f"`fit()`, {len(absorb)} fixed effect{'s' * (len(absorb) > 1)}, CR1"
    options = dict(absorb=absorb, controls=controls)
    ours = build_call(label, "fixed_effects", **options)
    return data, ours, [build_call(peer, "fixed_effects", peer=peer, **options)]


def list_main_cases():
    for data in ("100", "10k"):
        yield data, LAZY, PLUGINS
        yield data, EAGER, with_options(PLUGINS, eager=True)
    for se in ("hc1", "hc3"):
        yield "10k", build_fit(f"se={se!r}", se=se), with_options([STATISTICS], se=se)
    yield "10k", CR1, [build_loop("cluster")]
    for count in (3, 8, 20):
        yield "z20", with_controls(FIT, count), with_options([DS], controls=count)
    for data in ("y2k", "y30_100", "y30_10k"):
        yield data, OUTCOMES, [DS_OUTCOMES]
    libraries = ("slopewise", "polars_ols", "polars_ds")
    ours, *peers = (
        build_call(name.replace("_", "-"), "residuals", library=name) for name in libraries
    )
    yield "z10k", ours._replace(label="`slr_residual()`"), peers
    yield "series", ROLLING, ROLLING_PLUGINS


def list_close_cases():
    for data in ("balanced", "crossed", "workers"):
        yield build_fixed_effects_case(data, ["a", "b"])
    yield build_fixed_effects_case("workers", ["a"])
    for data in ("10k", "1m"):
        yield data, INLINE_SQL, [REGR]
    ours = build_sql("`slr_rolling`, 250 rows", "rolling", statistic=None)
    yield "series", ours, [build_sql("DuckDB `regr_*` windows", "regr_window", statistic=None)]
    yield "csv", FIT, [DS, REGR]
    yield "tiny", EAGER, [DS_EAGER]
    yield "y1k", build_call("an `slr()` each", "outcomes", call="slr"), [DS_OUTCOMES]


def list_relative_costs():
    for data in ("10k", "1m"):
        yield data, LAZY, [SUM]
    yield "10k_x10", FIT, [SUM]
    yield "10k", build_fit("cluster=", None, cluster="c"), [CR1._replace(label="CR1")]
    shared = build_fit("shared_effects=", None, shared_effects="b", kind="frame")
    yield "weeks", shared, with_options([PLAIN_FIT], kind="frame")


def list_options():
    for kind, name in (("frame", "Polars"), ("pandas", "pandas")):
        yield "10k", build_call(f"`fit()` on a {name} frame", "fit", kind=kind), [DS_EAGER]
    yield "10k", build_call("`fit()` on a relation", "fit", kind="relation"), [REGR]
    yield "10k", build_call("`fit()` on a Delta table", "fit", kind="delta"), [FIT]
    yield "flights_csv", FIT, [STATISTICS, REGR]
    robust, weighted = with_options([STATISTICS], se="hc3"), with_options([STATISTICS], weights="w")
    yield "10k", build_call("`slr(se='hc3')` lazy", "slr", se="hc3", statistic="slope_se"), robust
    yield "10k", build_fit("weights=", "slope", weights="w"), weighted
    yield "10k", build_call("`slr(weights=)` lazy", "slr", weights="w"), weighted
    for arguments, statistic, peers in (
        ("se := 'hc3'", "slope_se", robust),
        ("weights := w", "slope", weighted),
        ("cluster := c, se := 'cr1'", "slope_se", [build_loop("cluster")]),
    ):
        options = dict(options=f", {arguments}", statistic=statistic)
        yield "10k", build_sql(f"`slr_by({arguments})`", "by", **options), peers
    hac = build_fit("se='hac', lags=7", se="hac", order_by="t", lags=7)
    yield "10k", hac, [build_loop("hac")]
    yield "10k", build_fit("se='ar1'", None, se="ar1", order_by="t"), [hac]
    many, few = (build_fit(f"lags={n}", None, se="hac", order_by="t", lags=n) for n in (1_000, 10))
    yield "trend", many, [few]
    for count in (1, 3, 8):
        for call in (LAZY, FIT):
            yield "z10k", with_controls(call, count), with_options(PLUGINS, controls=count)
    ours = build_sql("`slr_by`, 3 controls", "by", options=", controls := [z0, z1, z2]")
    yield "z10k", ours, with_options([DS], controls=3)
    yield build_fixed_effects_case("crossed", ["a", "b"], peer="pyfixest")
    yield "zseries", with_controls(ROLLING, 2), with_options(ROLLING_PLUGINS[:1], controls=2)


def list_other_calls():
    yield "10k", build_call("`contrast()`", "contrast"), [build_loop("contrast")]
    yield "10k", build_sql("`slr_contrast`", "contrast", statistic="se"), [build_loop("contrast")]
    ours = build_call("`contrast(controls=)`", "contrast", controls="x")
    yield "10k", ours, [build_call("no controls", "contrast", statistic=None)]
    ours = build_call("`contrast(cluster=)`, 1,000 categories and clusters", "many_categories")
    yield "million", ours, [build_call("10 categories", "many_categories", categories=10)]
    for step, statistic in (("predict", "predicted"), ("augment", "cooks_d")):
        yield "10k", build_method(step, statistic=statistic, refit=True), [build_loop(step)]
    yield "10k", build_method("diagnose", refit=True), [PLAIN_FIT]
    for step in ("tidy", "test", "summary", "interpret", "compare", "shrink", "pool", "vcov"):
        yield "1m", build_method(step), [FIT]
    for step in ("line", "residuals", "residual_histogram", "qq", "slopes", "volcano", "report"):
        yield "100", build_method(step), [FIT]
    yield "10k", build_call("`moments`, `save`, `load`, `rollup`, `fit`", "moments"), [FIT]
    yield "10k", build_sql("`slr_moments`, `slr_merge`", "merge"), [REGR]
    yield "10k", build_sql("`slr_fit`, `slr_test`, `slr_predict`", "predict"), [REGR]
    yield "nights", build_call("`refresh()`, 1 new file", "refresh"), [FIT]
    ours = build_call("`simulate()`, 10,000 × 1,000", "simulate")
    yield "tiny", ours, [build_call("SciPy and NumPy", "simulate", peer=True)]
    ours = build_call("`fit()` on a Polars frame", "fit", kind="frame")
    yield "tiny", ours, [build_call("statsmodels formula", "statsmodels_formula")]
    spark = [build_call("Spark `regr_*`", "spark", peer=True)]
    yield "10k", build_call("`fit()` on Spark", "spark"), spark
    yield "10k", build_call("`fit_in_spark()`", "spark", stay=True), spark
    script = "import polars as pl; rows = pl.scan_parquet('{path}'); "
    script += "rows.group_by('g').agg(pl.sum('x', 'y')).sink_parquet('{out}')"
    peers = [build_call("script with `sum`", "command", code=script)]
    yield "10k", build_call("`slopewise fit`", "command"), peers
    imports = ("from slopewise import fit, slr", "import polars")
    ours, peer = (build_call(f"`{code}`", "command", code=code) for code in imports)
    yield "tiny", ours, [peer]


def list_shapes():
    for data in SHAPES:
        # polars-ds is the fastest plugin, but fails on a group of very few rows.
        plugins = [DS, STATISTICS] if data == "flights" else [DS]
        yield data, LAZY, plugins
        yield data, EAGER, with_options(plugins, eager=True)
        yield data, SQL, [REGR]
        yield data, FIT, plugins


def list_scale():
    yield "1m", LAZY, PLUGINS
    yield "5m", FIT, [LAZY, SQL]
    yield "csv_x10", FIT, [DS, REGR]
    yield "1m_x10", FIT, [LAZY, SQL]
    yield "1m_sorted_x10", FIT, [LAZY]
    yield "z10k_x10", with_controls(FIT, 3), [SUM]
    yield "y20k", OUTCOMES, [DS_OUTCOMES]
    yield "10k_x50", FIT, [SUM]


SECTIONS = {
    "Where slopewise is faster": list_main_cases,
    "Where a peer is close or faster": list_close_cases,
    "What each step costs": list_relative_costs,
    "Sources and options": list_options,
    "Other calls": list_other_calls,
    "Other shapes of data": list_shapes,
    "Scale": list_scale,
}
CASES = [Case(section, *row) for section, list_cases in SECTIONS.items() for row in list_cases()]
