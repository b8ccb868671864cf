"""`compare()` and `shrink()`: exact values, options and invalid input."""

import pickle
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from references import approx, build_dummies, fit_ols, fit_statsmodels, load_wooldridge
from scipy import stats
from scipy.linalg import block_diag
from statsmodels.stats import multitest, oneway

import slopewise as sw
from slopewise.analysis import shared_errors


@pytest.fixture(scope="module")
def wages():
    frame = load_wooldridge("wage1").with_columns(g=2 * pl.col("female") + pl.col("married"))
    return frame.select(
        "g",
        y="wage",
        x="exper",
        w=pl.col("educ") + 1,
        a="tenure",
        c="educ",
        nested=pl.col("g") * 100 + pl.col("tenure"),
    )


def fit_reference(frame, *blocks, **options):
    return fit_statsmodels(frame["y"].to_numpy(), np.column_stack(blocks), frame, **options)


@pytest.mark.parametrize("options", [{}, {"weights": "w"}], ids=str)
def test_compare_with_equal_variances_is_the_interaction_model(wages, options):
    comparison = sw.fit(wages, "y", "x", by="g", **options).compare(equal_variance=True)
    groups, x = build_dummies(wages["g"]), wages["x"].to_numpy()
    interaction = fit_reference(wages, groups * x[:, None], groups, **options)
    expected = interaction.f_test(np.eye(8)[1:4] - np.eye(8)[0])
    assert (comparison.f, comparison.p) == approx((expected.fvalue, expected.pvalue))
    assert comparison.df == (expected.df_num, expected.df_denom)
    assert comparison.pooled == approx(fit_ols(wages, **options).params[1])
    assert comparison.within == approx(fit_reference(wages, x, groups, **options).params[0])
    assert not comparison.reversal and comparison.left_out.is_empty()

    sxx = 1 / np.diag(interaction.normalized_cov_params)[:4]
    others = (1 - np.eye(4)) * sxx
    against = interaction.t_test(
        np.hstack([np.eye(4) - others / others.sum(1)[:, None], np.zeros((4, 4))])
    )
    statistics = [
        against.effect,
        against.sd,
        against.pvalue,
        multitest.multipletests(against.pvalue, method="holm")[1],
    ]
    table = comparison.groups.select("difference", "se", "p", "p_adjusted")
    assert table.to_numpy() == approx(np.column_stack(statistics))


def test_compare_keeps_exact_lines_and_names_what_it_leaves_out(wages):
    extra = pl.DataFrame(
        {"g": [7, 7, 8, 8, 8, 9], "x": [1, 2, 1, 2, 3, 5], "y": [1.0, 5, 1, 2, 3, 4]}
    )
    frame = pl.concat([wages.select(extra.columns), extra], how="vertical_relaxed")
    comparison = sw.fit(frame, "y", "x", by="g").compare(equal_variance=True)
    assert comparison.left_out.rows() == [(9, "too_few_rows")] and "left out: 1" in repr(comparison)
    kept = frame.filter(pl.col("g") < 9)
    groups, x = build_dummies(kept["g"]), kept["x"].to_numpy()
    f, p, _ = fit_reference(kept, groups * x[:, None], groups).compare_f_test(
        fit_reference(kept, x, groups)
    )
    assert (comparison.f, comparison.p, comparison.pooled) == approx(
        (f, p, fit_ols(kept).params[1])
    )
    for se in ("classical", "hc1"):
        assert sw.fit(frame, "y", "x", by="g", se=se).compare().left_out["g"].to_list() == [7, 8, 9]


def test_compare_of_means_is_brown_and_forsythes_test(wages):
    """Through the origin, the slope on a constant is the mean."""
    comparison = sw.fit(wages, "y", pl.lit(1.0) + 0 * pl.col("x"), "g", intercept=False).compare()
    expected = oneway.anova_oneway(wages["y"].to_numpy(), wages["g"].to_numpy(), use_var="bf")
    statistics = (comparison.f, comparison.p, *comparison.df)
    assert statistics == approx((expected.statistic, expected.pvalue, *expected.df))


