"""What a `Fit` gives, against statsmodels."""

import datetime as dt
import math
import pickle
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
from references import approx, assert_matches, fit_ols, get_term_statistics, load_wooldridge
from scipy import stats
from statsmodels.stats import diagnostic, multitest, outliers_influence, stattools

import slopewise as sw
from slopewise.demo import people
from slopewise.engines.polars import PolarsRows
from slopewise.estimation.estimates import estimate
from slopewise.model.options import Model
from slopewise.sources.frames import EngineSource


@pytest.fixture(scope="module")
def wages():
    return (
        load_wooldridge("wage1")
        .select(y="wage", x="exper", g="female", m="married", w=pl.col("educ") + 1, c="tenure")
        .with_columns(t=pl.int_range(pl.len()).shuffle(2))
    )


def each_group(table, wages, **options):
    assert table.height == 2
    return [(row, fit_ols(wages.filter(g=row["g"]), **options)) for row in table.to_dicts()]


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.lazy,
        pl.DataFrame.to_pandas,
        pl.DataFrame.to_arrow,
        lambda frame: pyarrow.dataset.dataset(frame.to_arrow()),
    ],
    ids=["lazy", "pandas", "arrow", "dataset"],
)
def test_other_sources(wages, convert):
    fit = sw.fit(convert(wages), "y", "x", by=["g", "m"], se="hc1", where="c < 20")
    assert fit.table.select("g", "m").rows() == [(0, 0), (0, 1), (1, 0), (1, 1)]
    for row in fit.table.to_dicts():
        assert_matches(
            row, fit_ols(wages.filter(pl.col("c") < 20, g=row["g"], m=row["m"]), se="hc1")
        )
    assert fit.augment().collect().columns[: wages.width] == wages.columns


def test_no_key_and_sql_filter(facade, wages):
    (row,) = facade.table(wages, where="m = 1 and x > 2", cluster="c").to_dicts()
    assert_matches(row, fit_ols(wages.filter(pl.col("x") > 2, m=1), cluster="c"))


def test_expressions(wages):
    fit = sw.fit(
        wages, pl.col("y") * 2, "x", by=(pl.col("c") > 3).alias("g"), where=pl.col("m") == 1
    )
    expected = wages.filter(m=1).with_columns(pl.col("y") * 2, g=pl.col("c") > 3)
    for row, result in each_group(fit.table, expected):
        assert_matches(row, result)
    assert fit.predict({"c": [9], "x": [0]})["predicted"][0] == approx(fit.table["intercept"][1])


@pytest.mark.parametrize(
    "options", [{}, {"se": "hc3", "weights": "w"}, {"cluster": ["c", "m"]}], ids=str
)
@pytest.mark.parametrize(
    "key",
    [
        pl.col("t").cast(pl.String).cast(pl.Categorical),
        pl.col("t").cast(pl.String).cast(pl.Enum(["3", "2", "1", "0"])),
        pl.col("t").cast(pl.Datetime("ns", "Asia/Tokyo")),
        pl.col("t").cast(pl.Duration("ms")),
        pl.col("t").cast(pl.Decimal(9, 2)),
        pl.when(pl.col("t") > 1).then(pl.col("t") / 0 * 0),
        pl.struct(a="t"),
    ],
    ids=range(7),
)
def test_many_groups_go_through_duckdb_unchanged(monkeypatch, wages, key, options):
    monkeypatch.setattr("slopewise.engines.polars._MAX_POLARS_GROUPS", 0)
    frame = wages.with_columns(pl.col("t") % 4).with_columns(k=key)
    model = Model(y="y", x="x", by="k", **options)
    handed_over = estimate(EngineSource(PolarsRows(frame.lazy(), large=True)), model).table
    direct = sw.fit(frame, "y", "x", "k", **options).table
    assert handed_over.schema == direct.schema and handed_over["k"].equals(direct["k"])
    assert handed_over["slope_se"].to_list() == approx(direct["slope_se"].to_list())


