"""Fixed effects, clusters and periods, against pyfixest and regressions on dummies."""

import warnings

import numpy as np
import polars as pl
import pytest
from references import (
    PANEL,
    approx,
    build_dummies,
    fit_statsmodels,
    get_term_statistics,
    load_wooldridge,
)
from scipy import linalg, signal
from statsmodels.stats import outliers_influence

import slopewise as sw

SINGLETON = pl.DataFrame(dict(unit="d", t=1, x=3, y=8, z=0))


@pytest.mark.parametrize(
    ("options", "se", "df"),
    [
        (dict(se="hac", order_by="t", lags=1), 0.0580011, 3),
        (dict(se="hac", order_by="t", lags=1, absorb="unit"), 0.0887526, 3),
        (dict(absorb="unit", cluster="unit", se="cr1"), 0.0747466, 2),
        (dict(absorb=["unit", "t"]), 0.1602681, 5),
        (dict(absorb=["unit", "t"], cluster="unit", se="cr1"), 0.0249179, 2),
    ],
    ids=str,
)
def test_small_panel_is_invariant_to_row_order(facade, options, se, df):
    frame = pl.concat([PANEL, SINGLETON], how="vertical_relaxed") if "absorb" in options else PANEL
    both = pl.concat([frame.with_columns(g=0), frame.reverse().with_columns(g=1)])
    table = facade.table(both, by="g", **options)
    assert table["slope_se"].to_list() == approx([se, se], 2e-6) and set(table["df"]) == {df}


def fit_pyfixest(
    frame, controls=(), absorb=(), cluster=(), se="classical", lags=None, weights=None, **_
):
    import pyfixest

    formula = " + ".join(["y ~ x", *controls]) + (f" | {' + '.join(absorb)}" if absorb else "")
    vcov = (
        {"CRV1": "+".join(cluster)} if cluster else dict(classical="iid", hc1="HC1", hac="DK")[se]
    )
    more = dict(vcov_kwargs=dict(lag=lags, time_id="t", panel_id="unit")) if se == "hac" else {}
    with warnings.catch_warnings(action="ignore"):
        return pyfixest.feols(
            formula,
            frame.to_pandas(),
            vcov=vcov,
            weights=weights,
            demeaner=pyfixest.MapDemeaner(fixef_tol=1e-13),
            **more,
        )


@pytest.fixture(scope="module")
def panels():
    rental = load_wooldridge("rental").select(
        unit="city", t="year", y="lrent", x="pctstu", z="lavginc", w="lpop"
    )
    jtrain = load_wooldridge("jtrain").select(
        unit="fcode", t="year", y="lsales", x="hrsemp", z="lemploy", w="employ"
    )
    region = (pl.col("unit").rank("dense").cast(pl.Int64) % 9).alias("region")
    return [
        frame.drop_nans().with_columns(pl.col("unit", "t").cast(pl.Int64), region)
        for frame in (rental, jtrain)
    ]


@pytest.mark.parametrize(
    "options",
    [
        dict(absorb=["unit"], cluster=["unit"]),
        dict(absorb=["unit"], cluster=["region"], controls=["z"], weights="w"),
        dict(absorb=["t"], cluster=["unit"]),
        dict(absorb=["unit"], se="hc1", controls=["z"]),
        dict(absorb=["unit", "t"], controls=["z"], weights="w"),
        dict(absorb=["unit", "t"], controls=["z"], se="hc1"),
        dict(absorb=["t", "unit"], controls=["z"], cluster=["unit"]),
        dict(absorb=["unit", "t"], cluster=["region", "unit"]),
    ],
    ids=str,
)
def test_real_panels_equal_pyfixest(facade, panels, options):
    options = options | dict(se="cr1") if "cluster" in options else options
    table = facade.table(
        pl.concat([p.with_columns(g=i) for i, p in enumerate(panels)], how="vertical_relaxed"),
        by="g",
        **options,
    )
    for row, frame in zip(table.to_dicts(), panels, strict=True):
        expected = fit_pyfixest(frame, **options).tidy().iloc[:, :4].to_numpy()
        actual = [[row[f"slope{end}"] for end in ("", "_se", "_t", "_p")]]
        actual += [list(control.values())[1:5] for control in row.get("controls", [])]
        # pyfixest takes p as 1 minus a probability, so its far tails have no digits.
        assert np.array(actual) == approx(expected, 1e-8, 1e-15)