def test_two_groups_get_welchs_test(wages):
    frame = wages.filter(pl.col("g") < 2)
    fits = [fit_ols(frame.filter(g=g)) for g in (0, 1)]
    variances = np.array([fit.bse[1] ** 2 for fit in fits])
    t = (fits[0].params[1] - fits[1].params[1]) / variances.sum() ** 0.5
    df = variances.sum() ** 2 / (variances**2 / [fit.df_resid for fit in fits]).sum()
    comparison = sw.fit(frame, "y", "x", by="g").compare()
    assert (comparison.f, *comparison.df) == approx((t * t, 1, df))
    assert comparison.groups["t"].to_list() == approx([t, -t])
    for adjust in ("holm", "bonferroni", "bh"):  # there is one comparison
        groups = sw.fit(frame, "y", "x", by="g").compare(adjust).groups
        assert groups["p_adjusted"].to_list() == approx([comparison.p] * 2)


@pytest.mark.parametrize(
    "options",
    [{}, dict(se="hc3"), dict(cluster="nested"), dict(cluster="nested", se="cr1")],
    ids=str,
)
def test_each_pair_gets_welchs_test_on_the_table(wages, options):
    """The stratum "b" has three groups, so it needs the other tests."""
    extra = wages.filter(pl.col("g") > 0).with_columns(pl.col("nested") + 1_000, pair=pl.lit("b"))
    frame = pl.concat([wages.filter(pl.col("g") < 2).with_columns(pair=pl.lit("a")), extra])
    fit = sw.fit(frame, "y", "x", ["pair", "g"], **options)
    slopes, se, df = fit.table.select("slope", "slope_se", "df").head(2).to_numpy().T
    t, df = np.diff(slopes)[0] / np.hypot(*se), np.hypot(*se) ** 4 / (se**4 / df).sum()
    expected = (t * t, 1, df, 2 * stats.t.sf(abs(t), df))
    assert fit.compare(within="pair").table.row(0)[1:5] == approx(expected)


def build_nuisance_columns(frame, controls=(), absorb=(), intercept=True, **_):
    """The columns other than x in a group's regression."""
    effects = [build_dummies(frame[name])[:, 1:] for name in absorb]
    return np.column_stack(
        [np.ones((len(frame), int(intercept))), *effects, *(frame[c] for c in controls)]
    )


def compute_jackknife_variance(group, unit, weights=None, **options):
    """The sum of the squared changes of the slope, as each unit is left out."""

    def fit_slope(frame):
        return fit_reference(
            frame, frame["x"], build_nuisance_columns(frame, **options), weights=weights
        ).params[0]

    full = fit_slope(group)
    return sum((fit_slope(group.filter(unit != value)) - full) ** 2 for value in unit.unique())


def compute_first_difference_se(groups, variances):
    """Of three groups. `others` reveals the weights of the second and the third."""
    _, second, third = groups["slope"]
    share = (groups["others"][0] - third) / (second - third)
    return np.dot(variances, [1, share**2, (1 - share) ** 2]) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        dict(se="hc0"),
        dict(se="hc2", weights="w", absorb=["c"]),
        dict(cluster="nested", weights="w"),
        dict(cluster="nested", absorb=["c"]),
    ],
    ids=str,
)
def test_robust_differences_use_the_jackknife(facade, wages, options):
    if facade.name == "spark" and options != dict(cluster="nested", absorb=["c"]):
        pytest.skip("Spark is slow, and one model takes most steps")
    frame = wages.filter(pl.col("g") < 3).group_by("g").head(25).sort("g")
    frame = frame.with_columns(row=pl.int_range(pl.len()))
    fit = facade.fit(frame, by="g", **options)
    variances = [
        compute_jackknife_variance(group, group[options.get("cluster", "row")], **options)
        for group in frame.partition_by("g")
    ]
    variances = np.maximum(variances, fit.table["slope_se"].to_numpy() ** 2)
    groups = fit.compare().groups
    assert groups["se"][0] == approx(compute_first_difference_se(groups, variances))


