"""Several outcomes, `each` and selectors give the single fits, from every source."""

import pickle
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal
from references import assert_matches, fit_ols, load_wooldridge

import slopewise as sw
from slopewise.display.report.ranking import build_ranking, describe_extremes
from slopewise.estimation import wide_sums

OUTCOMES = ["revenue", "orders", "y"]
SOURCES = ["polars", "lazy", "pandas", "parquet", "csv", "duckdb"]


def make_table(row_count=240):
    """Synthetic sales, in which each column has its own missing rows."""
    rng = np.random.default_rng(0)
    price, promo = rng.uniform(1, 5, row_count), rng.normal(size=row_count)
    table = pl.DataFrame(
        dict(
            store=rng.choice(["a", "b", "c", "d"], row_count),
            week=rng.integers(0, 12, row_count),
            shelf=rng.integers(0, 3, row_count),
            arm=rng.choice(["control", "new", "old"], row_count),
            day=np.arange(row_count),
            price=price,
            promo=promo,
            w=rng.uniform(0.5, 2, row_count),
            revenue=50 - 3 * price + promo + rng.normal(size=row_count),
            orders=1 + rng.poisson(20 - 2 * price),
            y=rng.lognormal(size=row_count),
        )
    )
    return table.with_columns(
        pl.when(pl.Series(rng.random(row_count) > 0.05)).then(name)
        for name in ("price", "revenue", "orders")
    )


TABLE = make_table()


def convert_table(table, kind, request):
    path = request.getfixturevalue("tmp_path") / f"table.{kind}"
    match kind:
        case "parquet" | "csv":
            getattr(table, f"write_{kind}")(path)
            return path
        case "duckdb":
            return request.getfixturevalue("db").from_arrow(table.to_arrow())
        case "spark":
            arrow = table.to_arrow(compat_level=pl.CompatLevel.oldest())
            return request.getfixturevalue("spark").createDataFrame(arrow)
    return dict(polars=table, lazy=table.lazy(), pandas=table.to_pandas())[kind]


def assert_equals_singles(wide, compute_single, names, key="outcome"):
    for name in names:
        actual = wide.filter(pl.col(key) == name).drop(key)
        assert_frame_equal(actual, compute_single(name), rel_tol=1e-8, abs_tol=1e-12)


def test_outcomes_and_regressors_match_statsmodels_on_real_data():
    wages = load_wooldridge("wage2").fill_nan(None)
    outcomes = sw.fit(wages, ["wage", "IQ", "meduc"], "educ", se="hc3").table
    regressors = sw.fit(wages, "lwage", sw.each(cs.ends_with("educ"))).table
    assert outcomes["outcome"].to_list() == ["wage", "IQ", "meduc"]
    assert regressors["regressor"].to_list() == ["educ", "meduc", "feduc"]
    for row in outcomes.iter_rows(named=True):
        assert_matches(
            row, fit_ols(wages.drop_nulls(row["outcome"]), row["outcome"], "educ", se="hc3")
        )
    for row in regressors.iter_rows(named=True):
        assert_matches(row, fit_ols(wages.drop_nulls(row["regressor"]), "lwage", row["regressor"]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(by="store", controls="promo", weights="w"),
        dict(by="store", log="both", se="hc2"),
        dict(by="store", cluster="week"),
        dict(cluster=["week", "store"], absorb="shelf"),
        dict(by="store", absorb=["week", "shelf"], se="hc1"),
        dict(by="store", se="hac", order_by="day"),
        dict(se="ar1", order_by="day"),
        dict(intercept=False, where="week > 2"),
    ],
    ids=str,
)
def test_every_option_gives_the_single_fits(options):
    wide = sw.fit(TABLE, OUTCOMES, "price", **options).table
    assert_equals_singles(wide, lambda y: sw.fit(TABLE, y, "price", **options).table, OUTCOMES)
    wide = sw.fit(TABLE, "price", sw.each(OUTCOMES), **options).table
    assert_equals_singles(
        wide, lambda x: sw.fit(TABLE, "price", x, **options).table, OUTCOMES, "regressor"
    )


@pytest.mark.parametrize("kind", [*SOURCES, pytest.param("spark", marks=pytest.mark.spark)])
def test_selectors_work_on_every_source(kind, request):
    data = convert_table(TABLE, kind, request)
    outcomes = cs.numeric() & cs.matches("^(revenue|orders|y)$")
    fit = sw.fit(
        data,
        outcomes,
        "price",
        cs.string() - cs.by_name("arm"),
        controls=cs.ends_with("mo"),
        se="hc1",
    )
    expected = sw.fit(TABLE, OUTCOMES, "price", "store", controls="promo", se="hc1")
    assert_frame_equal(fit.table, expected.table, rel_tol=1e-9)


