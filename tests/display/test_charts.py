"""The numbers that the charts draw, against statsmodels and NumPy; and that they render."""

import io
import json
import runpy
from datetime import date, timedelta
from pathlib import Path
from xml.etree import ElementTree

import altair as alt
import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import vl_convert
from numpy.testing import assert_allclose
from scipy import stats

import slopewise as sw

ROW_CHARTS = ["line", "residuals", "actual_vs_fitted", "residual_histogram", "qq"]
CHARTS = [*ROW_CHARTS, "slopes"]


def get_part(chart, name, panel=None):
    """The rows that one layer draws."""
    frame = pl.read_csv(io.StringIO(chart.data.values), infer_schema_length=None)
    frame = frame.filter(pl.col("part") == name)
    return frame if panel is None else frame.filter(pl.col("panel") == panel)


def get_notes(chart):
    return " ".join(chart.title.subtitle)


def render_texts(chart):
    """Every text in the rendered chart."""
    svg = ElementTree.fromstring(vl_convert.vegalite_to_svg(chart.to_json()))
    return [text.strip() for node in svg.iterfind(".//{*}text") for text in node.itertext()]


def make_synthetic(n, groups=3):
    random = np.random.default_rng(n)
    g, x = np.arange(n) % groups, random.uniform(1, 9, n)
    y = 30 + (1 + g % 3) * x + random.normal(size=n) * x / 3
    kind = random.choice(["p", "q"], n)
    return pl.DataFrame(dict(g=g, x=x, y=y, w=random.uniform(1, 3, n), kind=kind))


def fit_ols(frame, **options):
    return sm.OLS(frame["y"].to_numpy(), sm.add_constant(frame["x"].to_numpy())).fit(**options)


@pytest.fixture(scope="module")
def small():
    return make_synthetic(150)


@pytest.fixture(scope="module")
def large():
    return make_synthetic(60_000)


@pytest.mark.parametrize("se", ["classical", "hc3"])
def test_line_and_bands_match_statsmodels(small, se):
    chart = sw.fit(small, "y", "x", by="g", se=se, level=0.9).plot.line(band="prediction")
    group = small.filter(g=2)
    model = fit_ols(group, cov_type="HC3" if se == "hc3" else "nonrobust", use_t=True)
    band = get_part(chart, "band", 2)
    expected = model.get_prediction(sm.add_constant(band["x"].to_numpy())).summary_frame(0.1)
    actual = band.select("y", "mean_low", "mean_high", "obs_low", "obs_high")
    assert_allclose(actual, expected.drop(columns="mean_se"), rtol=1e-9)
    assert_allclose(get_part(chart, "point", 2).select("x", "y"), group.select("x", "y"))
    assert_allclose(band["x"][[0, -1]], [group["x"].min(), group["x"].max()])
    assert "regression" not in chart.to_json()


def test_caption(b):
    drawn = render_texts(sw.fit(b, "y", "x").plot.line())
    assert {"y = 2.2 + 0.6 × x", "n = 5, R² = 0.600"} <= set(drawn)


def test_log_fits_on_either_scale(small):
    plot = sw.fit(small, "y", "x", log="both").plot
    a, slope = fit_ols(small.select(pl.col("x", "y").log())).params
    fitted, original = (
        get_part(plot.line(), "line"),
        get_part(plot.line(scale="original"), "median"),
    )
    assert_allclose(fitted["y"], a + slope * fitted["x"])
    assert_allclose(original["y"], np.exp(a) * original["x"] ** slope)
    assert_allclose(get_part(plot.line(scale="original"), "point")["y"], small["y"])