@pytest.mark.parametrize("absorb", [[], ["unit"], ["unit", "t"]], ids=str)
def test_driscoll_kraay_equals_pyfixest(absorb):
    frame = load_wooldridge("wagepan").select(unit="nr", t="year", y="lwage", x="union", z="hours")
    options = dict(se="hac", order_by="t", lags=2, controls=["z"], absorb=absorb)
    expected = fit_pyfixest(frame, **options).tidy().loc["x"].to_numpy()[:4]
    assert sw.fit(frame, "y", "x", **options).table.select(
        "slope", "slope_se", "slope_t", "slope_p"
    ).row(0) == approx(expected)


pytestmark = pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")


def build_two_way_panel(seed, n, links):
    random = np.random.default_rng(seed)
    a = random.integers(0, n // 4, n)
    b = links(random, a)
    x, z, noise = random.normal(size=(3, n))
    return pl.DataFrame(
        dict(
            a=a, b=b, x=x + a % 5, z=z + b, y=x + z + a % 7 + b + noise, w=random.uniform(0.2, 5, n)
        )
    )


GRAPHS = dict(
    mixed=lambda random, a: random.integers(0, 12, len(a)),
    islands=lambda random, a: a // 10 * 4 + random.integers(0, 3, len(a)),
    chain=lambda random, a: a + random.integers(0, 2, len(a)),
    nested=lambda random, a: a // 3,
)


@pytest.mark.parametrize("skipped", [(), ("JACOBI",), ("JACOBI", "SPANNING_TREE")], ids=str)
@pytest.mark.parametrize("graph", GRAPHS)
def test_two_fixed_effects_equal_dummy_regression(graph, skipped, monkeypatch):
    for preconditioner in skipped:
        monkeypatch.setattr(f"slopewise.numeric.schur_complement.{preconditioner}_ITERATIONS", 1)
    frames = [
        build_two_way_panel(seed, 160, GRAPHS[graph]).with_columns(g=seed) for seed in range(2)
    ]
    fit = sw.fit(pl.concat(frames), "y", "x", "g", controls="z", absorb=["a", "b"], weights="w")
    rows = fit.augment().collect()
    for row, frame in zip(fit.table.to_dicts(), frames):
        design = np.column_stack(
            [frame["x"], frame["z"], build_dummies(frame["a"]), build_dummies(frame["b"])]
        )
        # The dummies are collinear, and pinv's default cutoff of 1e-15 (statsmodels' too) may
        # invert a singular value that is only rounding error. So fit linearly independent columns.
        pivots = linalg.qr(design, mode="r", pivoting=True)[1]
        independent = np.sort(pivots[: np.linalg.matrix_rank(design, rtol=1e-10)])
        result = fit_statsmodels(frame["y"].to_numpy(), design[:, independent], frame, weights="w")
        assert (row["slope"], row["slope_se"], row["df"]) == approx(
            (result.params[0], result.bse[0], result.df_resid)
        )
        assert rows.filter(g=row["g"])["fitted"].to_numpy() == approx(
            result.fittedvalues, 1e-8, 1e-9
        )
        # Pairs that were never seen together are predicted if the fitted rows link them.
        new_design = np.column_stack(
            [design[:, : -frame["b"].n_unique()], build_dummies(frame["b"].reverse())]
        )
        projection = np.linalg.pinv(design, rtol=1e-10) @ design
        is_connected = np.abs(new_design - new_design @ projection).max(axis=1) < 1e-8
        predicted = fit.predict(frame.with_columns(pl.col("b").reverse()))["predicted"].to_numpy()
        assert predicted == pytest.approx(
            np.where(is_connected, new_design[:, independent] @ result.params, np.nan), nan_ok=True
        )
    assert rows["leverage"].count() == rows["cooks_d"].count() == 0


@pytest.mark.parametrize("graph", GRAPHS)
def test_regressor_collinear_with_two_fixed_effects(graph):
    frame = build_two_way_panel(3, 4_000, GRAPHS[graph]).with_columns(
        sum=pl.col("a").sqrt() * 1e3 + 0.1 * pl.col("b") + 1e6
    )
    assert sw.fit(frame, "y", "sum", absorb=["a", "b"]).table["status"][0] == "collinear_x"
    mixed = pl.col("sum") + pl.col("z")
    assert (
        sw.fit(frame, "y", mixed, controls="z", absorb=["a", "b"]).table["status"][0]
        == "collinear_x"
    )
    plain, with_collinear_control = (
        sw.fit(frame, "y", "x", controls=c, absorb=["a", "b"]).table for c in ([], "sum")
    )
    assert with_collinear_control.select("slope", "slope_se", "df").row(0) == approx(
        plain.select("slope", "slope_se", "df").row(0)
    )


def test_two_way_clustered_se_is_invariant_to_x_origin(anywhere):
    frame = pl.DataFrame(dict(x=[2, 2, 4, 5, 0, 5, 3, 2, 4], y=[5, 2, 2, 6, 5, 4, 3, 6, 3]))
    frame = frame.with_columns(a=np.arange(9) // 3, b=np.arange(9) % 3)
    original, shifted = (
        anywhere.row(frame.with_columns(pl.col("x") + s), cluster=["a", "b"], se="cr1")
        for s in (0, 100)
    )
    assert [original["slope_se"], shifted["slope_se"]] == approx([0.2021387] * 2, 1e-6)
    assert (original["status"], original["intercept_se"]) == ("ok", None)


@pytest.mark.parametrize("se", ["hc0", "hc3"])
def test_dominant_weight_gives_no_inference(anywhere, b, se):
    row = anywhere.row(
        b.with_columns(w=pl.Series([1e10, 1, 1, 1, 1])), intercept=False, se=se, weights="w"
    )
    assert row["status"] == "no_inference"


def test_invalid_panel_options_raise():
    months = PANEL.with_columns(pl.format("2020m{}", pl.col("t") + 8).alias("month"))
    with pytest.raises(sw.SlopewiseError, match=r"'month' is text.*to_date"):
        sw.fit(months, "y", "x", se="hac", order_by="month")
    ordered = months.cast({"month": pl.Enum([f"2020m{m}" for m in range(9, 13)])})
    assert sw.fit(ordered, "y", "x", se="hac", order_by="month", lags=1).table["slope_se"][
        0
    ] == approx(0.0580011, 1e-6)
    with pytest.raises(sw.SlopewiseError, match="repeats a value of 't'"):
        sw.fit(PANEL, "y", "x", se="ar1", order_by="t")
    with pytest.raises(sw.SlopewiseError, match="needs each row's leverage"):
        sw.fit(PANEL, "y", "x", absorb=["unit", "t"], se="hc3")
    assert sw.fit(PANEL, "y", "x", order_by="t").diagnose()["durbin_watson"][0] is None


@pytest.fixture(scope="module")
def wages():
    g = 2 * pl.col("female") + pl.col("married")
    return load_wooldridge("wage1").select(
        g=g, y="wage", x="exper", w=pl.col("educ") + 1, a="tenure", c="educ"
    )


def fit_blocks(frame, *blocks, **options):
    return fit_statsmodels(frame["y"].to_numpy(), np.column_stack(blocks), frame, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"se": "hc1"},
        {"cluster": "c", "se": "cr1"},
        {"cluster": "c", "se": "cr1", "weights": "w"},
    ],
    ids=str,
)
def test_one_fixed_effect_equals_dummy_regression(facade, wages, options):
    wages = wages.filter(pl.len().over("g", "a") > 1)
    table = facade.table(wages, by="g", absorb="a", **options)
    assert table.height == 4
    for row in table.to_dicts():
        group = wages.filter(g=row["g"])
        cells = build_dummies(group["a"])
        result, intercepts_only = (
            fit_blocks(group, group["x"], cells, **options),
            fit_blocks(group, cells, weights=options.get("weights")),
        )
        expected = {f"slope{end}": value for end, value in get_term_statistics(result, 0).items()}
        expected |= dict(
            r2=1 - result.ssr / intercepts_only.ssr,
            sigma=result.scale**0.5,
            adj_r2=1 - result.scale / intercepts_only.scale,
        )
        assert {name: row[name] for name in expected} == approx(expected)
        assert all(value is None for name, value in row.items() if name.startswith("intercept"))


