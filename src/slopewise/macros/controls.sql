-- Controls and fixed effects ---------------------------------------------------------------------
-- The controls become the columns c0, c1 and so on. An unused one holds 0, and is dropped like any
-- constant control.

-- The types of a struct's fields, of a list's elements, or of one value.
create or replace macro _slr_get_types(v) as
    case when regexp_full_match(typeof(v), 'STRUCT\(.*\)') then regexp_extract_all(
            regexp_replace(typeof(v), '("[^"]*")+ ', 'name ', 'g'),
            '(?:^STRUCT\(|, )[^ ]+ ((?:[^(),]|\([^()]*\))+)', 1)
        else [regexp_replace(typeof(v), '\[\d*\]$$', '')]
    end;

-- A struct's fields as doubles. A cast to a map is the one way to read them without their names.
create or replace macro _slr_struct_to_doubles(v) as
    list_transform(_slr_get_types(v), lambda _slr_type, _slr_index: case
        when _slr_type = 'TIMESTAMP WITH TIME ZONE' then epoch(
            map_values(try_cast(v as map(varchar, timestamptz)))[_slr_index]::timestamptz) / 864e2
        when _slr_type = 'TIMESTAMP_NS' then epoch_ns(
            map_values(try_cast(v as map(varchar, timestamp_ns)))[_slr_index]::timestamp_ns) / 864e11
        when _slr_type = 'DATE' or starts_with(_slr_type, 'TIMESTAMP') then epoch(
            map_values(try_cast(v as map(varchar, timestamp)))[_slr_index]::timestamp) / 864e2
        when _slr_type = 'INTERVAL' then epoch(
            map_values(try_cast(v as map(varchar, interval)))[_slr_index]::interval) / 864e2
        else map_values(try_cast(v as map(varchar, double)))[_slr_index]
    end);

-- One control, or a list or struct of them, as a list of doubles.
create or replace macro _slr_controls_to_doubles(v) as
    case when not _slr_is_given(v) then []::double[]
        when starts_with(typeof(v), 'STRUCT') then _slr_struct_to_doubles(v)
        when not ends_with(typeof(v), ']') then [_slr_to_double(v)]
        when starts_with(typeof(v), 'TIMESTAMP WITH')
            then list_transform(try_cast(v as timestamptz[]), lambda _c: _slr_to_double(_c))
        when regexp_matches(typeof(v), '^(DATE|TIMESTAMP)')
            then list_transform(try_cast(v as timestamp[]), lambda _c: _slr_to_double(_c))
        when starts_with(typeof(v), 'INTERVAL')
            then list_transform(try_cast(v as interval[]), lambda _c: _slr_to_double(_c))
        else try_cast(v as double[])
    end;

create or replace macro _slr_get_control(numbers, number) as
    case when len(numbers) > $max_controls
            then error('controls takes at most $max_controls columns in SQL; fit() in Python takes $max_python_controls')
        when len(numbers) < number then 0e0
        else numbers[number]
    end;

-- Whether v is written as one of the controls, apart from the casts that a list adds.
create or replace macro _slr_is_in_controls(v, controls) as
    list_contains(
        regexp_extract_all(
            regexp_replace(
                regexp_replace(alias(controls), '^(?:list_value|struct_pack)\((.*)\)$$', '\1'),
                'CAST\(| AS [A-Z ]+(\([0-9,]+\))?\)| ', '', 'g'),
            '(?:[^(),]|\(' || _slr_balanced_pattern() || '\))+'),
        regexp_replace(alias(v), 'CAST\(| AS [A-Z ]+(\([0-9,]+\))?\)| ', '', 'g'));

