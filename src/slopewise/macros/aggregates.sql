-- Aggregates -------------------------------------------------------------------------------------

create or replace macro _slr_moments(y, x, n_nonpositive) as
    list_transform([{
        n: count(y + x), -- regr_count has only 32 bits
        n_dropped: count(*),
        n_nonpositive: n_nonpositive,
        weight: 0e0,
        x_mean: coalesce(regr_avgx(y, x), 0),
        y_mean: coalesce(regr_avgy(y, x), 0),
        sxx: coalesce(regr_sxx(y, x), 0),
        sxy: coalesce(regr_sxy(y, x), 0),
        syy: coalesce(regr_syy(y, x), 0)
    }], lambda _s: struct_update(_s,
        n_dropped := _s['n_dropped'] - _s['n'],
        weight := _s['n']::double
    ))[1];

create or replace macro _slr_fitted_y(y, log) as
    _slr_to_fitted_scale(y, _slr_is_logged(log, 'y'), false);

create or replace macro _slr_fitted_x(x, log) as
    _slr_to_fitted_scale(x, _slr_is_logged(log, 'x'), _slr_is_logged(log, 'x'));

create or replace macro _slr_raw_moments(y, x, log) as
    _slr_moments(
        _slr_fitted_y(y, log),
        _slr_fitted_x(x, log),
        case when _slr_check_log(log) then count(case
            when _slr_check_numeric(y) <> _slr_check_numeric(x) then null -- raises for a non-numeric type
            when _slr_is_logged(log, 'y') and _slr_to_double(y) between -1e100 and 0e0
                and _slr_is_usable(x, _slr_is_logged(log, 'x')) then 1
        end) end
    );

-- Aggregate: the sufficient statistics of a fit. Store them, combine them with slr_merge, and pass
-- them to slr_from_moments.
create or replace macro slr_moments(y, x, log := null) as
    struct_insert(_slr_raw_moments(y, x, log), log := coalesce(log::varchar, 'none') || _slr_scale_tag(log));

-- The field `log`, or null for moments without it: those of version 0.2 and of state files.
create or replace macro _slr_get_log(moments) as
    coalesce(moments, {n: null, log: null::varchar})['log'];

-- Aggregate: the moments of all the parts' rows together. The means are summed about the largest
-- part's, so that equal means stay exactly equal.
create or replace macro slr_merge(m) as
    list_transform(list_transform([{
        parts: list(m),
        n: coalesce(sum(m['n']), 0)::bigint,
        n_dropped: coalesce(sum(m['n_dropped']), 0)::bigint,
        n_nonpositive: coalesce(sum(m['n_nonpositive']), 0)::bigint,
        weight: coalesce(sum(m['weight']), 0e0),
        x_mean: arg_max(m['x_mean'], m['weight']),
        y_mean: arg_max(m['y_mean'], m['weight']),
        log: min(_slr_get_log(m)),
        other_log: max(_slr_get_log(m))
    }], lambda _s: struct_update(_s,
        x_mean := _s['x_mean'] + list_sum(list_transform(_s['parts'],
            lambda _p: _p['weight'] * (_p['x_mean'] - _s['x_mean']))) / greatest(_s['weight'], 1e-300),
        y_mean := _s['y_mean'] + list_sum(list_transform(_s['parts'],
            lambda _p: _p['weight'] * (_p['y_mean'] - _s['y_mean']))) / greatest(_s['weight'], 1e-300)
    )), lambda _s: {
        n: _s['n'],
        n_dropped: _s['n_dropped'],
        n_nonpositive: _s['n_nonpositive'],
        weight: _s['weight'],
        x_mean: _s['x_mean'],
        y_mean: _s['y_mean'],
        sxx: list_sum(list_transform(_s['parts'], lambda _p: _p['sxx']
            + _p['weight'] * (_p['x_mean'] - _s['x_mean']) * (_p['x_mean'] - _s['x_mean']))),
        sxy: list_sum(list_transform(_s['parts'], lambda _p: _p['sxy']
            + _p['weight'] * (_p['x_mean'] - _s['x_mean']) * (_p['y_mean'] - _s['y_mean']))),
        syy: list_sum(list_transform(_s['parts'], lambda _p: _p['syy']
            + _p['weight'] * (_p['y_mean'] - _s['y_mean']) * (_p['y_mean'] - _s['y_mean']))),
        -- A failing cast replaces error(), which would make unnest() repeat the merge.
        log: case when _s['log'] is not distinct from _s['other_log'] then _s['log']
            when ('slr_merge got moments with log = ' || _s['log'] || ' and log = '
                || _s['other_log'] || '; compute all parts with the same log option')::boolean then null
        end
    })[1];