def test_selectors_work_in_absorb_cluster_and_rolling():
    selected = sw.fit(
        TABLE, "y", "price", absorb=cs.by_name("week", "shelf"), cluster=cs.starts_with("st")
    )
    named = sw.fit(TABLE, "y", "price", absorb=["week", "shelf"], cluster="store")
    assert_frame_equal(selected.table, named.table)
    assert_frame_equal(
        sw.rolling(TABLE, "y", "price", cs.string(), controls=pl.col("promo", "w"), order_by="day"),
        sw.rolling(TABLE, "y", "price", ["store", "arm"], controls=["promo", "w"], order_by="day"),
    )


@pytest.mark.parametrize(
    "kind", ["polars", "duckdb", pytest.param("spark", marks=pytest.mark.spark)]
)
def test_mixed_types_and_large_offsets_keep_their_digits(kind, request):
    counts = TABLE["orders"].fill_null(3)
    columns = dict(
        big=counts + 2**60 + 12_345,
        offset=TABLE["revenue"] + 1e11,
        money=pl.Series(
            [10**14 + Decimal(count) / 100 for count in counts], dtype=pl.Decimal(20, 2)
        ),
        narrow=TABLE["y"].cast(pl.Float32),
        flag=counts > 14,
        when=pl.Series([date(2020, 1, 1) + timedelta(count) for count in counts]),
    )
    table = TABLE.with_columns(**columns)
    data = convert_table(table, kind, request)
    for options in [dict(se="hc1"), dict(absorb="week")][: 1 if kind == "spark" else 2]:
        wide = sw.fit(data, list(columns), "price", **options).table
        assert_equals_singles(
            wide, lambda y, o=options: sw.fit(table, y, "price", **o).table, columns
        )
        wide = sw.fit(data, "price", sw.each(list(columns)), **options).table
        assert_equals_singles(
            wide, lambda x, o=options: sw.fit(table, "price", x, **o).table, columns, "regressor"
        )


@pytest.mark.parametrize("key", ["outcome", "regressor"])
def test_later_calls_give_the_single_results(key):
    def fit_columns(columns):
        if key == "outcome":
            return sw.fit(TABLE, columns, "price", "store", controls="promo", log="y")
        x = columns if isinstance(columns, str) else sw.each(columns)
        return sw.fit(TABLE, "price", x, "store", controls="promo", log="y")

    wide, singles = fit_columns(OUTCOMES), {name: fit_columns(name) for name in OUTCOMES}
    for call in (
        lambda fit: fit.tidy(),
        lambda fit: fit.vcov(),
        lambda fit: fit.test(1.0),
        lambda fit: fit.diagnose(),
        lambda fit: fit.augment().collect(),
        lambda fit: fit.predict(TABLE.head(9)),
        lambda fit: fit.pool(),
        lambda fit: fit.compare().groups.drop("p_adjusted"),
        lambda fit: pickle.loads(pickle.dumps(fit)).table,
    ):
        assert_equals_singles(call(wide), lambda name, c=call: c(singles[name]), OUTCOMES, key)
    keyed = TABLE.head(9).with_columns(pl.lit("orders").alias(key))
    assert_equals_singles(
        wide.predict(keyed), lambda name: singles[name].predict(TABLE.head(9)), ["orders"], key
    )


@pytest.mark.parametrize(
    "options", [{}, dict(se="hc2"), dict(controls="promo", cluster="week")], ids=str
)
def test_contrast_of_several_outcomes(options):
    wide = sw.contrast(TABLE, OUTCOMES, "arm", "store", **options)
    singles = {y: sw.contrast(TABLE, y, "arm", "store", **options) for y in OUTCOMES}
    for call in (lambda c: c.table, lambda c: c.anova, lambda c: c.lift(), lambda c: c.pool()):
        assert_equals_singles(call(wide), lambda y, c=call: c(singles[y]), OUTCOMES)


@pytest.mark.parametrize("columns", [(OUTCOMES, "price"), ("price", sw.each(OUTCOMES))], ids=str)
def test_saved_moments_add_and_roll_up_within_each_column(columns, tmp_path):
    sw.moments(TABLE[:100], *columns, "store").save(tmp_path / "first.parquet")
    total = sw.load(tmp_path / "first.parquet") + sw.moments(TABLE[100:], *columns, "store")
    assert_frame_equal(total.fit().table, sw.fit(TABLE, *columns, "store").table)
    coarse, expected = total.rollup().fit(), sw.fit(TABLE, *columns)
    assert_frame_equal(coarse.table, expected.table)
    assert_frame_equal(coarse.predict(TABLE.head(3)), expected.predict(TABLE.head(3)))
    with pytest.raises(sw.SlopewiseError, match="another model"):
        total + sw.moments(TABLE, ["revenue", "y"], "price", "store")


