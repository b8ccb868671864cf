"""Dummy contrasts, from the facade and from SQL."""

import math
import pickle

import numpy as np
import polars as pl
import pytest
from interfaces import format_sql_options
from references import approx, build_dummies, fit_statsmodels, get_term_statistics, load_wooldridge
from scipy import stats
from statsmodels.stats import proportion
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_oneway

import slopewise as sw

STATISTICS = ["difference", "se", "t", "p", "low", "high"]
CHOICES = pytest.mark.parametrize(
    "options",
    [
        {},
        {"log": "y", "level": 0.8},
        *({"se": f"hc{i}"} for i in range(4)),
        {"weights": "w"},
        {"weights": "w", "se": "hc3"},
        {"cluster": "a"},
        {"cluster": ["a", "b"], "weights": "w"},
    ],
    ids=str,
)


@pytest.fixture(scope="module")
def wages():
    frame = load_wooldridge("wage1")
    region = pl.when(pl.col("south") == 1).then(pl.lit("south")).when(pl.col("west") == 1)
    region = region.then(pl.lit("west")).otherwise(pl.lit("north"))
    return frame.select(y="wage", k=region, g="female", w=pl.col("educ") + 1, a="tenure", b="exper")


@pytest.fixture(params=["frame", "relation", pytest.param("spark", marks=pytest.mark.spark), "sql"])
def table(request, db, tmp_path):
    from interfaces import Interface

    def run(frame, **options):
        if request.param != "sql":
            data = Interface(request.param, request, tmp_path).data(frame)
            return sw.contrast(data, "y", "k", "g", **options).table
        db.register("input", frame.to_arrow())
        return (
            db.sql(f"from slr_contrast('input', y, k, g{format_sql_options(options)})")
            .pl()
            .rename({"grp": "g"})
        )

    return run


def fit_dummy_regression(group, log=None, **options):
    design = build_dummies(group["k"])
    design[:, 0] = 1
    y = group["y"].to_numpy()
    return fit_statsmodels(np.log(y) if log else y, design, group, **options)


@CHOICES
def test_against_the_regression_on_dummies(table, wages, options):
    rows = table(wages, **options)
    assert rows.select("g", "category", "reference").rows() == [
        (g, k, "north") for g in (0, 1) for k in ("south", "west")
    ]
    for row in rows.to_dicts():
        group = wages.filter(g=row["g"])
        result = fit_dummy_regression(group, **options)
        expected = get_term_statistics(
            result, 1 + (row["category"] == "west"), options.get("level", 0.95)
        )
        if options.get("se") == "hc2":
            samples = (group.filter(k=row[name])["y"] for name in ("category", "reference"))
            welch = stats.ttest_ind(*samples, equal_var=False)
            low, high = welch.confidence_interval()
            expected |= dict(_p=welch.pvalue, _low=low, _high=high)
            assert row["df"] == approx(welch.df)
        assert [row[name] for name in STATISTICS] == approx(list(expected.values()))
        assert (row["reference_mean"], row["mean"]) == approx(
            (result.params[0], result.params[0] + expected[""])
        )
        assert (row["n"], row["reference_n"]) == (
            group.filter(k=row["category"]).height,
            group.filter(k="north").height,
        )


@pytest.mark.parametrize("options", [{}, {"log": "y"}, {"weights": "w"}], ids=str)
def test_the_classical_anova(wages, options):
    for row in sw.contrast(wages, "y", "k", "g", **options).anova.to_dicts():
        expected = fit_dummy_regression(wages.filter(g=row["g"]), **options).f_test(np.eye(3)[1:])
        assert (row["f"], row["p"], row["df"]) == approx(
            (expected.fvalue, expected.pvalue, expected.df_denom)
        )


@pytest.mark.parametrize("se", ["hc0", "hc1", "hc2", "hc3"])
def test_the_robust_anova_is_brown_and_forsythes(wages, se):
    row = sw.contrast(wages, "y", "k", se=se).anova.row(0, named=True)
    expected = anova_oneway(wages["y"].to_numpy(), wages["k"].to_numpy(), use_var="bf")
    assert (row["f"], row["df_between"], row["df"], row["p"]) == approx(
        (expected.statistic, *expected.df, expected.pvalue)
    )