create or replace macro _slr_check_controls(controls, y, x) as
    case when not list_bool_and(list_transform(_slr_get_types(controls), lambda _c: _slr_is_numeric_type(_c)))
            then error('controls is ' || typeof(controls) || ', not a list of numbers, dates or times. '
                || 'Write column names without quotes; for a categorical control use absorb')
        when not _slr_is_given(controls) then true
        when regexp_matches(typeof(controls), '^(FLOAT|DECIMAL\(38,\d+\)|TIMESTAMP WITH TIME ZONE)\[')
            and contains(alias(controls), ' AS ' || _slr_get_types(controls)[1] || ')')
            then error('controls mixes types, and a list would round them to ' || _slr_get_types(controls)[1]
                || '; write struct_pack(a, b) in place of [a, b]')
        when _slr_is_in_controls(y, controls) then error('y is among the controls too; leave it out of them')
        when _slr_is_in_controls(x, controls) then error('x is among the controls too; leave it out of them')
        else true
    end;

-- The rows with their controls. A row is dropped if any of them is not usable.
create or replace macro _slr_controlled_rows(
    source, y_in, x_in, grp, controls, absorb, log, se_in, weights, cluster, cluster2, level, intercept,
    source_row_in
) as table
    with unpacked as (
        select * exclude (extra, absorbed),
            extra['absorbed'] as absorbed,
            extra['is_float'] as is_float,
            extra['source_row'] as source_row,
            len(extra['controls']) > 0 as has_controls,
            $controls
        from _slr_clean_rows(source, y_in, x_in, grp, absorb, log, se_in, weights, cluster, cluster2,
            {
                controls: _slr_controls_to_doubles(controls),
                absorbed: _slr_is_given(absorb),
                is_float: list_prepend(typeof(x_in) = 'FLOAT' and _slr_is_logged(log, 'x') = false,
                    list_transform(_slr_get_types(controls), lambda _c: _c = 'FLOAT')),
                source_row: source_row_in
            },
            _slr_check_level(level) and _slr_check_controls(controls, y_in, x_in)
                and _slr_check_single_column(absorb, 'absorb', 'fit() in Python takes two')
                and _slr_check_intercept(intercept)
                and _slr_require(not _slr_is_given(absorb) or try_cast(intercept as boolean) is not false,
                    'absorb gives each value an intercept, so it cannot go with intercept := false'))
    ),
    checked as (
        select *, y is not null
            and $controls_usable as is_used
        from unpacked
    )
    select * replace (
        case when is_used then y end as y,
        case when is_used then w end as w,
        case when is_used then n_nonpositive end as n_nonpositive)
    from checked;

-- Each group's demeaned moments. Rounding depends on the magnitude of the cells' means, so with
-- fixed effects their root mean square replaces the group's mean, which is kept as x_pooled. Fixed
-- effects that are nested in the clusters cost no degree of freedom, except for one constant.
create or replace macro _slr_pool_cells(cells_name, level_in, intercept_in) as table
    select group_key, true as fit_key, absorbed, has_controls,
            _slr_parse_level(level_in) as level,
            _slr_parse_intercept(intercept_in) as has_intercept,
            sum(n)::double as n,
            sum(n_dropped)::bigint as n_dropped,
            sum(n_nonpositive)::double as n_nonpositive,
            sum(weight) as weight,
            count(*) filter (n > 0) as n_cells,
            count(*) filter (absorbed and n = 1) as n_singletons,
            case when bool_and(n < 2 or nested_a) or bool_and(n < 2 or nested_b)
                then greatest(count(*) filter (n > 1) - 1, 0) else 0 end as df_nested,
            coalesce(max(x_mean) filter (n > 0) - min(x_mean) filter (n > 0), 0e0) as x_range,
            _slr_divide(sum(weight * x_mean), sum(weight)) as x_pooled,
            _slr_divide(sum(weight * y_mean), sum(weight)) as y_pooled,
            list_contains(is_float, true) as has_float,
            $coarseness,
            $cell_magnitudes,
            $within_sums
    from query_table(cells_name)
    group by group_key, absorbed, has_controls, is_float;
