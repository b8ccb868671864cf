"""The SQL macros, and DuckDB's own aggregates."""

_REGR = "regr_slope(y, {x}) as slope, regr_intercept(y, {x}), regr_r2(y, {x})"
QUERIES = {
    "regr": f"select {{g}}, {_REGR} from '{{path}}' group by {{g}}",
    "inline": "select {g}, unnest(slr_fit(y, x)) from '{path}' group by {g}",
    "fit": "select {g}, unnest(f) from (select {g}, slr_fit(y, x) as f from '{path}' group by {g})",
    "t": "select slr_t_p(x - 40, w * c + 1), slr_t_crit(0.95, w * c + 1) from '{path}'",
    "sum": "select {g}, sum(x), sum(y) from '{path}' group by {g}",
    "by": "from slr_by('{path}', y, x, g{options})",
    "rolling": "from slr_rolling('{path}', y, x, g, t, 250)",
    "regr_window": "select g, t, regr_slope(y, x) over w, regr_intercept(y, x) over w, "
    "regr_r2(y, x) over w from '{path}' window w as (partition by g order by t rows 249 preceding)",
    "contrast": "from slr_contrast('{path}', y, k, g{options})",
    "merge": "select unnest(f) from (select slr_from_moments(slr_merge(m)) as f from "
    "(select g, slr_moments(y, x) as m from '{path}' group by g, k) group by g)",
    "predict": "select f.slope, slr_test(f, slope := 1), slr_predict(f, 40) from "
    "(select slr_fit(y, x) as f from '{path}' group by {g})",
}


def prepare_sql(path, keys, query, options="", statistic="slope"):
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    if query != "regr":
        import slopewise

        slopewise.register(connection)
    x = "epoch(x) / 86400" if "times" in path else "x"
    text = QUERIES[query].format(path=path, g=", ".join(keys), x=x, options=options)
    return (
        lambda: connection.execute(f"create or replace temp table result as {text}"),
        statistic
        and (lambda _: connection.sql(f"select {statistic} from result").pl().to_series()),
    )