@pytest.mark.parametrize(
    ("key", "crowded"),
    [(pl.col("i") % 10_000, False), (pl.col("i") // 2_000, False), (pl.col("i") // 20, True)],
    ids=["few", "long runs", "short runs"],
)
def test_many_groups_are_noticed_in_sorted_rows(key, crowded):
    frame = pl.LazyFrame({"i": np.arange(200_000)}).select(g=key)
    assert PolarsRows(frame, large=True)._has_many_groups(["g"]) == crowded


def test_a_relation_with_keys_that_arrow_lacks(db, wages):
    db.register("wages", wages.to_arrow())
    keys = f"if(g = 0, '{uuid.UUID(int=0)}', '{uuid.UUID(int=1)}')::uuid as id, "
    keys += "g::varchar::enum('1', '0') as e"
    relation = db.sql(f"select *, {keys} from wages")
    for row, result in each_group(
        sw.fit(relation, "y", "x", ["g", "id", "e"], se="hc2").table, wages, se="hc2"
    ):
        assert_matches(row, result)
    with pytest.raises(sw.SlopewiseError, match="Polars expression"):
        sw.fit(relation, "y", "x", where=pl.col("m") == 1)


def test_the_users_names_win(facade, b):
    frame = b.with_columns(status=pl.lit("mine"), n=1, slr_n=2, fitted=3, predicted=4, term=5)
    fit = facade.fit(frame, by=["status", "n", "slr_n", "term"])
    row = fit.table.row(0, named=True)
    assert [row[c] for c in ("status", "slr_status", "n", "slr_n", "slr_slr_n")] == [
        "mine",
        "ok",
        1,
        2,
        5,
    ]
    assert fit.tidy()["slr_term"].to_list() == ["intercept", "slope"]
    assert fit.predict(frame).select("predicted", "slr_predicted").row(0) == approx((4, 2.8))
    assert "slr_fitted" in augmented(fit).columns
    assert "0.283" in str(fit.summary())


def test_tidy(wages):
    tidy = sw.fit(wages, "y", "x", by="g", se="hc3").tidy()
    assert tidy.columns == ["g", "term", "estimate", "se", "t", "p", "low", "high"]
    assert tidy.select("g", "term").rows() == [
        (g, t) for g in (0, 1) for t in ("intercept", "slope")
    ]
    for g, term, *statistics in tidy.rows():
        expected = get_term_statistics(fit_ols(wages.filter(g=g), se="hc3"), int(term == "slope"))
        assert statistics == approx(list(expected.values()))


@pytest.mark.parametrize(("term", "position"), [("intercept", 0), ("slope", 1)])
@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_tests(wages, term, position, alternative):
    table = sw.fit(wages, "y", "x", by="g", cluster="c").test(
        **{term: 0.06}, alternative=alternative
    )
    for row, result in each_group(table, wages, cluster="c"):
        t, df = (result.params[position] - 0.06) / result.bse[position], result.df_resid_inference
        p = {
            "two-sided": 2 * stats.t.sf(abs(t), df),
            "greater": stats.t.sf(t, df),
            "less": stats.t.cdf(t, df),
        }
        assert (row["estimate"], row["t"], row["p"]) == approx(
            (result.params[position], t, p[alternative])
        )


@pytest.mark.parametrize(
    ("adjust", "method"), [("bonferroni",) * 2, ("holm",) * 2, ("bh", "fdr_bh")]
)
def test_adjustments_skip_groups_without_a_test(wages, adjust, method):
    table = sw.fit(wages, "y", "x", by="c").test(slope=0, adjust=adjust)
    tested = table.drop_nulls("p")
    assert 10 < tested.height < table.height and table["p_adjusted"].count() == tested.height
    assert tested["p_adjusted"].to_numpy() == approx(
        multitest.multipletests(tested["p"], method=method)[1]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"se": "hc3"}, {"weights": "w"}, {"log": "x"}, {"intercept": False}, {"x": None}],
    ids=str,
)
def test_predict(wages, options):
    new = pl.DataFrame({"g": [1, 0, 1], "x": [3, 20, 70], "w": [1.0, 4, 9]})
    predicted = sw.fit(wages, "y", by="g", level=0.9, **{"x": "x"} | options).predict(new)
    assert predicted.select(new.columns).equals(new)
    for g, x, w, *statistics in predicted.rows():
        at = [1] * options.get("intercept", True) + [math.log(x) if "log" in options else x] * (
            "x" not in options
        )
        result = fit_ols(wages.filter(g=g), **options)
        expected = result.get_prediction([at], weights=w if "weights" in options else None)
        assert statistics == approx(
            list(expected.summary_frame(0.1).drop(columns="mean_se").iloc[0])
        )