@pytest.mark.parametrize(
    "options", [dict(log="y"), dict(log="both", se="hc3"), dict(se="ar1", order_by="x")]
)
def test_lines_and_bands_are_those_of_predict(small, options):
    waves = pl.col("y") + 2 * pl.col("x").sin()
    data = small.with_columns(pl.when(pl.col("w") > 1.1).then(waves))
    fit = sw.fit(data.lazy(), "y", "x", by="g", **options)
    band = get_part(fit.plot.line(groups=[2, 0], band="prediction", scale="original"), "band", 0)
    ends = ("mean_low", "mean_high", "obs_low", "obs_high")
    expected = fit.predict(band.select("x", g=2)).select("predicted", *ends)
    assert_allclose(band.select("y", *ends), expected, rtol=1e-9)


@pytest.mark.parametrize("n", [150, 30_000])
@pytest.mark.parametrize("absorb", [None, "kind", ["kind", "block"]])
def test_the_added_variable_plot(n, absorb):
    data = make_synthetic(n).with_columns(block=pl.int_range(n) % 7)
    data = data.with_columns(
        x=pl.col("x") + pl.col("w") + pl.col("block"), y=pl.col("y") + 9 * pl.col("w")
    )
    plot = sw.fit(data, "y", "x", by="g", controls="w", absorb=absorb).plot
    rest = " + ".join(["w", *(f"C({name})" for name in np.ravel(absorb or []))])
    group = data.filter(g=1).to_pandas()
    model = smf.ols(f"y ~ x + {rest}", group).fit()
    chart = plot.line()
    assert " ".join(chart.title.text).startswith("Added-variable plot")
    end = get_part(chart, "band", 1).row(-1, named=True)
    own = model.scale / model.nobs if absorb is None else 0.0
    margin = stats.t.ppf(0.975, model.df_resid) * np.sqrt(own + (model.bse["x"] * end["x"]) ** 2)
    assert_allclose([end["y"], end["mean_high"] - end["y"]], [model.params["x"] * end["x"], margin])
    x, y = (smf.ols(f"{name} ~ {rest}", group).fit().resid for name in "xy")
    drawn = [
        (chart, x, y),
        (plot.residuals("x"), x, model.resid),
        (plot.residuals(), model.fittedvalues, model.resid),
        (plot.actual_vs_fitted(), model.fittedvalues, group["y"]),
    ]
    for chart, *expected in drawn:
        if n == 150:
            assert_allclose(
                get_part(chart, "point", 1).select("x", "y"), np.c_[*expected], atol=1e-7
            )
            continue
        cells = get_part(chart, "cell", 1)
        for axis, values in zip("xy", expected):
            middles = (cells[axis] + cells[f"{axis}2"]) / 2
            spread = np.sqrt(np.cov(middles, fweights=cells["count"]))
            assert middles.n_unique() > 15 and spread == pytest.approx(values.std(), rel=0.02)
    coefficient = get_part(plot.slopes(term="w"), "slope").filter(label=1).select("low", "high")
    assert_allclose(coefficient.row(0), model.conf_int().loc["w"])


def test_overlays(small):
    overlay = {
        "origin": sw.fit(small, "y", "x", by="g", intercept=False),
        "constant": sw.fit(small.filter(pl.col("g") > 0), "y", None, by="g"),
        "pooled": sw.fit(small, "y", "x"),
        "log": sw.fit(small, "y", "x", by="g", log="y"),
        "true": (30, 2),
    }
    chart = sw.fit(small, "y", "x", by="g").plot.line(overlay=overlay)
    group, lines = small.filter(g=1), get_part(chart, "line", 1)
    x = lines.filter(name="fit")["x"].to_numpy()
    expected = dict(
        origin=x * group["x"].dot(group["y"]) / group["x"].dot(group["x"]),
        constant=np.full(len(x), group["y"].mean()),
        pooled=fit_ols(small).predict(sm.add_constant(x)),
        log=np.exp(fit_ols(group.with_columns(pl.col("y").log())).predict(sm.add_constant(x))),
        true=30 + 2 * x,
    )
    for name, y in expected.items():
        assert_allclose(lines.filter(name=name)["y"], y)
    assert get_part(chart, "line", 0).filter(name="constant").is_empty()
    assert set(overlay) <= set(render_texts(chart))


