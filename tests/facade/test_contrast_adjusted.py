"""Contrasts with controls and absorbed effects, against statsmodels and pyfixest."""

import warnings

import numpy as np
import polars as pl
import pytest
from interfaces import Interface
from references import approx, build_dummies, fit_statsmodels, get_term_statistics, load_wooldridge

import slopewise as sw

STATISTICS = ["difference", "se", "t", "p", "low", "high"]


@pytest.fixture(scope="module")
def wages():
    frame = load_wooldridge("wage1")
    region = 1 * pl.col("south") + 2 * pl.col("west") + 3 * pl.col("northcen")
    columns = dict(y="wage", k=region, g="female", w=pl.col("educ") + 1, a="tenure", b="exper")
    return frame.select(**columns, z="educ", e=pl.col("numdep").clip(0, 2))


def fit_dummy_regression(frame, reference=0, controls=(), absorb=None, **options):
    """The dummies come first."""
    others = [k for k in frame["k"].unique().sort() if k != reference]
    columns = [frame["k"].to_numpy() == k for k in others] + [frame[c] for c in controls]
    levels = build_dummies(frame[absorb]) if absorb else np.ones(frame.height)
    design = np.column_stack([*columns, levels]).astype(float)
    return fit_statsmodels(frame["y"].to_numpy(), design, frame, **options)


def assert_equal(table, result):
    expected = [list(get_term_statistics(result, i).values()) for i in range(table.height)]
    assert table.select(STATISTICS).to_numpy() == approx(np.array(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"controls": ["z", "b"]},
        {"absorb": "e", "weights": "w"},
        *({"controls": ["z"], "absorb": "e", "se": f"hc{i}"} for i in range(4)),
        {"controls": ["z"], "weights": "w", "se": "hc3", "reference": 2},
        {"controls": ["z"], "cluster": "a"},
        {"controls": ["z"], "cluster": ["a", "b"], "weights": "w"},
    ],
    ids=str,
)
def test_against_statsmodels(wages, options):
    # One group lacks the last category, and the other an earlier one.
    frame = wages.filter(pl.col("k") != 1 + 2 * pl.col("g"))
    gap = sw.contrast(frame, "y", "k", "g", **options)
    for g in (0, 1):
        group, table = frame.filter(g=g), gap.table.filter(g=g)
        result = fit_dummy_regression(group, **options)
        assert table.height == 2
        assert_equal(table, result)
        rows = group.filter(k=table["category"][0])
        weights = rows["w"] if "weights" in options else None
        assert table["mean"][0] == approx(np.average(rows["y"], weights=weights))
        if not {"se", "cluster"} & set(options):
            test = result.f_test(np.eye(len(result.params))[:2])
            assert gap.anova.row(g)[1:5] == approx((test.fvalue, test.pvalue, 2, test.df_denom))


@pytest.mark.parametrize("engine", ["relation", pytest.param("spark", marks=pytest.mark.spark)])
@pytest.mark.parametrize("options", [{"controls": "z", "absorb": "e"}, {}], ids=str)
def test_every_engine_agrees(wages, engine, options, request, tmp_path):
    frame = wages.with_columns(pl.col("k").cast(pl.String), z=pl.when(pl.col("b") > 1).then("z"))
    data = Interface(engine, request, tmp_path).data(frame)
    found, expected = (sw.contrast(d, "y", "k", cluster="a", **options) for d in (data, frame))
    assert found.table["se"].to_numpy() == approx(expected.table["se"].to_numpy())
    assert found.anova.row(0)[:4] == approx(expected.anova.row(0)[:4])
    assert found.lift()["low"].to_numpy() == approx(expected.lift()["low"].to_numpy())


@pytest.mark.parametrize("absorb", [["nr"], ["nr", "year"]], ids=str)
@pytest.mark.parametrize("errors", [{}, {"se": "hc1"}, {"cluster": "nr", "se": "cr1"}], ids=str)
def test_a_panel_equals_pyfixest(absorb, errors):
    import pyfixest

    frame = load_wooldridge("wagepan").with_columns(k=pl.col("union") + 2 * pl.col("married"))
    frame = frame.head(801).sample(fraction=0.6, seed=1)
    vcov = {"CRV1": "nr"} if "cluster" in errors else "HC1" if errors else "iid"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = pyfixest.feols(
            f"lwage ~ C(k) + hours | {' + '.join(absorb)}",
            frame.to_pandas(),
            vcov=vcov,
            demeaner=pyfixest.MapDemeaner(fixef_tol=1e-13),
        ).tidy()
    table = sw.contrast(frame, "lwage", "k", controls="hours", absorb=absorb, **errors).table
    assert table.select(STATISTICS).to_numpy() == approx(
        expected.filter(like="k", axis=0).to_numpy()
    )


@pytest.mark.parametrize("errors", [{}, {"se": "hc3"}, {"cluster": "a", "se": "cr1"}], ids=str)
@pytest.mark.parametrize("aliased", [(1, 2), (2, 3), (1, 3), (0, 1), (0, 2, 1), (2,)], ids=str)
@pytest.mark.parametrize("role", ["controls", "absorb"])
def test_a_difference_that_cannot_be_estimated_is_not_reported(wages, role, aliased, errors):
    frame = wages.with_columns(side=pl.col("k").is_in(aliased) * 0.3 + 1e3)
    gap = sw.contrast(frame, "y", "k", **{role: "side"}, **errors)
    plain = fit_dummy_regression(frame, **errors)
    for i, row in enumerate(gap.table.to_dicts()):
        if (row["category"] in aliased) != (0 in aliased):
            assert (row["status"], row["difference"], row["se"]) == ("collinear_x", None, None)
        else:
            assert (row["difference"], row["se"]) == approx((plain.params[i], plain.bse[i]))
    assert errors or gap.anova["df_between"].item() == 2