def test_predict_under_log_y(facade, wages):
    (row,) = facade.fit(wages, by="g", log="y").predict({"g": [1], "x": [9]}).to_dicts()
    result = fit_ols(wages.filter(g=1), log="y")
    logged, smearing = (
        np.exp(result.get_prediction([[1, 9]]).summary_frame().iloc[0]),
        np.exp(result.resid).mean(),
    )
    assert (row["predicted"], row["predicted_median"]) == approx(
        (logged["mean"] * smearing, logged["mean"])
    )
    assert row["obs_high"] == approx(logged["obs_ci_upper"])
    assert row["mean_low"] < logged["mean_ci_lower"] * smearing
    assert row["mean_low"] * row["mean_high"] == approx(row["predicted"] ** 2)


def test_predict_keeps_rows_that_it_cannot_serve(b):
    fit = sw.fit(b.with_columns(g=pl.lit("a", pl.Enum(["a"]))), "y", "x", by="g")
    new = pl.DataFrame(
        {"g": ["new", "a", None, "a", "a"], "x": [1, 1, 1, None, math.inf]}, strict=False
    )
    assert fit.predict(new.to_pandas())["predicted"].to_list() == [
        None,
        approx(2.8),
        None,
        None,
        None,
    ]
    with pytest.raises(sw.SlopewiseError, match="'g' not found in the new rows"):
        fit.predict({"x": [1]})
    with pytest.raises(sw.SlopewiseError, match="'x' was a number"):
        fit.predict({"g": ["a"], "x": [dt.date(2020, 1, 1)]})
    by_number = sw.fit(b.with_columns(g=pl.lit(1, pl.Int8)), "y", "x", by="g")
    assert by_number.predict({"g": [1.0, 1.5, 257], "x": [1] * 3})["predicted"].null_count() == 2


def augmented(fit):
    lazy = fit.augment()
    return lazy.collect() if isinstance(lazy, pl.LazyFrame) else pl.DataFrame(lazy.toArrow())


@pytest.mark.parametrize(
    "options", [{}, {"log": "both", "weights": "w"}, {"intercept": False}], ids=str
)
def test_augment(facade, wages, options):
    frame = pl.concat(
        [wages, wages.head(1).with_columns(y=None, t=pl.lit(-1, pl.Int64))], how="vertical_relaxed"
    )
    rows = augmented(facade.fit(frame, by="g", **options))
    if facade.name != "spark":
        assert rows.select(frame.columns).equals(frame)
    assert rows.filter(t=-1).row(0)[-5:] == (None,) * 5
    result = fit_ols(wages.filter(g=0).sort("t"), **options)
    whitened = result.model.__class__(result.model.wendog, result.model.wexog)
    influence = outliers_influence.OLSInfluence(whitened.fit())
    expected = [
        result.fittedvalues,
        result.resid,
        influence.hat_matrix_diag,
        influence.resid_studentized_external,
        influence.cooks_distance[0],
    ]
    statistics = rows.filter(pl.col("t") >= 0, g=0).sort("t").drop(frame.columns)
    assert statistics.to_numpy() == approx(np.column_stack(expected), 1e-8, 1e-12)