def test_dates_are_on_a_time_axis(b):
    days = [date(2024, 1, 1) + timedelta(400 * i) for i in range(5)]
    chart = sw.fit(b.with_columns(x=pl.Series(days)), "y", "x", per="year").plot.line()
    assert_allclose(get_part(chart, "point")["x"], np.array(days, "datetime64[ms]").astype(float))
    assert "2026" in render_texts(chart)


def test_residual_charts_match_statsmodels(small):
    plot = sw.fit(small, "y", "x", weights="w").plot
    x, y, w = (small[name].to_numpy() for name in "xyw")
    model = sm.WLS(y, sm.add_constant(x), w).fit()

    def get_points(chart):
        return get_part(chart, "point").select("x", "y").to_numpy().T

    assert_allclose(get_points(plot.residuals()), [model.fittedvalues, model.wresid])
    assert_allclose(get_points(plot.residuals("x")), [x, model.wresid])
    assert_allclose(get_points(plot.actual_vs_fitted()), [model.fittedvalues, y])
    expected = sm.ProbPlot(model.wresid)
    assert_allclose(
        get_points(plot.qq()), [expected.theoretical_quantiles, expected.sample_quantiles]
    )


@pytest.mark.parametrize("n", [150, 60_000])
def test_histogram_counts(n):
    data = make_synthetic(n)
    bars = get_part(sw.fit(data, "y", "x", by="g").plot.residual_histogram(), "bar", 1)
    residuals = np.sort(fit_ols(data.filter(g=1)).resid)
    counts = np.searchsorted(residuals, bars["x2"]) - np.searchsorted(residuals, bars["x"])
    assert bars["y"].to_list() == counts.tolist()
    assert counts.sum() == n // 3


@pytest.mark.parametrize(
    "engine", ["polars", "duckdb", pytest.param("spark", marks=pytest.mark.spark)]
)
def test_large_data_is_reduced_in_every_engine(large, engine, request):
    data = large
    if engine == "duckdb":
        data = duckdb.connect().from_arrow(large.to_arrow())
    elif engine == "spark":
        data = request.getfixturevalue("spark").createDataFrame(large.to_arrow())
    plot, group = sw.fit(data, "y", "x", by="g").plot, large.filter(g=2)
    chart = plot.line(color="kind")
    assert "60,000 rows as a density grid" in get_notes(chart)
    cells = get_part(chart, "cell", 2)
    x, y = (group[name].to_numpy()[:, None] for name in "xy")
    left, right, bottom, top = cells.select("x", "x2", "y", "y2").to_numpy().T
    counts = ((x >= left) & (x < right) & (y >= bottom) & (y < top)).sum(axis=0)
    assert cells["count"].to_list() == counts.tolist() and counts.sum() == group.height
    first = get_part(chart, "mean", 2).filter(color="q").row(0, named=True)
    rows = group.filter(kind="q").sort("x").head(first["count"])
    assert_allclose([first["x"], first["y"]], rows.select("x", "y").mean().row(0))

    points, residuals = get_part(plot.qq(), "point", 2), np.sort(fit_ols(group).resid)
    assert_allclose(points["y"], residuals[points["rank"] - 1], atol=1e-9)
    assert points["rank"][[0, -1]].to_list() == [1, group.height]


@pytest.mark.parametrize("name", CHARTS)
@pytest.mark.parametrize("groups", [1, 24, 2_000, 30_000])
def test_charts_stay_small_and_change_no_setting(name, groups):
    def get_settings():
        plugins = (alt.data_transformers, alt.renderers, alt.theme)
        return [(plugin.active, dict(plugin.options)) for plugin in plugins]

    before = get_settings()
    plot = sw.fit(make_synthetic(240_000, groups), "y", "x", by="g").plot
    chart = getattr(plot, name)(groups=range(24) if groups == 24 else None)
    assert len(chart.to_json()) < 1e6
    assert get_settings() == before