def test_two_way_clusters_that_nest_give_the_coarser_ones(wages):
    frame = wages.with_row_index("row")
    one, two = (sw.fit(frame, "y", "x", "g", cluster=c) for c in ("nested", ["nested", "row"]))
    assert (two.compare().groups["se"] >= one.compare().groups["se"] * (1 - 1e-9)).all()
    assert two.compare().df[1] <= 1.5 * one.compare().df[1]


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}, {"cluster": "nested"}], ids=str)
def test_no_result_depends_on_order_origin_or_unit(wages, options):
    moved = wages.sample(fraction=1, shuffle=True, seed=0)
    moved = moved.with_columns(pl.col("x") + 1e7, pl.col("y") * 1e-60)
    first, second = (sw.fit(frame, "y", "x", by="g", **options) for frame in (wages, moved))
    assert second.compare().p == approx(first.compare().p)
    assert second.compare().groups["p"].to_list() == approx(first.compare().groups["p"].to_list())
    for name in ("slope_shrunk", "slope_shrunk_se"):
        assert second.shrink()[name].to_numpy() * 1e60 == approx(first.shrink()[name].to_numpy())


@pytest.mark.parametrize("se", ["classical", "hc1"])
def test_one_outlying_small_group_is_found(se):
    random = np.random.default_rng(0)
    g, x = np.repeat([0, 1], 8), random.normal(size=16)
    frame = pl.DataFrame({"g": g, "x": x, "y": 50 * g * x + random.normal(size=16)})
    assert sw.fit(frame, "y", "x", by="g", se=se).compare().p < 0.001


def test_a_slope_that_rests_on_one_cluster_is_left_out(wages):
    treated = pl.when(pl.col("g") == 0).then(pl.col("a") == 0).otherwise("x")
    comparison = sw.fit(wages, "y", treated, by="g", cluster="nested").compare()
    assert comparison.left_out.rows() == [(0, "no_inference")]


def test_a_comparison_pickles_and_shows_only_its_results(wages):
    comparison = sw.fit(wages.rename({"g": "p"}), "y", "x", by="p", se="hc1").compare()
    copy = pickle.loads(pickle.dumps(comparison))
    assert repr(copy) == repr(comparison) and copy.groups.equals(comparison.groups)
    assert copy.groups.columns[0] == "p" and "slr_p" in copy.groups.columns
    shown = {name for name in dir(copy) if not name.startswith("_")}
    assert shown == {"f", "df", "p", "pooled", "within", "reversal", "groups", "left_out", "table"}


def test_stored_moments_are_enough_for_classical_errors(wages):
    fit, stored = sw.fit(wages, "y", "x", by="g"), sw.moments(wages, "y", "x", by="g").fit()
    assert stored.compare().p == approx(fit.compare().p)
    assert stored.shrink()["shrinkage"].to_list() == approx(fit.shrink()["shrinkage"].to_list())


@pytest.mark.parametrize(
    "options",
    [{}, dict(se="cr1", controls="z", weights="w"), dict(absorb="t"), dict(absorb=["unit", "t"])],
    ids=str,
)
def test_clustered_moments_give_the_results_of_the_rows(panel, tmp_path, options):
    panel.write_parquet(path := tmp_path / "panel.parquet")
    options = options | dict(y="y", x="x", by="g", cluster="unit")
    expected, stored = sw.fit(panel, **options), sw.moments(panel, **options).fit()
    refreshed = sw.refresh(tmp_path / "state", path, **options)
    path.unlink()
    for fit in (stored, refreshed, pickle.loads(pickle.dumps(stored))):
        assert_frame_equal(fit.compare().table, expected.compare().table)
        assert_frame_equal(fit.compare().groups, expected.compare().groups)
        assert_frame_equal(fit.shrink(), expected.shrink())


def test_stored_moments_show_clusters_that_span_groups(panel):
    frame = panel.with_columns(pl.col("y") + 3 * pl.col("x") * pl.col("t"))
    stored = sw.moments(frame, "y", "x", "unit", cluster="t").fit()
    assert_frame_equal(stored.shrink(), sw.fit(frame, "y", "x", "unit", cluster="t").shrink())
    with pytest.raises(sw.SlopewiseError, match="span groups"):
        stored.compare()


def test_compare_rejects_invalid_fits(wages):
    with pytest.raises(sw.SlopewiseError, match="clusters of 'a' span groups"):
        sw.fit(wages, "y", "x", by="g", cluster="a").compare()
    with pytest.raises(sw.SlopewiseError, match="takes the rows as independent"):
        sw.fit(wages, "y", "x", by="g", cluster="nested").compare(equal_variance=True)
    with pytest.raises(sw.SlopewiseError, match="not supported with shared_effects"):
        sw.fit(wages, "y", "x", by="g", shared_effects="c").compare(equal_variance=True)
    with pytest.raises(sw.SlopewiseError, match="needs 2 groups"):
        sw.fit(wages, "y", "x").compare()
    with pytest.raises(sw.SlopewiseError, match="contrast"):
        sw.fit(wages, "y", None, by="g").compare()