def test_the_clustered_anova_of_two_categories_is_the_t_test_of_the_clusters_gaps():
    y = np.random.default_rng(1).normal(size=(8, 2, 3))
    c, k, _ = np.indices(y.shape).reshape(3, -1)
    found = sw.contrast(pl.DataFrame(dict(y=y.ravel(), c=c, k=k)), "y", "k", cluster="c").anova
    expected = stats.ttest_rel(*y.mean(axis=2).T)
    assert found.select("f", "df", "p").row(0) == approx(
        (expected.statistic**2, 7, expected.pvalue)
    )


def test_hc2_is_welch_and_the_f_is_one_way(wages):
    men, women = (wages.filter(g=g)["y"] for g in (0, 1))
    frame = wages.with_columns(pl.col("g") == 1)
    row = sw.contrast(frame, "y", "g", se="hc2").table.row(0, named=True)
    assert (row["category"], row["reference"]) == (True, False)
    assert row["t"] == approx(stats.ttest_ind(women, men, equal_var=False).statistic)
    assert sw.contrast(frame, "y", "g").anova["f"][0] == approx(
        stats.f_oneway(men, women).statistic
    )


def test_labels_with_spaces(table):
    frame = pl.DataFrame({"g": 1, "k": ["a b", "a b", "c d", "c d", None], "y": [1, 3, 4, 6, 9]})
    (row,) = table(frame, reference="c d").to_dicts()
    assert (row["difference"], row["se"], row["n_dropped"]) == approx((-3, math.sqrt(2), 1))


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}, {"cluster": "c"}], ids=str)
def test_every_group_gets_a_row_and_a_status(table, options):
    groups = {
        "no_reference": [("b", 1), ("b", 2), ("b", 4)],
        "constant_x": [("a", 1), ("a", 2)],
        "too_few_rows": [("a", None)],
        "constant_y": [("a", 1), ("a", 1), ("b", 1)],
        "perfect_fit": [("a", 1), ("a", 1), ("b", 2), ("b", 2)],
        "no_inference" if options else "ok": [("a", 1), ("a", 2), ("a", 4), ("b", 9)],
    }
    rows = [(g, k, y, i) for g, pairs in groups.items() for i, (k, y) in enumerate(pairs)]
    frame = pl.DataFrame(rows, ["g", "k", "y", "c"], orient="row")
    result = table(frame, **options)
    assert result["g"].to_list() == result["status"].to_list() == sorted(groups)
    assert result.filter(pl.col("status") != "ok")["p"].count() == 0
    anova = sw.contrast(frame, "y", "k", "g", **options).anova
    assert anova.drop_nulls("f")["g"].to_list() == ([] if options else ["ok"])


def test_the_default_reference_follows_the_type(wages):
    ordered = pl.Enum(["unused", "west", "south", "north"])
    assert sw.contrast(wages.cast({"k": ordered}), "y", "k").reference == "west"
    assert sw.contrast(wages.cast({"k": pl.Categorical}), "y", "k").reference == "north"
    assert sw.contrast(wages, "y", "g", reference="1").reference == 1


def test_the_category_cannot_be_a_key(wages):
    with pytest.raises(sw.SlopewiseError, match="also a key"):
        sw.contrast(wages, "y", "k", ["g", "k"])


def test_invalid_input_raises(wages, table):
    with pytest.raises(Exception, match=r"more than 1,?000"):
        table(pl.DataFrame({"g": 1, "k": range(1001), "y": 1.0}))
    with pytest.raises(Exception, match="east"):
        table(wages, reference="east")
    with pytest.raises(Exception, match="classical"):
        table(wages, se="hac")


def test_far_from_zero(wages):
    whole = wages.with_columns((pl.col("y") * 100).round().cast(pl.Int64))
    far = sw.contrast(whole.with_columns(pl.col("y") + 10**18), "y", "k", se="hc3").table
    assert far["t"].to_list() == approx(
        list(fit_dummy_regression(whole, se="hc3").tvalues[1:]), 1e-9
    )