def test_an_outlier_does_not_compress_the_grid(large):
    data = pl.concat([large.select("x", "y"), pl.DataFrame(dict(x=[1e12], y=[0.0]))])
    chart = sw.fit(data, "y", "x").plot.line()
    cells = get_part(chart, "cell")
    assert cells["x"].n_unique() > 20 and cells["x2"].max() < 10
    assert "Outlying rows beyond the axes: 1." in get_notes(chart)


def test_the_largest_groups_are_shown_unless_others_are_named():
    data = make_synthetic(400, 10).filter((pl.col("g") >= 4) | (pl.col("x") > 5))
    fit = sw.fit(data, "y", "x", by="g")

    def get_labels(groups):
        return get_part(fit.plot.line(groups=groups), "caption")["label"].to_list()

    assert get_labels(None) == [f"g = {g}" for g in range(4, 10)]
    assert "The 6 largest of 10 groups; 4 left out." in get_notes(fit.plot.line())
    assert get_labels([3, 0]) == ["g = 3", "g = 0"]
    assert get_labels(2) == get_labels(fit.table.filter(g=2)) == ["g = 2"]
    two_keys = sw.fit(data, "y", "x", by=["g", "kind"]).plot.line(groups=(1, "q"))
    assert get_part(two_keys, "point").height == data.filter(g=1, kind="q").height


@pytest.mark.parametrize("name", CHARTS)
@pytest.mark.parametrize("engine", ["polars", "duckdb"])
def test_bad_groups_and_null_keys(b, name, engine):
    others = dict(
        g=["flat", "flat", "flat", "empty", "lone", "two", "two"],
        x=[2.0, 2, 2, 1, 1, 1, 2],
        y=[1.0, 2, 3, None, 1, 3, 5],
    )
    data = pl.concat([b.with_columns(g=None), pl.DataFrame(others)], how="diagonal_relaxed")
    source = data if engine == "polars" else duckdb.connect().from_arrow(data.to_arrow())
    chart = getattr(sw.fit(source, "y", "x", by="g").plot, name)()
    drawn = " ".join(render_texts(chart))
    assert all(word in drawn for word in ("null", "constant_x", "too_few_rows"))
    assert "NaN" not in drawn and "undefined" not in drawn
    if name == "residuals":
        assert_allclose(get_part(chart, "point", 0).sort("x")["y"], [-0.8, 0.6, 1.0, -0.6, -0.2])


@pytest.mark.parametrize(
    "name", ["*", "^a$", "a.b", "pay [MXN]", "</script>", 'it\'s "so" \\', "toString", "{0}"]
)
def test_names_stay_text(b, name):
    labelled = b.with_columns(x2=pl.lit(name))
    plain = sw.fit(labelled, "y", "x").plot.line()
    for old, x, y in (("x", name, "y"), ("y", "x", name)):
        chart = sw.fit(labelled.rename({old: name}), y, x).plot.line()
        assert get_part(chart, "line").equals(get_part(plain, "line"))
        assert name in render_texts(chart)
    keyed = sw.fit(labelled.rename({"x2": name}), "y", "x", by=name).plot
    contrast = sw.contrast(labelled.rename({"x2": name}), "y", name)
    assert render_texts(contrast.plot()).count(name) == 2
    assert (
        render_texts(keyed.line(color=name)).count(name)
        == render_texts(keyed.slopes()).count(name)
        == 2
    )


def test_colours(small):
    plot = sw.fit(small.with_columns(many=pl.int_range(150).cast(str)), "y", "x").plot
    for column in ("kind", "w"):
        assert get_part(plot.line(color=column), "point")["color"].equals(small[column])
    assert get_part(plot.line(color="many"), "point").filter(color="(143 others)").height == 143


def test_a_row_with_no_number_to_colour_it_by_is_grey(b):
    chart = sw.fit(
        b.with_columns(c=pl.Series([1, 2, None, None, 3.0], dtype=float)), "y", "x"
    ).plot.line(color="c")
    assert vl_convert.vegalite_to_svg(chart.to_json()).count('fill="#888888"') == 2