def test_absorb_with_hc3_predict_and_augment(wages):
    frame = wages.filter(pl.len().over("a") > 1)
    result = fit_blocks(frame, frame["x"], build_dummies(frame["a"]))
    robust = sw.fit(frame, "y", "x", absorb="a", se="hc3")
    assert robust.table["slope_se"][0] == approx(result.HC3_se[0])
    assert robust.predict(frame)["mean_low"].count() == 0
    fit = sw.fit(frame, "y", "x", absorb="a")
    expected = result.get_prediction().summary_frame().drop(columns="mean_se").to_numpy()
    assert fit.predict(frame).drop(frame.columns).to_numpy() == approx(expected)
    assert fit.predict({"x": [1], "a": [999]})["predicted"].to_list() == [None]
    cooks = outliers_influence.OLSInfluence(result).cooks_distance[0]
    assert fit.augment().collect()["cooks_d"].to_numpy() == approx(cooks, 1e-8, 1e-12)
    with pytest.raises(sw.SlopewiseError, match="no intercept"):
        fit.test(intercept=0)


def test_absorb_when_x_varies_only_between_cells(wages):
    fit = sw.fit(wages.with_columns(x=pl.col("a") * 0.1), "y", "x", absorb="a", se="hc1")
    assert fit.table.select("slope", "status").row(0) == (None, "constant_x")