def test_tests_against_a_value(wages):
    gap = sw.contrast(wages, "y", "k", "g", se="hc1")
    found = gap.test(-0.5, alternative="greater", adjust="holm")
    assert found.columns == ["g", "category", "estimate", "t", "p", "p_adjusted"]
    fits = [fit_dummy_regression(wages.filter(g=g), se="hc1") for g in (0, 1)]
    p = np.concatenate([stats.t.sf((f.params[1:] + 0.5) / f.bse[1:], f.df_resid) for f in fits])
    assert found["p"].to_numpy() == approx(p)
    assert found["p_adjusted"].to_numpy() == approx(multipletests(p, method="holm")[1])


@CHOICES
def test_a_lift_ends_where_the_t_test_just_rejects(wages, options):
    found = sw.contrast(wages, "y", "k", **options).lift()
    assert found.columns == ["category", "lift", "low", "high"]
    if not {"se", "cluster", "log"} & {*options}:
        options = options | {"se": "hc2"}
    result, level = fit_dummy_regression(wages, **options), options.get("level", 0.95)
    for i, (_, lift, *ends) in enumerate(found.rows(), 1):
        if options.get("log"):
            logs = [result.params[i], *result.conf_int(1 - level)[i]]
            assert [lift, *ends] == approx(np.expm1(logs))
            continue
        assert ends[0] < lift < ends[1] and lift == approx(result.params[i] / result.params[0])
        for end in ends:
            p = result.t_test(np.eye(3)[i] - end * np.eye(3)[0]).pvalue
            # Robust errors get a wider margin, the more so on few or uneven clusters.
            assert (0 if "cluster" in options else 0.8) < p / (1 - level) < 1


@pytest.mark.parametrize("options", [{"se": "hc0"}, {"se": "hc2"}], ids=str)
def test_a_robust_lift_inverts_welchs_test(wages, options):
    few = wages.filter(pl.col("k") != "west").group_by("k", maintain_order=True).head(10)
    a, b = (few.filter(k=k)["y"].to_numpy() for k in ("south", "north"))
    _, lift, *ends = sw.contrast(few, "y", "k", **options).lift().row(0)
    margin = stats.t.ppf(0.975, np.floor(stats.ttest_ind(a, (1 + lift) * b, equal_var=False).df))
    found = [stats.ttest_ind(a, (1 + end) * b, equal_var=False).statistic for end in ends]
    assert found == approx([margin, -margin])
    logs = stats.ttest_ind(np.log(a), np.log(b), equal_var=False)
    _, lift, _, high = sw.contrast(few, "y", "k", log="y", **options).lift().row(0)
    expected = stats.t.ppf(0.975, np.floor(logs.df)) / abs(logs.statistic)
    assert (np.log1p(high) - np.log1p(lift)) / abs(np.log1p(lift)) == approx(expected)


def test_a_lift_over_a_mean_near_or_below_zero(wages):
    def lift(y):
        return sw.contrast(wages, y, "k").lift().drop("category")

    y = pl.col("y")
    assert lift(-y).to_numpy() == approx(lift(y).to_numpy())
    near = lift(y - y.filter(k="north").mean() + 0.01)
    assert (near["lift"].count(), near["low"].count(), near["high"].count()) == (2, 0, 0)
    zero = pl.DataFrame({"k": [0, 0, 1, 1], "y": [-1, 1, 4, 5]})
    assert sw.contrast(zero, "y", "k").lift().row(0) == (1, None, None, None)
    with pytest.raises(sw.SlopewiseError, match="is a date"):
        lift(pl.col("a").cast(pl.Date))


@pytest.mark.parametrize("options", [{}, {"cluster": "a"}, {"controls": "b", "se": "hc1"}], ids=str)
def test_a_pickle_holds_no_rows(wages, db, options):
    rows = pl.concat([wages] * 20).with_columns(secret=pl.lit("not for the pickle"))
    gap = sw.contrast(db.from_arrow(rows.to_arrow()), "y", "k", "g", **options)
    saved = pickle.dumps(gap)
    assert len(saved) < 30_000 and b"not for the pickle" not in saved
    back = pickle.loads(saved)
    assert back.table.equals(gap.table) and back.anova.equals(gap.anova)
    assert back.lift().equals(gap.lift()) and repr(back.summary()) == repr(gap.summary())
    with pytest.raises(sw.SlopewiseError, match="needs the rows"):
        back.plot()