def test_a_chart_can_be_layered_restyled_and_saved(b, tmp_path):
    rule = alt.Chart().mark_rule().encode(y=alt.datum(3))
    chart = (sw.fit(b, "y", "x").plot.line() + rule).properties(width=200, title="Mine")
    chart.configure_axis(grid=False).save(tmp_path / "chart.svg")
    assert "Mine" in (tmp_path / "chart.svg").read_text()


def test_absorb_shows_deviations_within_cells(small):
    plot = sw.fit(small, "y", "x", absorb="g").plot
    within = small.select(pl.col("x", "y") - pl.col("x", "y").mean().over("g"))
    dummies = np.column_stack([small["x"], small["g"].to_dummies()])
    model = sm.OLS(small["y"].to_numpy(), dummies).fit()
    chart = plot.line()
    assert_allclose(get_part(chart, "point").select("x", "y"), within)
    end = get_part(chart, "band").row(-1, named=True)
    assert_allclose([end["mean_low"], end["mean_high"]], end["x"] * model.conf_int()[0])
    assert_allclose(get_part(plot.residuals(), "point")["y"], model.resid)
    assert "residuals on g fixed effects" in get_notes(chart)
    for options in (dict(band="prediction"), dict(scale="original")):
        with pytest.raises(sw.SlopewiseError, match="no meaning with absorb"):
            plot.line(**options)


@pytest.mark.parametrize(("unit", "step"), [("us", 100), ("ns", 100_000), ("ns", 10)])
def test_times_within_a_millisecond(b, unit, step):
    ticks = pl.col("x").cast(pl.Int64) * step + 1_700_000_000 * 10 ** dict(us=6, ns=9)[unit]
    data = b.with_columns(x=ticks.cast(pl.Datetime(unit)))
    plot, apart = sw.fit(data, "y", "x", per="second").plot, min(step, 100)
    chart, offsets = plot.line(), apart * np.arange(-2, 3)
    assert_allclose(get_part(chart, "point")["x"], offsets, atol=1e-6)
    assert_allclose(get_part(chart, "line")["y"][[0, -1]], [2.8, 5.2])
    assert f"x − its mean ({'nano' if step == 10 else 'micro'}seconds)" in render_texts(chart)
    assert_allclose(get_part(plot.residuals("x"), "point")["x"], offsets, atol=1e-6)
    as_y = sw.fit(data, "x", "y").plot.actual_vs_fitted()
    assert_allclose(get_part(as_y, "point")["y"], offsets, atol=1e-6)
    windows = sw.rolling(data.with_columns(t="x", x=b["x"]), "y", "x", order_by="t", window=3)
    assert_allclose(get_part(sw.plot_rolling(windows, "t"), "window")["x"][-1], 4 * apart)


def test_integers_too_close_for_a_float(b):
    data = b.with_columns(x=pl.col("x").cast(pl.Int64) * 100 + 17 * 10**17)
    chart = sw.fit(data, "y", "x").plot.line()
    assert_allclose(get_part(chart, "point")["x"], [-200, -100, 0, 100, 200], atol=1e-9)


def test_years_on_an_axis_have_no_comma(b):
    data = b.select(x=1950 + 10 * pl.col("x"), y=pl.col("y") * 1e-9, z=pl.col("y") * 1e6)
    assert {"1960", "2000", "4e-9"} <= set(render_texts(sw.fit(data, "y", "x").plot.line()))
    assert "4M" in render_texts(sw.fit(data, "z", "x").plot.line())