-- The result rows of a list of moments that also hold `has_intercept` and `t_critical`.
create or replace macro _slr_classical_fit(records, scale_tag) as
    $classical_fit;

-- The critical value is computed here, since the planner folds no constant level inside a lambda.
create or replace macro _slr_add_options(moments, row_count, level, intercept) as
    [struct_insert([moments][1],
        has_intercept := _slr_parse_intercept(intercept),
        t_critical := case when _slr_check_level(level) then _slr_t_critical(
            try_cast(level as double), row_count - if(try_cast(intercept as boolean), 2, 1)) end)];

-- The result row from stored moments.
create or replace macro slr_from_moments(m, level := 0.95, intercept := true) as
    _slr_classical_fit(
        _slr_add_options(m, m['n'], level, intercept), cast_to_type('', _slr_get_log(m))
    )[1];

-- Aggregate: the result row, as a struct. unnest() copies it for each field; the CASE keeps the
-- planner from searching inside every copy for parts to share. It counts twice so that OVER is an
-- error: DuckDB 2 would apply OVER to a single count and leave the other aggregates as they are.
create or replace macro slr_fit(y, x, log := null, level := 0.95, intercept := true) as
    (case when count(*) + count(*) >= 0 then _slr_classical_fit(
        _slr_add_options(_slr_raw_moments(y, x, log),
            count(_slr_fitted_y(y, log) + _slr_fitted_x(x, log)), level, intercept),
        _slr_scale_tag(log)
    ) end)[1];

-- Tests and predictions --------------------------------------------------------------------------

-- t and its two-sided p for the hypothesis that the slope has the given value.
create or replace macro slr_test(fit, slope := 0) as
    list_transform(list_transform(
        [{row: fit, value: case when _slr_require(_slr_is_numeric_type(typeof(slope)),
            'slope must be a number, such as 1') then try_cast(slope as double) end}],
        lambda _s: {
            t: case when isfinite(_s['value'])
                then (_s['row']['slope'] - _s['value']) / _s['row']['slope_se'] end,
            df: _s['row']['df']
        }
    ), lambda _s: {t: _s['t'], p: slr_t_p(_s['t'], _s['df'])})[1];

-- The predictions of a list of result rows that also hold `x` and `level`.
create or replace macro _slr_predict(records) as
    $prediction;

-- The prediction at x, with its confidence and prediction intervals. Both x and the results are on
-- the fitted scale, which the caller must confirm after a log fit.
create or replace macro slr_predict(fit, x, level := 0.95, fitted_scale := false) as
    _slr_predict(list_transform([{
        row: fit,
        level: _slr_parse_level(level),
        x: case when _slr_check_numeric(x) and _slr_require(
            fitted_scale::boolean or not _slr_has_log_tag(fit['status']),
            'fit was computed with the log option, so x and the predictions are on the fitted '
            || 'scale. Pass ln(x) if x was logged, apply exp() to the results if y was, and add '
            || 'fitted_scale := true'
        ) then _slr_to_fitted_scale(x, false, false) end
    }], lambda _s: struct_update(_s['row'], x := _s['x'], level := _s['level'])))[1];