def test_augment_and_diagnose_make_nothing_up(facade):
    frame = pl.DataFrame(
        {
            "g": [1] * 4 + [2] * 4 + [3] * 3 + [4],
            "x": [0, 0, 0, 1, 1, 2, 3, 4, 5, 5, 5, 1],
            "y": [1, 2, 3, 9, 2, 4, 6, 8, 1, 2, 4, 1],
        }
    )
    fit = facade.fit(frame, by="g")
    rows = augmented(fit).sort("g", "x", "y")
    assert rows["fitted"].is_null().to_list() == [False] * 8 + [True] * 4
    assert rows["cooks_d"].is_null().to_list() == [False] * 3 + [True] * 9
    table = fit.diagnose().drop("g", "condition_number")
    assert table[1:].null_count().row(0) == (3,) * table.width
    assert np.isfinite(table[0].drop("omnibus", "omnibus_p").to_numpy()).all()


@pytest.mark.parametrize(
    "options", [{}, {"se": "hc1", "log": "y"}, {"weights": "w"}, {"intercept": False}], ids=str
)
def test_diagnose(facade, wages, options):
    table = facade.fit(wages, by="g", order_by="t", **options).diagnose()
    for row, result in each_group(table, wages, order_by="t", **options):
        residuals = result.wresid
        with_constant = np.column_stack([np.ones(len(residuals)), result.model.exog[:, -1]])
        expected = dict(
            g=row["g"],
            f=float(result.fvalue),
            f_p=float(result.f_pvalue),
            log_likelihood=result.llf,
            aic=result.aic,
            bic=result.bic,
            condition_number=result.condition_number,
            durbin_watson=stattools.durbin_watson(residuals),
        )
        expected |= zip(
            ("jarque_bera", "jarque_bera_p", "skew", "kurtosis"), stattools.jarque_bera(residuals)
        )
        expected |= zip(("omnibus", "omnibus_p"), stattools.omni_normtest(residuals))
        expected |= zip(
            ("breusch_pagan", "breusch_pagan_p"),
            diagnostic.het_breuschpagan(residuals, with_constant),
        )
        assert row == approx(expected)