def test_hc2_has_welchs_degrees_of_freedom():
    frame = pl.DataFrame(dict(k=[*"aaa", *"b" * 7], y=[1, 9, 20, 4, 5, 6, 5, 4, 6, 5], w=2.5))
    expected = stats.ttest_ind(frame["y"][3:], frame["y"][:3], equal_var=False)
    # Enough groups that p-values and critical values would come from tables of whole df.
    scaled = frame.join(pl.DataFrame(dict(g=range(3_000))), how="cross").with_columns(
        y=pl.when(k="a").then(pl.col("y") * (1 + pl.col("g") % 2)).otherwise("y")
    )
    for options in ({}, {"weights": "w"}):
        result = sw.contrast(scaled, "y", "k", "g", se="hc2", **options)
        assert result.table.select("df", "p", "low").row(0) == approx(
            (expected.df, expected.pvalue, expected.confidence_interval().low)
        )
        assert result.test()["p"].to_numpy() == approx(result.table["p"].to_numpy())
        assert result.table["p"][1] == approx(
            2 * stats.t.sf(-result.table["t"][1], result.table["df"][1])
        )


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_text_categories_sort_without_regard_to_case(dtype):
    arms = pl.Series(["Treatment", "control", "placebo"] * 3, dtype=dtype)
    result = sw.contrast(pl.DataFrame(dict(arm=arms, y=range(9))), "y", "arm")
    assert result.reference == "control"
    assert result.table.select("category", "difference").rows() == [
        ("placebo", 1),
        ("Treatment", -1),
    ]


def build_conversions(events, n, reference_events, reference_n):
    y = np.concatenate([np.arange(n) < events, np.arange(reference_n) < reference_events])
    index = np.arange(len(y))
    return pl.DataFrame(dict(y=y, k=index < n, z=np.cos(index), c=index % 50, w=1 + index % 2))


def assert_is_score_interval(frame, y, category):
    _, lift, low, high = sw.contrast(frame, y, category).lift().row(0)
    counts = frame.group_by(category).agg(pl.col(y).sum(), pl.len()).sort(category, descending=True)
    counts = counts.drop(category).to_numpy().ravel().astype(float)
    assert lift == approx(counts[0] / counts[1] / (counts[2] / counts[3]) - 1)
    for bound in (low, high) if counts[0] else (high,):
        test = proportion.score_test_proportions_2indep(*counts, value=1 + bound, compare="ratio")
        assert test.pvalue == approx(0.05)
    return low, high


def test_the_lift_of_a_binary_outcome_has_miettinen_and_nurminens_interval():
    low, high = assert_is_score_interval(build_conversions(0, 100, 20, 900), "y", "k")
    assert low == -1 and high > 0
    # Employment in 1978 after the National Supported Work experiment.
    trial = load_wooldridge("jtrain2").with_columns(employed=1 - pl.col("unem78"))
    low, high = assert_is_score_interval(trial, "employed", "train")
    assert 0 < low < high < 0.35


def test_the_lift_over_a_reference_without_events_has_only_a_lower_bound():
    _, lift, low, high = sw.contrast(build_conversions(20, 900, 0, 100), "y", "k").lift().row(0)
    assert lift is None and -1 < low < 0 and high == math.inf


@pytest.mark.parametrize(
    "options", [{"controls": "z"}, {"cluster": "c"}, {"weights": "w"}], ids=str
)
def test_a_category_without_events_is_never_a_certain_loss(options):
    frame = build_conversions(0, 100, 20, 900)
    _, _, low, high = sw.contrast(frame, "y", "k", **options).lift().row(0)
    assert low < 0 < high
    revenue = sw.contrast(frame, pl.col("y") * 30.0, "k", **options).lift()
    assert revenue.select("low", "high").row(0) == (None, None)
