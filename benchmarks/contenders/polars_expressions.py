"""`slr()`, `rolling()` and the Polars plugins."""

from functools import partial

import polars as pl

from contenders.common import build_column_getter, get_control_names, scan_input


def build_grouped_query(path, keys, eager, *expressions, controls=0):
    frame = scan_input(path)
    if not eager:
        return lambda: frame.group_by(keys).agg(*expressions).collect()
    weights = {"w"} & set(frame.collect_schema())
    frame = frame.select(*keys, "x", "y", *weights, *get_control_names(controls)).collect()
    return lambda: frame.group_by(keys).agg(*expressions)


def select_floats(path):
    """The plugins take only floats."""
    x = pl.col("x")
    x = x.to_physical() / 864e8 if scan_input(path).collect_schema()["x"].is_temporal() else x
    return x.cast(pl.Float64), pl.col("y").cast(pl.Float64)


def prepare_plain_sum(path, keys, eager=False):
    return build_grouped_query(
        path, keys, eager, pl.col("x").to_physical().sum(), pl.col("y").sum()
    ), None


def prepare_slr(path, keys, eager=False, statistic="slope", controls=0, **options):
    from slopewise import slr

    fit = slr("y", "x", controls=get_control_names(controls), **options)
    run = build_grouped_query(path, keys, eager, fit, controls=controls)
    return run, statistic and (lambda table: table["slr"].struct.field(statistic))


def prepare_polars_ds(path, keys, eager=False, se="se", weights=None, controls=0):
    import polars_ds

    x, y = select_floats(path)
    nulls = "skip" if any(word in path for word in ("nulls", "flights")) else "raise"
    report = polars_ds.lin_reg_report(
        x,
        *get_control_names(controls),
        target=y,
        add_bias=True,
        null_policy=nulls,
        std_err=se,
        weights=weights,
    )
    field = "beta" if se == "se" else f"{se}_se"
    run = build_grouped_query(path, keys, eager, report.alias("r"), controls=controls)
    return run, lambda table: table["r"].list.first().struct.field(field)


def prepare_polars_ols(path, keys, eager=False, controls=0):
    import polars_ols

    x, y = select_floats(path)
    fit = polars_ols.compute_least_squares(
        y, x, *get_control_names(controls), add_intercept=True, mode="statistics"
    )
    run = build_grouped_query(path, keys, eager, fit.alias("r"), controls=controls)
    return run, lambda table: table["r"].struct.field("coefficients").list.first()


def prepare_polars_statistics(path, keys, eager=False, se=None, weights=None, controls=0):
    import polars_statistics as ps

    x, y = select_floats(path)
    if "flights" in path:  # it has no way of its own to leave out a null
        x, y = (value.filter((x + y).is_not_null()) for value in (x, y))
    terms = (*get_control_names(controls), x)
    fit = ps.wls_summary(y, weights, *terms) if weights else ps.ols_summary(y, *terms, hc_type=se)
    run = build_grouped_query(path, keys, eager, fit.alias("r"), controls=controls)
    return run, lambda t: t["r"].list.last().struct.field("std_error" if se else "estimate")


def _read_series(path, controls):
    return scan_input(path).select("g", "t", "x", "y", *get_control_names(controls)).collect()


def prepare_rolling(path, keys, window=250, plot=False, controls=0):
    import slopewise as sw

    frame = _read_series(path, controls)

    def select_full_windows(table):
        return table.filter(pl.col("n") == window)["slope"]

    def run():
        options = dict(order_by="t", window=window, controls=get_control_names(controls))
        return sw.rolling(frame, "y", "x", keys, **options)

    if plot:
        table = run()
        return lambda: sw.plot_rolling(table, "t").to_json(), None
    return run, select_full_windows if isinstance(window, int) else None


def _prepare_peer_rolling(path, keys, coefficients, slope, window, controls=0):
    frame = _read_series(path, controls)
    full = pl.int_range(pl.len()).over(keys) >= window - 1
    return (
        lambda: frame.with_columns(r=coefficients.over(keys)),
        lambda table: table.filter(full).select(slope).to_series(),
    )


def prepare_rolling_polars_ols(path, keys, window=250, controls=0):
    import polars_ols

    settings = polars_ols.RollingKwargs(window_size=window)
    fit = polars_ols.compute_rolling_least_squares(
        "y",
        "x",
        *get_control_names(controls),
        add_intercept=True,
        mode="coefficients",
        rolling_kwargs=settings,
    )
    return _prepare_peer_rolling(path, keys, fit, pl.col("r").struct.field("x"), window, controls)


def prepare_rolling_polars_ds(path, keys, window=250):
    import polars_ds

    fit = polars_ds.rolling_lin_reg("x", target="y", window_size=window, add_bias=True)
    return _prepare_peer_rolling(
        path, keys, fit, pl.col("r").struct.field("coeffs").list.first(), window
    )


def prepare_outcomes(path, keys, call):
    """A regression of each outcome on x."""
    frame = scan_input(path).collect()
    outcomes = [name for name in frame.columns if name.startswith("y")]
    keys = keys if frame["g"].n_unique() > 1 else []
    if call == "fit":
        import slopewise as sw

        return lambda: sw.fit(frame, outcomes, "x", keys).table, build_column_getter("slope")
    if call == "slr":
        from slopewise import slr

        build = partial(slr, x="x")
    else:
        from polars_ds import lin_reg_report

        def build(name):
            return lin_reg_report("x", target=name, add_bias=True)

    def run():
        expressions = [build(name).alias(name) for name in outcomes]
        return frame.group_by(keys).agg(expressions) if keys else frame.select(expressions)

    return run, None


def prepare_residuals(path, keys, library):
    frame = scan_input(path).select(*keys, "x", "y").collect()
    if library == "polars_ols":
        from polars_ols import compute_least_squares

        residual = compute_least_squares("y", "x", add_intercept=True, mode="residuals")
    elif library == "polars_ds":
        from polars_ds import lin_reg

        residual = lin_reg("x", target="y", add_bias=True, return_pred=True).struct.field("resid")
    else:
        from slopewise import slr_residual

        residual = slr_residual("y", "x")
    return lambda: frame.select(r=residual.over(keys)), build_column_getter("r")