@pytest.mark.parametrize("errors", [{}, {"se": "hc3"}, {"cluster": "a"}], ids=str)
@pytest.mark.parametrize("adjustment", [{"controls": "z"}, {"absorb": "e"}], ids=str)
def test_every_group_gets_a_row_and_a_status(wages, adjustment, errors):
    k = pl.col("k")
    groups = dict(
        collinear_x=wages.filter(k < 2).with_columns(z=k, e=k),
        constant_x=wages.filter(k=0),
        constant_y=wages.filter(k < 2).with_columns(y=1.0),
        no_reference=wages.filter(k.is_in([1, 3])),
        ok=wages,
        perfect_fit=wages.filter(k < 2).with_columns(y=k * 2.0),
        too_few_rows=wages.with_columns(z=None, e=None),
    )
    parts = [rows.with_columns(g=pl.lit(name)) for name, rows in groups.items()]
    gap = sw.contrast(
        pl.concat(parts, how="vertical_relaxed"), "y", "k", "g", **adjustment, **errors
    )
    table = gap.table
    assert table["status"].to_list() == table["g"].to_list() and table["g"].n_unique() == 7
    assert set(table.drop_nulls("difference")["g"]) == {"constant_y", "ok", "perfect_fit"}
    assert set(gap.lift().drop_nulls("low")["g"]) == {"ok"}
    assert gap.anova["status"].to_list() == [g.replace("no_reference", "ok") for g in groups]


@pytest.mark.parametrize("single", [-1, 9])
def test_a_category_of_one_row_costs_only_its_own_robust_error(wages, single):
    frame = pl.concat([wages, wages.head(1).with_columns(k=single)], how="vertical_relaxed")
    gap = sw.contrast(frame, "y", "k", controls="z", se="hc3", reference=0)
    assert gap.table.filter(category=single)["status"].item() == "no_inference"
    assert_equal(
        gap.table.filter(status="ok"), fit_dummy_regression(wages, controls=["z"], se="hc3")
    )
    assert gap.anova["status"].item() == "no_inference"


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("errors", [{}, {"se": "hc1"}, {"cluster": "a"}], ids=str)
@pytest.mark.parametrize("adjustment", [{}, {"controls": "z"}, {"absorb": ["e", "b"]}], ids=str)
def test_no_rows(wages, by, adjustment, errors):
    gap = sw.contrast(wages.clear(), "y", "k", by, **adjustment, **errors)
    expected = [] if by else ["too_few_rows"]
    assert gap.table["status"].to_list() == gap.anova["status"].to_list() == expected
    assert gap.lift().height == len(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"category": pl.col("b") + 100 * pl.col("g"), "controls": "z"}, "more than 51 categories"),
        ({"category": "k", "controls": "y"}, "among the controls"),
        ({"category": "k", "absorb": ["a", "e"], "se": "hc2"}, "leverage"),
    ],
)
def test_invalid_input_raises(wages, options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.contrast(wages, "y", **options)


@pytest.mark.parametrize("absorb", [None, "nr"])
def test_the_default_cluster_vcov_is_pyfixests_crv3(absorb):
    import pyfixest

    frame = (
        load_wooldridge("wagepan").with_columns(k=pl.col("union") + 2 * pl.col("married")).head(160)
    )
    formula = "lwage ~ C(k) + hours | nr" if absorb else "lwage ~ C(k)"
    expected = pyfixest.feols(formula, frame.to_pandas(), vcov={"CRV3": "nr"}).tidy()
    options = dict(controls="hours", absorb=absorb) if absorb else {}
    table = sw.contrast(frame, "lwage", "k", cluster="nr", **options).table
    assert table.select(STATISTICS).to_numpy() == approx(
        expected.filter(like="k", axis=0).to_numpy()
    )


@pytest.mark.parametrize("se", ["cr1", "cr3"])
@pytest.mark.parametrize("single", ["b", "c"])
@pytest.mark.parametrize(
    "options", [{}, {"controls": "z"}, {"absorb": "unit"}, {"absorb": ["unit", "year"]}], ids=str
)
def test_a_difference_that_rests_on_one_cluster_has_no_inference(options, single, se):
    """Unit 0 alone adopts one treatment, and eight units adopt the other."""
    random, (unit, year) = np.random.default_rng(0), np.divmod(np.arange(200), 10)
    treatment = np.where(unit == 0, single, "b" if single == "c" else "c")
    arm = np.where((year >= 5) & (unit < 9), treatment, "a")
    y, z = random.normal(size=(2, 200))
    frame = pl.DataFrame(dict(unit=unit, year=year, arm=arm, y=y, z=z))
    table = sw.contrast(frame, "y", "arm", cluster="unit", se=se, **options).table
    assert table["status"].to_list() == ["no_inference" if k == single else "ok" for k in "bc"]
    assert table["difference"].count() == 2 and table["p"].count() == 1
    pair = frame.filter(pl.col("arm").is_in(["a", single]))
    table = sw.contrast(pair, "y", "arm", cluster="unit", se=se, **options).table
    assert table["status"].item() == "no_inference"


@pytest.mark.parametrize("se", ["hc1", "hc3"])
def test_a_difference_that_rests_on_a_row_with_leverage_one_has_no_inference(wages, se):
    """The control separates all of category 1 but one row, which alone identifies it."""
    is_separated = (pl.col("k") == 1) & ~pl.col("k").is_first_distinct()
    table = sw.contrast(wages, "y", "k", controls=is_separated.alias("s"), se=se).table
    assert table["status"].to_list() == ["no_inference", "ok", "ok"]