@pytest.fixture(scope="module")
def stores():
    """Synthetic sales: dearer stores sell more, yet each sells less when its own price rises."""
    random = np.random.default_rng(0)
    store = random.integers(0, 8, 800)
    log_price = store / 4 + random.normal(0, 0.1, 800)
    log_units = store - 2 * log_price + random.normal(0, 0.1, 800)
    return pl.DataFrame({"store": store, "price": np.exp(log_price), "units": np.exp(log_units)})


@pytest.mark.parametrize("options", [{"se": "hc0"}, {"cluster": "week"}], ids=str)
def test_a_plain_reversal_is_flagged_under_any_errors(stores, options):
    frame = stores.with_columns(week=pl.int_range(pl.len()) % 20)
    fit = sw.fit(frame, "units", "price", by="store", log="both", **options)
    assert "Simpson's reversal" in str(fit.summary())


def test_a_reversal_is_flagged_in_groups_of_two_rows():
    random = np.random.default_rng(0)
    g, x = np.repeat(np.arange(200), 2), random.normal(size=400)
    frame = pl.DataFrame({"g": g, "x": g + x, "y": g - x + random.normal(size=400)})
    assert sw.fit(frame, "y", "x", by="g").compare(equal_variance=True).reversal


def test_simpsons_reversal(stores):
    fit = sw.fit(stores, "units", "price", by="store", log="both")
    comparison = fit.compare()
    assert comparison.reversal and comparison.pooled > 1 and comparison.within == approx(-2, 0.05)
    assert "Simpson's reversal" in str(fit.summary())
    absorbed = sw.fit(stores, "units", "price", absorb="store", log="both")
    assert absorbed.table["slope"][0] == approx(comparison.within)
    assert (
        "R² (within)" in str(absorbed.summary())
        and "store fixed effects" in absorbed.interpret()[0]
    )


@pytest.mark.parametrize(("spread", "noise_spread"), [(0.0, 0.0), (0.3, 0.0), (0.3, 0.7)])
def test_shrinking_lowers_the_error_and_its_intervals_cover(spread, noise_spread):
    random = np.random.default_rng(5)
    truth, noise = random.normal(1, spread, 3000), random.lognormal(0, noise_spread, 3000)
    g = np.repeat(np.arange(3000), random.integers(2, 14, 3000))
    x = random.normal(size=len(g))
    frame = pl.DataFrame({"g": g, "x": x, "y": truth[g] * x + random.normal(0, noise[g])})
    table = sw.fit(frame, "y", "x", by="g").shrink().with_columns(truth=truth)
    assert table["slope_shrunk"].is_null().equals(table["status"] != "ok", check_names=False)
    table = table.drop_nulls()
    raw, shrunk = ((table[name] - table["truth"]).to_numpy() for name in ("slope", "slope_shrunk"))
    assert np.mean(shrunk**2) < 0.3 * np.mean(raw**2)
    assert np.mean(shrunk**2) < spread**2 + 1e-3  # better than one slope for all, too
    assert np.mean(np.abs(shrunk) < 1.96 * table["slope_shrunk_se"].to_numpy()) > 0.92


def test_shrink_needs_three_groups(wages):
    with pytest.raises(sw.SlopewiseError, match="needs 3 groups"):
        sw.fit(wages.filter(pl.col("g") < 2), "y", "x", by="g").shrink()


@pytest.fixture(scope="module")
def brands():
    """Synthetic products of four brands with slopes of their own; the last has two products."""
    random = np.random.default_rng(0)
    brand = np.repeat([0, 1, 2, 3], [40, 25, 3, 2])
    truth = brand + random.normal(0, 0.2, 70)
    product, x = np.repeat(np.arange(70), 12), random.normal(size=840)
    frame = pl.DataFrame({"product": product, "brand": brand[product], "x": x})
    return frame.with_columns(
        brand=pl.col("brand").replace(1, None),
        maker=pl.col("brand") % 2,
        week=pl.int_range(pl.len()) % 12,
        y=truth[product] * x + random.normal(size=840),
    ).sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.parametrize("options", [{}, {"cluster": "week"}], ids=str)
