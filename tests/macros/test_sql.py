"""The DuckDB macros, in Python and in the shell."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from references import approx, assert_matches, fit_ols, load_wooldridge
from scipy import stats

import slopewise as sw
from slopewise.demo import people
from slopewise.macros.render import render_sql

SQL_FILE = Path(__file__).parents[2] / "sql" / "slr.sql"
DEGREES_OF_FREEDOM = [
    1,
    1.01,
    1.2,
    1.35,
    1.5,
    1.7,
    2,
    2.5,
    3,
    4,
    5,
    7,
    10,
    18,
    30,
    99,
    199,
    200,
    1e3,
    1e5,
    1e7,
    1e9,
]


@pytest.fixture
def wages(db):
    frame = load_wooldridge("wage1").select(y="wage", x="exper", g="female", part="educ")
    db.register("wages", frame.to_arrow())
    return frame


def evaluate_on_grid(db, values, query):
    value, df = (axis.ravel() for axis in np.meshgrid(values, DEGREES_OF_FREEDOM))
    db.register("grid", pl.DataFrame({"v": value, "df": df}).to_arrow())
    return value, df, db.sql(f"select {query} from grid").pl().to_series().to_numpy()


def test_the_file_is_current():
    assert SQL_FILE.read_text("utf-8") == render_sql(), (
        "run python -m slopewise.macros > sql/slr.sql"
    )


def test_p_values(db):
    t, df, p = evaluate_on_grid(
        db, [*np.linspace(-40, 40, 2001), *np.geomspace(1e-7, 1e150, 400)], "slr_t_p(v, df)"
    )
    np.testing.assert_allclose(p, 2 * stats.t.sf(np.abs(t), df), rtol=1e-9, atol=1e-300)


def test_p_values_at_the_edges(db):
    edges = ["0, 5", "'inf', 5", "1e200, 1", "null, 5", "'nan', 5", "1, 0", "1, -3", "1, null"]
    row = db.sql("select " + ", ".join(f"slr_t_p({edge})" for edge in edges)).fetchall()[0]
    assert row == (1, 0, approx(2 / np.pi / 1e200), *[None] * 5)


def test_critical_values(db):
    levels = [0.001, 0.04, *np.linspace(0.05, 0.95, 19), *(1 - np.geomspace(0.01, 1e-14, 13))]
    level, df, critical = evaluate_on_grid(db, levels, "slr_t_crit(v, df)")
    errors = np.abs(critical / stats.t.isf((1 - level) / 2, df) - 1)
    assert errors[df % 1 == 0].max() < 1e-9
    assert errors.max() < 5e-9
    assert db.sql("select slr_t_crit(0.95, 0)").fetchall()[0] == (None,)


def test_intervals_of_fits_at_any_df_and_level(db):
    levels = [0.01, 0.5, 0.8, 0.95, 0.99, 0.9999, 1 - 1e-12]
    moments = "{n: df::bigint + 2, n_dropped: 0, n_nonpositive: 0, weight: df + 2, x_mean: 0e0, "
    moments += "y_mean: 0e0, sxx: 1e0, sxy: 0e0, syy: df}"
    level, df, high = evaluate_on_grid(
        db, levels, f"slr_from_moments({moments}, level := v).slope_high"
    )
    is_integer = df % 1 == 0
    np.testing.assert_allclose(
        high[is_integer], stats.t.isf((1 - level) / 2, df)[is_integer], rtol=5e-9
    )


def test_merged_moments_equal_the_pooled_fit(db, wages):
    parts = "select g, part, slr_moments(y, x, log := 'y') as m from wages group by g, part"
    merged = db.sql(f"select g, unnest(slr_from_moments(slr_merge(m))) from ({parts}) group by g")
    for row in merged.pl().to_dicts():
        assert_matches(row, fit_ols(wages.filter(g=row["g"]), log="y"))


def test_merging_keeps_a_constant_constant(db):
    parts = "select slr_moments(range, case when range > 9 then 0.1 end) as m "
    parts += "from range(999) group by range // 7"
    query = f"select slr_from_moments(slr_merge(m)).status from ({parts})"
    assert db.sql(query).fetchall()[0] == ("constant_x",)


def test_test_and_predict(db, wages):
    for intercept in (True, False):
        result, at = fit_ols(wages, intercept=intercept), [[1, 7][not intercept :]]
        fit = f"(select slr_fit(y, x, intercept := {intercept}) as f from wages)"
        test, prediction = db.sql(
            f"select slr_test(f, slope := 0.05), slr_predict(f, 7, level := 0.9) from {fit}"
        ).fetchall()[0]
        expected = result.t_test(([0, 1][not intercept :], 0.05))
        assert test == approx({"t": expected.tvalue.item(), "p": expected.pvalue.item()})
        frame = result.get_prediction(at).summary_frame(alpha=0.1).drop(columns="mean_se")
        assert list(prediction.values()) == approx(list(frame.iloc[0]))


def test_a_stored_robust_row_predicts(db, wages):
    query = "select slr_predict(f, 7) from slr_by('wages', y, x, 1, se := 'hc3') as f"
    prediction = db.sql(query).fetchall()[0][0]
    expected = fit_ols(wages, se="hc3").t_test([1, 7]).conf_int()[0]
    assert [prediction["mean_low"], prediction["mean_high"]] == approx(list(expected))


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_balanced_dummy_predicts_each_category_s_own_interval(db, offset):
    rows = f"select unnest([0, 0, 0, 1, 1, 1]) + {offset} as x, unnest([1, 2, 3, 0, 10, 20]) as y"
    found = db.sql(
        f"with rows as ({rows}) select unnest(slr_predict(f, {offset} + range)) "
        "from slr_by('rows', y, x, 1, se := 'hc2') as f, range(2) order by range"
    ).pl()
    margins = found["mean_high"] - found["predicted"]
    assert margins.to_list() == pytest.approx([1.602981, 16.029813], rel=1e-5)


@pytest.mark.parametrize("y", ["y", "exact"])
@pytest.mark.parametrize("options", [{}, {"cluster": "part"}])
def test_only_a_simple_regression_predicts(db, wages, y, options):
    frame = wages.with_columns(exact=2 * pl.col("x") + 1)
    for absorb, expected in ((None, 0), ("g", 1)):
        db.register("stored", sw.fit(frame, y, "x", absorb=absorb, **options).table.to_arrow())
        assert (
            db.sql("select slr_predict(f, 7).predicted from stored f").pl().null_count().item()
            == expected
        )


def test_predictions_far_from_zero_are_accurate_or_null(db, b):
    db.register("far", b.with_columns(pl.col("x") + 1e8).to_arrow())
    query = "select slr_predict(f, 1e8 + 3).mean_low from slr_by('far', y, x, 1, se := '{}') as f"
    assert db.sql(query.format("classical")).fetchall()[0][0] == approx(
        4 - stats.t.ppf(0.975, 3) * 0.4
    )
    assert db.sql(query.format("hc1")).fetchall()[0] == (None,)


def test_having_aliases_and_nested_lambdas(db, wages):
    query = "select g from wages as s group by g having slr_fit(s.y, s.x).slope_p < 0.01"
    expected = [(g,) for g in (0, 1) if fit_ols(wages.filter(g=g)).pvalues[1] < 0.01]
    assert db.sql(query).fetchall() == expected == [(0,)]
    listed = db.sql("select list_transform([1, 2], lambda s: slr_t_p(s, s + 2))").fetchall()[0][0]
    assert listed == approx([2 * stats.t.sf(1, 3), 2 * stats.t.sf(2, 4)])


@pytest.mark.parametrize(
    "statistic",
    [
        "-slr_fit(y, x, log := 'y', level := 0.9, intercept := true).slope",
        "-slr_from_moments(slr_moments(y, x)).slope",
        "slr_test(slr_fit(y, x), slope := 0).p",
        "-slr_predict(slr_fit(y, x), avg(x), level := 0.9).mean_low",
        "slr_t_crit(0.9, count(*))",
    ],
)
def test_a_window_may_be_ordered_by_a_fit(db, wages, statistic):
    query = f"select rank() over (order by {statistic}) from wages group by g order by g"
    assert db.sql(query).fetchall() == [(1,), (2,)]


def test_the_file_opens_with_an_example_of_each_macro(db):
    text = SQL_FILE.read_text("utf-8")
    examples = re.findall(
        r"(?ms)^--     ((?:select|from) .*?);", text[: text.index("THE FORMULAS")]
    )
    db.register("people", people(2_000).to_arrow())
    for example in examples:
        assert db.sql(example.replace("--", "")).fetchall()
    db.unregister("people")
    public = re.findall(r"macro (slr_\w+)", text)
    assert set(re.findall(r"slr_\w+", " ".join(examples))) == set(public)


@pytest.mark.skipif(duckdb.__version__ < "2", reason="DuckDB 1.4 cuts its plans short")
def test_unnest_computes_the_fit_once(db, wages):
    plan = db.sql("explain (format json) select g, unnest(slr_fit(y, x)) from wages group by g")
    assert plan.fetchall()[0][1].count("too_few_rows") == 1


def test_dates_ignore_the_time_zone(b):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        sw.register(connection)
        connection.execute("set TimeZone = 'Pacific/Auckland'")
        connection.register("b", b.to_arrow())
        for x in (
            "date '1970-01-01' + x::int",
            "make_timestamp((x * 864e8)::bigint)",
            "to_timestamp(x * 86400)",
        ):
            assert connection.sql(f"select slr_fit(y, {x}).intercept from b").fetchall()[
                0
            ] == approx((2.2,))


def test_slr_by_takes_files_ctes_and_struct_keys(db, wages, tmp_path):
    wages.write_parquet(path := tmp_path / "wages.parquet")
    from_file = db.sql(f"from slr_by('{path}', y, x, {{g: g, old: x > 9}}, se := 'hc1')").pl()
    assert from_file["grp"].to_list() == [{"g": g, "old": o} for g in (0, 1) for o in (False, True)]
    from_cte = db.sql("with rows as (from wages where g = 1) from slr_by('rows', y, x, g)").pl()
    assert_matches(from_cte.row(0, named=True), fit_ols(wages.filter(g=1)))


@pytest.mark.parametrize("name", ["cells", "renamed", "deviations", "sums", "clusters", "joined"])
def test_a_source_named_like_an_internal_cte(db, wages, name):
    db.register(name, wages.to_arrow())
    table = db.sql(f"from slr_by('{name}', y, x, 1, se := 'hc1')").pl()
    db.unregister(name)
    assert_matches(table.row(0, named=True), fit_ols(wages, se="hc1"))


def find_hash_join_build_sides(node):
    """For each join in a plan, the operator whose rows it holds in memory."""
    if node["name"].strip() == "HASH_JOIN":
        build_side = node["children"][1]
        while build_side["name"].strip() in ("PROJECTION", "FILTER"):
            build_side = build_side["children"][0]
        yield build_side["name"].strip()
    for child in node["children"]:
        yield from find_hash_join_build_sides(child)


@pytest.mark.parametrize("call", ["slr_by({}, y, x, g", "slr_contrast({}, y, part, g"])
@pytest.mark.parametrize("errors", ["se := 'hc3'", "cluster := x"])
def test_weights_and_robust_errors_build_no_hash_table_on_rows(db, wages, tmp_path, call, errors):
    wages.write_parquet(path := tmp_path / "wages.parquet")
    query = f"from {call.format(repr(str(path)))}, weights := x, {errors})"
    plan = json.loads(db.sql(f"explain (format json) {query}").fetchall()[0][1])
    build_side = list(find_hash_join_build_sides(plan[0]))
    assert build_side.count("UNNEST") >= 2
    assert not any("PARQUET" in name for name in build_side)


def test_register_modifies_the_file_only_with_persist(tmp_path):
    path, query = (
        str(tmp_path / "db.duckdb"),
        "select slr_fit(range * range, range).slope from range(3)",
    )
    with duckdb.connect(path) as connection:
        sw.register(connection)
    with duckdb.connect(path, read_only=True) as connection:
        with pytest.raises(duckdb.CatalogException):
            connection.sql(query)
        sw.register(connection)
        assert connection.sql(query).fetchall()[0] == approx((2,))
    with duckdb.connect(path) as connection:
        sw.register(connection, persist=True)
        connection.execute(f"create view slopes as {query}")
    with duckdb.connect(path, read_only=True) as connection:
        assert connection.sql("from slopes").fetchall()[0] == approx((2,))


def test_the_shell(tmp_path, wages):
    shell = shutil.which("duckdb", path=Path(sys.executable).parent) or pytest.skip(
        "needs duckdb-cli"
    )
    wages.write_parquet(tmp_path / "wages.parquet")
    shutil.copy(SQL_FILE, tmp_path)

    def run_script(script):
        command = [shell, "-bail", "-json", "db.duckdb"]
        return subprocess.run(
            command, input=script, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    run_script(
        ".read slr.sql\ncreate view fits as select g, unnest(slr_fit(y, x)) "
        "from 'wages.parquet' group by g;"
    )
    rows = json.loads(run_script("from fits;"))
    assert len(rows) == 2
    for row in rows:
        assert_matches(row, fit_ols(wages.filter(g=row["g"])))


def test_macros_in_an_attached_database_need_its_search_path(tmp_path):
    with duckdb.connect(tmp_path / "a.db") as connection:
        sw.register(connection, persist=True)
    query = "select w.slr_fit(range * range, range).slope from range(3)"
    with duckdb.connect() as connection:
        connection.execute(f"attach '{tmp_path / 'a.db'}' as w (read_only)")
        with pytest.raises(duckdb.CatalogException, match=r"_slr_\w+ does not exist"):
            connection.sql(query)
        connection.execute("set search_path = 'memory,w'")
        assert connection.sql(query).fetchall()[0] == approx((2,))


@pytest.mark.parametrize(
    ("clause", "message"),
    [("over ()", "Window function macro"), ("filter (x > 1)", "is a Macro Function")],
)
def test_slr_fit_takes_no_over_or_filter(db, wages, clause, message):
    with pytest.raises(duckdb.Error, match=message):
        db.sql(f"select slr_fit(y, x) {clause} from wages")