@pytest.mark.parametrize("window", [{}, dict(order_by="day", window="150i")], ids=str)
def test_refresh_follows_added_and_removed_files(window, tmp_path):
    lake = tmp_path / "lake"
    lake.mkdir()

    def assert_current(table):
        fit = sw.refresh(tmp_path / "state", lake, cs.by_name(OUTCOMES), "price", "store", **window)
        recent = table.filter(pl.col("day") > pl.col("day").max() - 150) if window else table
        assert_frame_equal(fit.table, sw.fit(recent, OUTCOMES, "price", "store").table)

    for index in range(4):
        TABLE.slice(60 * index, 60).write_parquet(lake / f"{index}.parquet")
        if index > 1:
            assert_current(TABLE.head(60 * index + 60))
    (lake / "0.parquet").unlink()
    assert_current(TABLE.slice(60))


def test_names_and_expressions_label_the_key():
    table = TABLE.rename({"store": "outcome", "revenue": "^it's$"})
    outcomes = ["^it's$", pl.col("y").log(), (pl.col("y") - pl.col("y").mean()).alias("centered")]
    result = sw.fit(table, outcomes, None, "outcome").table
    assert result["slr_outcome"].unique(maintain_order=True).to_list() == [
        "^it's$",
        "log(y)",
        "centered",
    ]
    assert result.filter(slr_outcome="centered")["intercept"].abs().max() < 1e-12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.fit(TABLE, "y", ["price", "promo"]), "controls=.*each"),
        (lambda: sw.fit(TABLE, "y", cs.starts_with("pr")), "controls=.*each"),
        (lambda: sw.fit(TABLE, OUTCOMES, sw.each("price")), "outcomes.*cannot be combined.*each"),
        (lambda: sw.fit(TABLE, [], "price"), "at least one column"),
        (lambda: sw.fit(TABLE, cs.temporal(), "price"), "matches no column"),
        (lambda: sw.fit(TABLE, ["y", "y"], "price"), "'y' twice"),
        (lambda: sw.fit(TABLE, ["y", "ordres"], "price"), "did you mean 'orders'"),
        (lambda: sw.fit(TABLE, ["y", "arm"], "price"), "'arm' is text"),
        (lambda: sw.fit(TABLE, OUTCOMES, "price", controls="orders"), "among the controls"),
        (lambda: sw.fit(TABLE, OUTCOMES, "price", weights="promo"), "negative"),
        (lambda: sw.fit(TABLE, OUTCOMES, "price", "store", shared_effects="week"), "outcomes"),
        (lambda: sw.rolling(TABLE, OUTCOMES, "price", order_by="day"), "one column in rolling"),
        (lambda: sw.fit(TABLE, OUTCOMES, "price").compare(), "share rows"),
        (lambda: sw.fit(TABLE, "price", sw.each(OUTCOMES)).shrink(), "share rows"),
        (lambda: sw.fit(TABLE, OUTCOMES, "price").pool(), "share rows"),
    ],
)
def test_errors_name_what_is_unsupported(call, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        call()


@pytest.mark.parametrize("by", [None, "store"])
def test_many_batches_and_blocks_merge_to_the_same_fit(by, monkeypatch):
    table = make_table(7_000).sort("store").with_columns(pl.col("revenue") + 1e5)
    table = table.with_columns(y=pl.when(pl.col("store") != "b").then(pl.col("y") - 0.1))
    for name, value in dict(_CHUNK_VALUES=1, _BLOCK_VALUES=1, _MIN_BLOCK_WIDTH=2).items():
        monkeypatch.setattr(wide_sums, name, value)
    for options in (dict(weights="w", controls="promo"), dict(log="y")):
        singles = {y: sw.fit(table, y, "price", by, **options).table for y in OUTCOMES}
        wide = sw.fit(table, OUTCOMES, "price", by, **options).table
        assert_equals_singles(wide, singles.get, OUTCOMES)


def test_no_rows_give_no_groups():
    assert sw.fit(TABLE.clear(), OUTCOMES, "price", "store").table.is_empty()


def test_sentences_name_each_column_and_the_report_ranks_by_t():
    wages = load_wooldridge("wage2")
    fit = sw.fit(wages, "lwage", sw.each(["IQ", "educ", "married", "black", "hours"]))
    assert "each additional unit of IQ is associated with lwage" in fit.interpret()[0]
    assert "with wage that is" in sw.fit(wages, ["IQ", "wage"], "educ").interpret()[1]
    assert fit.table.sort("slope")["regressor"][-1] == "married"
    lead = describe_extremes(build_ranking(fit._estimates))
    assert "The t statistic is highest for regressor = IQ" in lead


def test_a_csv_column_with_missing_value_markers_is_numeric(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("x,a,b,id,country\n1,2,NA,007,NA\n2,3,4,007,FR\n3,5,5,007,FR\n4,4,9,007,FR\n")
    table = sw.fit(path, cs.numeric() - cs.by_name("x"), "x").table
    assert table["outcome", "n"].rows() == [("a", 4), ("b", 3)]