def test_shrink_within_gives_each_value_its_own_prior(brands, options):
    keys, statistics = (
        ["product", "brand", "maker"],
        ["slope_shrunk", "slope_shrunk_se", "shrinkage"],
    )
    table = sw.fit(brands, "y", "x", keys, **options).shrink(within=["maker", "brand"])
    for brand in (0, None, 2, 3):
        ours = pl.col("brand").eq_missing(brand)
        # Two products cannot give a prior, and get that of all.
        alone = sw.fit(brands if brand == 3 else brands.filter(ours), "y", "x", keys, **options)
        expected = alone.shrink().filter(ours).select(statistics)
        assert table.filter(ours).select(statistics).to_numpy() == approx(expected.to_numpy())


def test_shrink_rejects_invalid_within(brands):
    fit = sw.fit(brands, "y", "x", by=["product", "brand"])
    with pytest.raises(sw.SlopewiseError, match="did you mean 'brand'"):
        fit.shrink(within="brnd")
    with pytest.raises(sw.SlopewiseError, match="every key"):
        fit.shrink(within=["brand", "product"])
    with pytest.raises(sw.SlopewiseError, match="names of keys"):
        fit.shrink(within=pl.col("brand"))
    assert fit.shrink(within="product").equals(fit.shrink())


def test_equal_slopes_shrink_to_themselves(b):
    frame = pl.concat([b.with_columns(g=g) for g in range(5)])
    table = sw.fit(frame, "y", "x", by="g").shrink()
    assert table["slope_shrunk"].to_list() == approx([0.6] * 5)
    assert table["slope_shrunk_se"].is_between(0.28 / 5**0.5, 0.28).all()