def test_slopes_are_sorted_with_their_intervals(small):
    fit = sw.fit(small, "y", "x", by="g")
    drawn = get_part(fit.plot.slopes(), "slope")
    assert drawn["label"].to_list() == [2, 1, 0]
    expected = [fit_ols(small.filter(g=g)).conf_int()[1] for g in (2, 1, 0)]
    assert_allclose(drawn.select("low", "high"), expected)
    shrunk = get_part(fit.plot.slopes(shrink=True), "slope").filter(series="shrunk")
    assert_allclose(shrunk["x"], fit.shrink()["slope_shrunk"].reverse())
    alphas = get_part(fit.plot.slopes(term="intercept"), "slope").sort("label")
    expected = [fit_ols(small.filter(g=g)).conf_int()[0] for g in range(3)]
    assert_allclose(alphas.select("low", "high"), expected)


def test_many_slopes_become_a_funnel_and_then_a_histogram():
    funnel = sw.fit(make_synthetic(2_000, 100), "y", "x", by="g").plot.slopes(shrink=True)
    assert get_part(funnel, "slope").height == 200
    assert "standard error of the unshrunk slope" in render_texts(funnel)
    histogram = sw.fit(make_synthetic(60_000, 3_000), "y", "x", by="g").plot.slopes()
    assert get_part(histogram, "bar")["y"].sum() == 3_000
    assert "groups" in render_texts(histogram)


@pytest.mark.parametrize(
    ("groups", "kind"), [(12, "intervals"), (300, "intervals"), (300, "funnel"), (300, "histogram")]
)
def test_outlying_groups_are_named_and_do_not_set_the_axis(groups, kind):
    outliers = pl.col("g").replace_strict({7: 1e4, 8: -1e4}, default=1.0)
    data = make_synthetic(30 * groups, groups).with_columns(
        pl.col("y") * outliers, g=pl.format("<{}>", "g")
    )
    chart = sw.fit(data, "y", "x", by="g").plot.slopes(kind=kind)
    if kind == "histogram":
        low, high = get_part(chart, "bar")["x"].min(), get_part(chart, "bar")["x2"].max()
    else:
        low, high = chart.to_dict(validate=False)["layer"][0]["encoding"]["x"]["scale"]["domain"]
    assert -1 < low < 1 and 3 < high < 5
    drawn, slope = " ".join(render_texts(chart)), fit_ols(data.filter(g="<7>")).params[1]
    assert "<7>" in drawn and "<8>" in drawn and f"{slope:,.0f}" in drawn