def test_durbin_watson_needs_an_order(wages):
    assert "durbin_watson" not in sw.fit(wages.lazy(), "y", "x").diagnose().columns
    table = sw.fit(wages, "y", "x", by="g").diagnose()
    for row, result in each_group(table, wages):
        assert row["durbin_watson"] == approx(stattools.durbin_watson(result.resid))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "gg"}, "'gg' not found in the data; did you mean 'g'"),
        ({"where": "ww > 1"}, "did you mean 'w'"),
        ({"where": "x >"}, "not a valid SQL condition"),
        ({"where": "x + 1"}, "must be of type `Boolean`"),
        ({"se": "robust"}, "choose from 'classical', 'hc0'"),
        ({"se": "hac"}, "needs order_by"),
        ({"lags": 2}, "only to se='hac'"),
        ({"se": "hac", "order_by": "t", "lags": -1}, "an integer"),
        ({"se": "hc3", "cluster": "c"}, "cluster cannot be combined with se='hc3'"),
        ({"cluster": ["c", "m", "g"]}, "one or two"),
        ({"absorb": "c", "intercept": False}, "cannot be combined with intercept=False"),
        ({"per": "year"}, "needs a date"),
        ({"by": ["g", "g"]}, "twice"),
        ({"csv": {}}, "only to paths"),
    ],
    ids=str,
)
def test_invalid_arguments(wages, options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(wages, "y", "x", **options)


@pytest.mark.parametrize(
    "change",
    [
        "delete from t where t = 5",
        "insert into t select * replace (7 as g) from t limit 1",
        "update t set y = y + 1 where t = 5",
        "update t set x = x + 1 where t = 5",
    ],
)
def test_a_source_that_changes_between_passes(wages, change):
    connection = duckdb.connect()
    connection.from_arrow(wages.to_arrow()).create("t")
    fit = sw.fit(connection.table("t"), "y", "x", by="g", log="y")
    connection.execute(change)
    for later in (fit.diagnose, fit.augment, lambda: fit.predict(wages)):
        with pytest.raises(sw.SourceChangedError):
            later()


@pytest.mark.parametrize(
    ("offset", "options"), [(0, {"se": "hc1"}), (0, {"cluster": ["c", "t"]}), (1e12, {})]
)
def test_a_source_that_changes_during_the_fit(wages, offset, options):
    versions = iter([wages, wages[1:]])
    frame = pl.defer(lambda: next(versions), schema=wages.schema).with_columns(pl.col("x") + offset)
    with pytest.raises(sw.SourceChangedError):
        sw.fit(frame, "y", "x", by="g", **options)


def test_a_frame_whose_buffer_is_reused(b):
    y = b["y"].to_numpy().copy()
    fit = sw.fit(pl.DataFrame({"x": b["x"], "y": y}), "y", "x")
    y[:] = [9, 1, 7, 30, 2]
    for later in (fit.diagnose, fit.augment):
        with pytest.raises(sw.SourceChangedError):
            later()


@pytest.mark.parametrize("holder", ["pandas", "duckdb"])
def test_ordered_categories_keep_their_order(db, b, holder):
    months = ["jan", "feb", "mar", "apr", "may"]
    frame = b.to_pandas().assign(t=pd.Categorical(months, months, ordered=True))[::-1]
    data = frame if holder == "pandas" else db.from_df(frame.copy())
    expected = stattools.durbin_watson(fit_ols(b).resid)
    assert sw.fit(data, "y", "x", order_by="t").diagnose()["durbin_watson"][0] == approx(expected)
    assert sw.rolling(data, "y", "x", order_by="t", window=3)["t"].to_list() == months
    assert sw.contrast(data, "y", "t").reference == "jan"


def test_a_pandas_period_is_its_start(b):
    frame = b.to_pandas().assign(month=pd.Period("2020-01"))
    assert sw.fit(frame, "y", "x", "month").table["month"].item() == dt.date(2020, 1, 1)


def test_intervals_in_a_relation(db, b):
    relation = db.from_arrow(b.to_arrow()).select("y, to_years(x::int) as x, to_days(2) as g")
    fit = sw.fit(relation, "y", "x", "g", se="hc1", per="year")
    assert fit.table.select("g", "slope").row(0) == (dt.timedelta(2), approx(0.6))
    assert fit.augment().collect()["x"][0] == dt.timedelta(365.25)


@pytest.mark.parametrize("se", ["classical", "hc1"])
def test_absorbing_no_rows(facade, b, se):
    fit = facade.fit(b.with_columns(k=1), absorb="k", se=se, where="x > 9")
    assert fit.table.select("n", "status").rows() == [(0, "too_few_rows")]
    assert fit.diagnose()["f"].to_list() == [None]


@pytest.mark.parametrize("holder", ["frame", "csv", "relation"])
def test_a_pickle_holds_sums_alone(db, tmp_path, holder):
    rows = people(20_000)
    rows.write_csv(tmp_path / "people.csv")
    data = dict(frame=rows, csv=tmp_path / "people.csv", relation=db.from_arrow(rows.to_arrow()))
    x = duckdb.ColumnExpression("age") if holder == "relation" else pl.col("age")
    fit = sw.fit(data[holder], "income", x, "region", se="hc1", where="age > 20")
    content = pickle.dumps(fit)
    assert len(content) < 15_000
    back = pickle.loads(content)
    assert back.table.equals(fit.table) and back.predict(rows[:3]).equals(fit.predict(rows[:3]))
    with pytest.raises(sw.SlopewiseError, match="needs the rows"):
        back.diagnose()