@pytest.mark.parametrize(
    ("dtype", "offset", "effect"),
    [(pl.Float64, 10**12, 0), (pl.Float64, 0, 10**11), (pl.Int64, 0, 10**16)],
)
@pytest.mark.parametrize("rows_in_cell", [1, 2])
def test_two_fixed_effects_demean_large_values_exactly(dtype, offset, effect, rows_in_cell):
    a, b = np.divmod(np.arange(60 * rows_in_cell) % 60, 6)
    x, y = np.random.default_rng(0).integers(0, 50, (2, len(a)))
    frame = pl.DataFrame(dict(a=a, b=b, x=x, y=y))
    design = np.column_stack([x, build_dummies(frame["a"]), build_dummies(frame["b"])[:, 1:]])
    result = fit_statsmodels(y, design, frame, se="hc1")
    shifted = frame.with_columns(x=pl.Series(x + offset + effect * (a + b**2)).cast(dtype))
    table = sw.fit(shifted, "y", "x", absorb=["a", "b"], se="hc1").table
    assert table.select("slope", "slope_se").row(0) == approx((result.params[0], result.bse[0]))


def test_well_connected_graph_with_long_path_is_not_factorized(monkeypatch):
    random, tail = np.random.default_rng(0), np.arange(3_000)
    a = np.append(np.arange(9_000) // 3, 3_000 + tail // 6)
    b = np.append(random.integers(0, 600, 9_000), 599 + (tail + 3) // 6)
    x = random.normal(size=len(a))
    frame = pl.DataFrame(dict(a=a, b=b, x=x, y=2 * x + np.sqrt(a) + np.sqrt(b)))
    # The factorization would fill in.
    monkeypatch.delattr("slopewise.numeric.schur_complement.SchurComplement._exact_preconditioner")
    assert sw.fit(frame, "y", "x", absorb=["a", "b"]).table["slope"].item() == approx(2)


def test_extreme_weights_on_path_graph():
    random, row = np.random.default_rng(0), np.arange(1_200)
    a, b = row // 6, (row + 3) // 6
    x, noise = random.normal(size=(2, len(row)))
    w = 10.0 ** (random.uniform(-9, 9, len(row))[b] + random.uniform(-4, 4, len(row)))
    frame = pl.DataFrame(dict(a=a, b=b, x=x + np.sin(a), y=x + noise, w=w))
    # Without a cycle, two fixed effects give each pair of levels its own effect.
    dx, dy = (
        pl.col(v) - ((pl.col(v) * pl.col("w")).sum() / pl.col("w").sum()).over("a", "b")
        for v in "xy"
    )
    slope = frame.select((dx * dy * pl.col("w")).sum() / (dx * dx * pl.col("w")).sum()).item()
    assert sw.fit(frame, "y", "x", absorb=["a", "b"], weights="w").table["slope"][0] == approx(
        slope
    )


def test_controls_of_opposite_scales_in_small_cells():
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(40, 4)), list("xyuv"))
    frame = frame.with_columns(a=np.arange(40) // 2)
    design = np.column_stack([frame.select("x", "u", "v"), build_dummies(frame["a"])])
    result = fit_statsmodels(frame["y"].to_numpy(), design, frame)
    scaled = frame.with_columns(pl.col("u") * 1e90, pl.col("v") * 1e-90)
    for controls in (["u", "v"], ["v", "u"]):
        table = sw.fit(scaled, "y", "x", controls=controls, absorb="a").table
        assert table.select("slope", "slope_se").row(0) == approx((result.params[0], result.bse[0]))


def test_ar1_size_with_year_fixed_effects():
    noise = np.random.default_rng(0).normal(size=(2, 1_000, 170))
    x, y = signal.lfilter([1], [1, -0.75], noise)[:, :, 50:].reshape(2, -1)
    g, month = np.divmod(np.arange(len(x)), 120)
    frame = pl.DataFrame(dict(g=g, month=month, year=month // 12, x=x, y=y))
    table = sw.fit(frame, "y", "x", "g", se="ar1", order_by="month", absorb="year").table
    assert 0.025 < (table["slope_p"] < 0.05).mean() < 0.07