@pytest.mark.parametrize("kind", ["intervals", "funnel", "histogram"])
def test_slopes_by_colour(kind):
    data = make_synthetic(600, 12).with_columns(family=pl.format("f{}", pl.col("g") % 3))
    by_key = sw.moments(data, "y", "x", by=["family", "g"]).fit().plot
    by_column = sw.fit(duckdb.connect().from_arrow(data.to_arrow()), "y", "x", by="g").plot
    for plot in (by_key, by_column):
        drawn = get_part(
            plot.slopes(kind=kind, color="family"), "bar" if kind == "histogram" else "slope"
        )
        # The true slope of family k is k + 1.
        assert (drawn["x"] - 1 - drawn["color"].str.slice(1).cast(int)).abs().max() < 0.5
    assert {"f0", "shrunk" if kind != "histogram" else "f1"} <= set(
        render_texts(by_key.slopes(kind=kind, color="family", shrink=True, within="family"))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(color="kind"), "varies within a group"),
        (dict(term="alpha"), "choose from 'intercept', 'slope'"),
        (dict(within="g"), "pass shrink=True"),
    ],
)
def test_invalid_slopes_options(small, options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(small, "y", "x", by="g").plot.slopes(**options)


def test_stored_moments_have_slopes_but_no_rows(small):
    plot = sw.moments(small, "y", "x", by="g").fit().plot
    assert get_part(plot.slopes(), "slope").height == 3
    with pytest.raises(sw.SlopewiseError, match="needs the rows"):
        plot.line()


@pytest.mark.parametrize("name", ROW_CHARTS)
def test_a_changed_source_raises(small, name):
    frame = small.to_pandas()
    fit = sw.fit(frame, "y", "x")
    frame.loc[0, "y"] = np.nan
    with pytest.raises(sw.SourceChangedError):
        getattr(fit.plot, name)()


@pytest.mark.parametrize("name", CHARTS)
@pytest.mark.parametrize("by", [None, "g"])
def test_nothing_to_draw(small, name, by):
    for data in (small.clear(), small.with_columns(y=float("nan"))):
        with pytest.raises(sw.SlopewiseError, match="nothing to draw"):
            getattr(sw.fit(data, "y", "x", by=by).plot, name)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(groups=[9]), "no group g = 9; the groups are 0; 1; 2"),
        (dict(groups=[1.5]), "no group"),
        (dict(groups=["a"]), "groups gives String"),
        (dict(groups=[]), "empty"),
        (dict(band="wide"), "choose from"),
        (dict(color="kinds"), "did you mean 'kind'"),
        (dict(overlay=[(1, 2)]), "takes a dict"),
        (dict(overlay={"a": 1}), "a fit or an"),
    ],
)
def test_invalid_line_options(small, options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(small, "y", "x", by="g").plot.line(**options)


@pytest.mark.parametrize(("n", "tolerance"), [(150, 1e-9), (60_000, 0.01)])
def test_contrast(n, tolerance):
    data = make_synthetic(n).rename({"g": "p"})
    chart = sw.contrast(data, "y", "kind", by="p").plot()
    left, right = chart.hconcat
    p, q = (data.filter(p=1, kind=kind)["y"] for kind in "pq")
    box = get_part(left, "box", 1).filter(category="q").select("low", "q1", "median", "q3", "high")
    assert_allclose(box.row(0), np.percentile(q, [5, 25, 50, 75, 95]), atol=tolerance)
    interval = stats.ttest_ind(q, p).confidence_interval()
    assert_allclose(get_part(right, "difference", 1).select("low", "high").row(0), interval)
    assert render_texts(chart).count("reference") == 3


@pytest.mark.parametrize("groups", [30, 250])
def test_the_forest_of_a_contrast_has_all_groups(groups):
    data = make_synthetic(40 * groups, groups)
    contrast = sw.contrast(data, "y", "kind", by="g")
    drawn = get_part(contrast.plot(kind="forest"), "slope")
    assert drawn.height == groups and drawn["x"].is_sorted(descending=True)
    p, q = (data.filter(g=9, kind=kind)["y"] for kind in "pq")
    interval = stats.ttest_ind(q, p).confidence_interval()
    assert_allclose(
        drawn.filter(pl.col("label").cast(str) == "9").select("low", "high").row(0), interval
    )
    assert get_part(contrast.plot(kind="forest", groups=[9, 3]), "slope").height == 2


def test_the_forest_of_several_categories(small):
    chart = sw.contrast(small, "y", "g", by="kind").plot(kind="forest")
    assert {"p, 1", "p, 2", "q, 1", "q, 2"} <= set(render_texts(chart))


def test_contrast_with_many_categories_and_a_group_without_the_reference():
    data = make_synthetic(3_000, 30).filter((pl.col("kind") == "p") | (pl.col("g") > 0))
    chart = sw.contrast(data, "y", "g", by="kind").plot()
    assert "The 20 most common of 30 categories" in get_notes(chart)
    assert render_texts(chart).count("no_reference") == 19


def test_rolling_slopes_match_statsmodels(small):
    data = small.with_row_index("t").rename({"g": "slope"})
    table = sw.rolling(data, "y", "x", by="slope", order_by="t", window=10)
    chart = sw.plot_rolling(table, "t", by="slope", groups=[2])
    last = get_part(chart, "window").row(-1, named=True)
    model = fit_ols(small.filter(g=2).tail(10))
    assert_allclose(
        [last[c] for c in ("y", "low", "high")], [model.params[1], *model.conf_int()[1]]
    )
    assert "slope = 2" in render_texts(chart)


def test_a_long_rolling_fit_is_thinned_but_keeps_its_extremes(large):
    table = sw.rolling(large.with_row_index("t"), "y", "x", by="g", order_by="t", window=50)
    chart = sw.plot_rolling(table, "t")
    drawn = get_part(chart, "window", 1)
    every = table.filter(pl.col("t") >= drawn["x"].min(), g=1)
    assert "Thinned to" in get_notes(chart) and len(chart.to_json()) < 1e6
    assert_allclose(
        [drawn["y"].min(), drawn["y"].max()], [every["slope"].min(), every["slope"].max()]
    )


def test_simulation_chart():
    chart = sw.simulate(n=20, reps=500, slope=3, seed=0).plot()
    assert get_part(chart, "bar")["y"].sum() == 500
    assert get_part(chart, "mark").filter(name="true slope")["x"].item() == 3
    assert "true slope" in render_texts(chart)


def test_the_readme_picture_can_be_drawn_again(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "chart.py"))
    script["build_chart"]().save(tmp_path / "chart.json")
    assert json.loads((tmp_path / "chart.json").read_text())["facet"]["field"] == "panel"