@pytest.fixture(scope="module")
def panel():
    """Synthetic and unbalanced: 4 groups of 12 units over 6 periods."""
    random = np.random.default_rng(0)
    unit, t = np.divmod(np.arange(288), 6)
    z, x, y = random.normal(size=(3, 288)) + random.normal(size=(3, 48))[:, unit]
    columns = dict(g=unit // 12, unit=unit, t=t, z=z, q=z * z, x=x + z, y=y + x - z + t)
    frame = pl.DataFrame(columns | dict(w=random.uniform(1, 3, 288)))
    return frame.sample(fraction=0.9, seed=0).sort("unit", "t")


PARTIALLED = [
    dict(controls=["z", "q"], weights="w"),
    dict(controls=["z"], intercept=False),
    dict(controls=["z"], absorb=["unit"]),
    dict(controls=["z"], absorb=["unit", "t"], weights="w"),
]


@pytest.mark.parametrize("options", PARTIALLED, ids=str)
def test_compare_with_controls_and_absorbed_effects(panel, options):
    single_row = panel.head(1).with_columns(pl.col("g") - 1)
    fit = sw.fit(pl.concat([single_row, panel]), "y", "x", by="g", **options)
    comparison, weights = fit.compare(equal_variance=True), options.get("weights")
    rest = block_diag(
        *(build_nuisance_columns(group, **options) for group in panel.partition_by("g"))
    )
    x = panel["x"].to_numpy()
    common = fit_reference(panel, x, rest, weights=weights)
    separate = fit_reference(panel, build_dummies(panel["g"]) * x[:, None], rest, weights=weights)
    f, p, _ = separate.compare_f_test(common)
    assert (comparison.f, comparison.p, comparison.df[1]) == approx((f, p, separate.df_resid))
    pooled = fit_reference(
        panel, x, build_nuisance_columns(panel, **options | dict(absorb=())), weights=weights
    )
    assert (comparison.pooled, comparison.within) == approx((pooled.params[0], common.params[0]))
    assert fit.compare().within == approx(common.params[0])


@pytest.mark.parametrize("options", PARTIALLED, ids=str)
@pytest.mark.parametrize("errors", [{"se": "hc1"}, {"cluster": "unit"}], ids=str)
def test_the_jackknife_with_controls_and_absorbed_effects(panel, options, errors):
    frame = panel.filter(pl.col("g") < 3).with_row_index("row")
    unit = errors.get("cluster", "row")
    fit = sw.fit(frame, "y", "x", by="g", **options, **errors)
    variances = [compute_jackknife_variance(g, g[unit], **options) for g in frame.partition_by("g")]
    groups = fit.compare().groups
    expected = compute_first_difference_se(
        groups, np.maximum(variances, fit.table["slope_se"].to_numpy() ** 2)
    )
    is_exact = unit == "row" and len(options.get("absorb", ())) < 2
    assert groups["se"][0] == approx(expected, 1e-8 if is_exact else 0.05)


@pytest.mark.parametrize("se", ["hac", "ar1"])
def test_two_series_have_one_comparison(se):
    random, t = np.random.default_rng(0), np.arange(40)
    y = random.normal(size=(2, 40)) + 5 * random.normal(size=40) + [t / 5, 0 * t]
    frame = pl.DataFrame(dict(g=np.repeat([0, 1], 40), t=np.tile(t, 2), y=y.ravel()))
    comparison = sw.fit(frame.reverse(), "y", "t", by="g", se=se, order_by="t").compare()
    slope = np.polyfit(t, y[0] - y[1], 1)[0]
    assert comparison.groups["difference"].to_list() == approx([slope, -slope])
    assert comparison.p < 0.05  # the common shock does not hide the difference
    assert comparison.groups["p_adjusted"].to_list() == approx([comparison.p] * 2)


def test_a_reversal_is_judged_net_of_the_controls(stores):
    fit = partial(sw.fit, stores.with_row_index("z"), "units", "price", by="store", log="both")
    assert fit(controls="z").compare().reversal
    assert not fit(controls=pl.col("store") * 1.0).compare().reversal


def test_compare_needs_less_evidence_of_a_reversal_once_it_knows_that_clusters_nest():
    random = np.random.default_rng(0)
    g, x = np.repeat(np.arange(20), 30), random.normal(size=600)
    frame = pl.DataFrame({"g": g, "x": g + x, "y": g - 0.3 * x + random.normal(size=600)})
    frame = frame.with_columns(pair=pl.int_range(pl.len()) // 2)
    assert sw.fit(frame, "y", "x", "g", cluster="pair").compare().reversal


@pytest.mark.parametrize("call", ["compare", "shrink"])
def test_robust_errors_need_the_same_rows(panel, tmp_path, call):
    panel.write_parquet(path := tmp_path / "panel.parquet")
    fit = sw.fit(path, "y", "x", by="g", controls="z", cluster="unit")
    with pytest.warns(UserWarning, match="assumed to be independent"):
        getattr(pickle.loads(pickle.dumps(fit)), call)()
    panel.with_columns(pl.col("y").reverse()).write_parquet(path)
    with pytest.raises(sw.SourceChangedError):
        getattr(fit, call)()


def build_portfolios(common_sd):
    """Synthetic: 300 groups on the same 24 values of x, with a common error."""
    random, (g, t) = np.random.default_rng(0), np.divmod(np.arange(7_200), 24)
    x, common = random.normal(size=(2, 24))[:, t]
    return pl.DataFrame(dict(g=g, x=x, y=common_sd * common + random.normal(size=len(g))))


@pytest.mark.parametrize("is_deleted", [False, True])
def test_classical_errors_do_not_need_the_source(tmp_path, is_deleted):
    (frame := build_portfolios(1)).write_parquet(path := tmp_path / "rows.parquet")
    fit, stored = sw.fit(path, "y", "x", "g"), sw.moments(frame, "y", "x", "g").fit()
    path.unlink() if is_deleted else frame.head(100).write_parquet(path)
    with pytest.warns(UserWarning, match="assumed to be independent") as caught:
        assert fit.compare().p == approx(stored.compare().p)
        assert_frame_equal(fit.shrink(), stored.shrink())
    assert len(caught) == 4


@pytest.mark.parametrize("common_sd", [0, 1])
def test_screening_a_large_fit_on_a_sample_keeps_the_result(facade, monkeypatch, common_sd):
    fit = facade.fit(build_portfolios(common_sd), by="g")
    expected = fit.compare()
    assert ("with correlated groups" in repr(expected)) == bool(common_sd)
    monkeypatch.setattr(shared_errors, "_MAX_ROWS_SEARCHED", 0)
    assert fit.compare().f == approx(expected.f)


@pytest.mark.parametrize("options", [{}, dict(cluster="unit")], ids=str)
@pytest.mark.parametrize("key", ["outcome", "regressor"])
def test_each_outcome_or_regressor_is_treated_on_its_own(panel, key, options):
    y, x = (["y", "z"], "x") if key == "outcome" else ("y", sw.each(["x", "z"]))
    fit = sw.fit(panel, y, x, "g", **options)
    alone = sw.fit(panel, *(("z", "x") if key == "outcome" else ("y", "z")), "g", **options)
    for call in (lambda f: f.compare().table.drop("p_adjusted"), sw.Fit.shrink, sw.Fit.pool):
        assert_frame_equal(call(fit).filter(pl.col(key) == "z").drop(key), call(alone))
    with pytest.raises(sw.SlopewiseError, match="by is needed"):
        sw.fit(panel, y, x).compare()


@pytest.mark.parametrize("count", [2, 10])
def test_the_error_of_shared_effects_is_common_to_the_groups(count):
    """The groups' x are so alike that this error is most of each slope's variance."""
    random, (g, t) = np.random.default_rng(0), np.divmod(np.arange(30 * count), 30)
    x, y = random.normal(size=(2, 30))[:, t] + random.normal(size=(2, len(g))) / 4
    frame = pl.DataFrame(dict(g=g, t=t, x=x, y=y + x * g / 4 / count))
    groups = build_dummies(frame["g"])
    joint = fit_reference(frame, groups * x[:, None], groups, build_dummies(frame["t"])[:, 1:])
    identity = np.eye(len(joint.params))
    fit = partial(sw.fit, frame, "y", "x", "g", shared_effects="t")
    expected = joint.f_test(identity[1:count] - identity[0]).fvalue
    assert fit().compare().f == approx(expected, 0.1)
    assert 0 < fit(se="hc3").compare().f < 1.1 * expected
    if count > 2:  # No estimate is more precise than the mean of all.
        mean_se = joint.t_test(identity[:count].mean(axis=0)).sd.item()
        assert fit().shrink()["slope_shrunk_se"].is_between(0.95 * mean_se, 1.5 * mean_se).all()


ERRORS = [{}, dict(se="hc1"), dict(cluster="unit"), dict(se="hac", order_by="time")]


@pytest.fixture(scope="module")
def series():
    """Synthetic: 3 stores of 4 quarters with 30 days each. Only store 2 changes its slope."""
    random, day = np.random.default_rng(0), np.arange(360)
    store, quarter = np.divmod(day // 30, 4)
    x, z, noise = random.normal(size=(3, 360))
    columns = dict(store=store, quarter=quarter, time=day % 120, unit=day // 3, x=x + z, z=z)
    return pl.DataFrame(columns | dict(y=(store == 2) * quarter * (x + z) + z + noise))


@pytest.mark.parametrize("options", ERRORS, ids=str)
def test_compare_within_equals_separate_calls(series, options):
    single_group = series.head(30).with_columns(pl.col("store") + 3, pl.col("unit") + 500)
    fit = sw.fit(pl.concat([series, single_group]), "y", "x", ["quarter", "store"], **options)
    comparison = fit.compare(within="store")
    table = comparison.table
    assert table.columns == ["store", "f", "df_between", "df", "p", "p_adjusted", "status"]
    assert table["status"].to_list() == ["ok", "ok", "ok", "too_few_rows"]
    assert table.filter(pl.col("p_adjusted") < 0.05)["store"].to_list() == [2]
    holm = multitest.multipletests(table["p"][:3], method="holm")[1]
    assert table["p_adjusted"][:3].to_numpy() == approx(holm)
    assert comparison.p is None and comparison.left_out.rows() == [(0, 3, "no_inference")]
    for store in range(3):
        alone = sw.fit(series.filter(store=store), "y", "x", "quarter", **options).compare()
        assert table.row(store)[1:5] == approx((alone.f, *alone.df, alone.p))
        p = comparison.groups.filter(store=store)["p"]
        assert p.to_numpy() == approx(alone.groups["p"].to_numpy())


def test_clusters_may_span_the_values_of_within(series):
    fit = sw.fit(series, "y", "x", ["store", "quarter"], cluster="time")
    assert fit.compare(within="store").table["p"].count() == 3
    with pytest.raises(sw.SlopewiseError, match="span groups"):
        fit.compare(within="quarter")


@pytest.mark.parametrize("options", ERRORS, ids=str)
def test_a_control_is_treated_as_it_would_be_as_x(series, options):
    keys = ["store", "quarter"]
    fit = sw.fit(series, "y", "x", keys, controls="z", **options)
    swapped = sw.fit(series, "y", "z", keys, controls="x", **options)
    tolerance = 0.1 if "cluster" in options else 1e-7  # nuisance terms are refitted one at a time
    assert fit.compare(term="z").f == approx(swapped.compare().f, tolerance)
    assert fit.compare(term="z").groups.columns[2] == "z" and fit.compare(term="z").pooled is None
    shrunk = fit.shrink(term="z")["z_shrunk_low"].to_numpy()
    tolerance = 0.05 if "order_by" in options else 1e-7  # the table's df is that of the slope
    assert shrunk == approx(swapped.shrink()["slope_shrunk_low"].to_numpy(), tolerance)


def test_equal_intercepts_are_the_interaction_models_f_test(wages):
    fit, groups = sw.fit(wages, "y", "x", by="g"), build_dummies(wages["g"])
    interaction = fit_reference(wages, groups, groups * wages["x"].to_numpy()[:, None])
    expected = interaction.f_test(np.eye(8)[1:4] - np.eye(8)[0])
    comparison = fit.compare(term="intercept", equal_variance=True)
    assert (comparison.f, comparison.p) == approx((expected.fvalue, expected.pvalue))
    table = fit.shrink(term="intercept")
    assert table["intercept_se"].equals(fit.table["intercept_se"])
    with pytest.raises(sw.SlopewiseError, match="term='x' is not valid"):
        fit.shrink(term="x")


def test_shrunk_intervals_have_the_fits_level(wages):
    table = sw.fit(wages, "y", "x", by="g", level=0.8).shrink()
    margin = stats.norm.ppf(0.9) * table["slope_shrunk_se"].to_numpy()
    assert (table["slope_shrunk"] - table["slope_shrunk_low"]).to_numpy() == approx(margin)
    assert (table["slope_shrunk_high"] - table["slope_shrunk"]).to_numpy() == approx(margin)


def test_an_extreme_group_does_not_stop_the_shrinking_of_the_others(brands):
    frame = brands.filter(brand=0)
    outlying = frame.with_columns(pl.col("y") + 1e6 * pl.col("x") * (pl.col("product") == 0))
    before, after = (sw.fit(f, "y", "x", by="product").shrink() for f in (frame, outlying))
    assert after["slope_shrunk"][0] == approx(1e6, 1e-5)
    assert after["slope_shrunk"][1:].to_numpy() == approx(before["slope_shrunk"][1:], abs=0.1)


def test_a_contrast_is_compared_as_the_slopes_on_its_dummy(wages):
    frame = wages.with_columns(arm=(pl.col("c") > 12).cast(pl.Int64))
    contrast, fit = sw.contrast(frame, "y", "arm", by="g"), sw.fit(frame, "y", "arm", by="g")
    assert (contrast.compare().f, contrast.compare().p) == approx(
        (fit.compare().f, fit.compare().p)
    )
    shrunk = contrast.shrink()["difference_shrunk_high"].to_numpy()
    assert shrunk == approx(fit.shrink()["slope_shrunk_high"].to_numpy())


@pytest.mark.parametrize("options", [{}, dict(se="hc1"), dict(cluster="nested")], ids=str)
def test_each_category_of_a_contrast_is_compared_on_its_own(wages, options):
    frame = wages.with_columns(arm=pl.col("c").clip(11, 13))
    contrast = sw.contrast(frame, "y", "arm", by="g", **options)
    table, shrunk = contrast.compare().table, contrast.shrink()
    assert table["category"].to_list() == [12, 13] and table["p"].count() == 2
    assert shrunk["difference_se"].to_numpy() == approx(contrast.table["se"].to_numpy())
    for category, members in shrunk.partition_by("category", as_dict=True).items():
        assert members["difference_shrunk"].std() < members["difference"].std()
        assert members["difference"].min() < members["difference_shrunk"].min(), category
    with pytest.raises(sw.SlopewiseError, match="span groups"):
        sw.contrast(frame, "y", "arm", by="g", cluster="a").shrink()