@pytest.mark.parametrize(("term", "index"), [("intercept", 0), ("w", 2)])
def test_rolling_terms_match_statsmodels(small, term, index):
    table = sw.rolling(small.with_row_index("t"), "y", "x", order_by="t", window=20, controls="w")
    chart = sw.plot_rolling(table, "t", term=term)
    model = smf.ols("y ~ x + w", small.tail(20).to_pandas()).fit()
    expected = [model.params.iloc[index], *model.conf_int().iloc[index]]
    assert_allclose(get_part(chart, "window").select("y", "low", "high").row(-1), expected)
    assert term in chart.title.text[0]
    with pytest.raises(sw.SlopewiseError, match="choose from 'intercept', 'slope', 'w'"):
        sw.plot_rolling(table, "t", term="z")


def test_volcano_of_20_000_groups():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2, 20_000, 10))
    y = x * np.where(np.arange(20_000) < 300, random.normal(0, 3, 20_000), 0)[:, None] + noise
    data = pl.DataFrame(dict(g=np.repeat(np.arange(20_000), 10), x=x.ravel(), y=y.ravel()))
    chart = sw.fit(data, "y", "x", by="g").plot.volcano()
    reference = stats.linregress(x, y, axis=1)
    adjusted = stats.false_discovery_control(reference.pvalue)
    points = get_part(chart, "slope")
    groups = points["label"].cast(int)
    assert_allclose(points["x"], reference.slope[groups], rtol=1e-8)
    assert_allclose(points["y"], -np.log10(adjusted[groups]), rtol=1e-6)
    significant = points.filter(color="significant")["label"].cast(int)
    assert set(significant) == set(np.flatnonzero(adjusted < 0.05))
    assert f"{len(significant)} of 20,000 slopes differ from 0" in get_notes(chart)
    assert points.height < 3_000 and len(chart.to_json()) < 1e6
    assert any(text.startswith(f"{reference.pvalue.argmin()} (") for text in render_texts(chart))


@pytest.mark.parametrize("by", [None, "g"])
def test_volcano_without_significant_groups(small, by):
    fit = sw.fit(small, "w", "x", by=by, level=0.999)
    assert get_notes(fit.plot.volcano("holm")).startswith("0 of ")
    assert "−log10(p-value)" in render_texts(fit.plot.volcano(None))


def test_titles_say_what_is_estimated(small):
    texts = " ".join(render_texts(sw.fit(small, "y", "x", by="g", log="both").plot.slopes()))
    assert "elasticity of y with respect to x" in texts
    treated = small.with_columns(treated=(pl.col("kind") == "q").cast(int))
    title = sw.contrast(treated, "y", "treated", by="g").plot(kind="forest").title.text
    expected = "How mean y for treated = 1 differs from that for treated = 0, in each g"
    assert " ".join(title) == expected
