-- Rolling fits -----------------------------------------------------------------------------------

-- The number of integer ticks per unit, for the types that can hold more digits than a double; else 0.
create or replace macro _slr_ticks_per_unit(v) as
    case when typeof(v) = 'TIMESTAMP_NS' then 864e11
        when starts_with(typeof(v), 'TIMESTAMP') then 864e8
        when regexp_full_match(typeof(v), 'U?BIGINT|HUGEINT') then 1e0
        else 0e0
    end;

create or replace macro _slr_to_ticks(v) as
    case when typeof(v) = 'TIMESTAMP_NS' then epoch_ns(try_cast(v as timestamp_ns))
        when typeof(v) = 'TIMESTAMP WITH TIME ZONE' then epoch_us(try_cast(v as timestamptz))
        when starts_with(typeof(v), 'TIMESTAMP') then epoch_us(try_cast(v as timestamp))
        else try_cast(v as hugeint)
    end;

-- The ticks per unit if v is summed as exact ticks, and otherwise 0.
create or replace macro _slr_exact_ticks(v, take_log) as
    case when take_log then 0e0 else _slr_ticks_per_unit(v) end;

-- The nearest double to v's ticks, if they are exact; otherwise its value on the fitted scale.
create or replace macro _slr_leading_part(v, take_log, fitted) as
    case when fitted is null then null
        when _slr_exact_ticks(v, take_log) > 0e0 then _slr_to_ticks(v)::double else fitted end;

-- The ticks that the leading part lacks.
create or replace macro _slr_remainder(v, take_log) as
    case when _slr_exact_ticks(v, take_log) > 0e0
        then coalesce(_slr_to_ticks(v) - try_cast(_slr_to_ticks(v)::double as hugeint), 0)::double
        else 0e0
    end;

-- Whether a log or a conversion rounded the value on its way to a double.
create or replace macro _slr_is_rounded(v, take_log) as
    take_log or regexp_matches(typeof(v), '^(DECIMAL|INTERVAL|UHUGEINT)');

create or replace macro _slr_check_window(order_by, n_rows) as
    case when regexp_matches(typeof(order_by), '^(STRUCT.*|TUPLE.*)?VARCHAR')
            then error('order_by is text, which sorts alphabetically. Write column names without '
                || 'quotes; make text a date with strptime, a number or an ENUM')
        when not _slr_is_given(order_by) then error('order_by must be a column')
        when try_cast(n_rows as double) between 2e0 and 1e15 and try_cast(n_rows as double) % 1e0 = 0e0
            then true
        else error('n_rows must be an integer, 2 or more')
    end;

-- A row's position is the number of rows in its group up to its time, so that ties share one, and
-- its window is the last `span` positions. Blocks of `span` positions cut each window in two: a
-- head that begins the row's own block, and a tail that ends the previous block. Each is summed
-- about a base among its own rows, so an offset costs no digits. Nothing is subtracted from a sum,
-- so an outlier affects only the windows that hold it. A row with no time is a window of its own.
create or replace macro _slr_sum_windows(rows_name, span, log_x, log_y) as table
    with timed as (
        select group_key, n_nonpositive, extra['x'] as source_x, extra['y'] as source_y,
            case when typeof(cell) in ('DOUBLE', 'FLOAT') and isnan(try_cast(cell as double))
                then null else cell end as time,
            _slr_leading_part(extra['x'], log_x, x) as x,
            _slr_leading_part(extra['y'], log_y, y) as y
        from query_table(rows_name)
    ),
    ranked as (
        select *, time is null as lacks_time,
            row_number() over by_time as row_index, count(*) over by_time as position
        from timed
        window by_time as (partition by group_key, time is null order by time)
    ),
    -- With the window's size known, the sums can use ROWS frames, which are faster than RANGE.
    _slr_sized as materialized (
        select group_key, time, lacks_time, row_index, position, x, y, n_nonpositive,
            position // span as block,
            _slr_remainder(source_x, log_x) as x_remainder,
            _slr_remainder(source_y, log_y) as y_remainder,
            cast_to_type(null, source_x) as x_type, cast_to_type(null, source_y) as y_type,
            count(*) over (partition by group_key, lacks_time order by position
                range span - 1 preceding) as row_count
        from ranked
    ),
    blocks as (
        select group_key, lacks_time, block, min(row_index) as head_start,
            arg_min(x, row_index) as head_x, arg_min(y, row_index) as head_y,
            arg_max(x, row_index) as last_x, arg_max(y, row_index) as last_y
        from _slr_sized
        group by group_key, lacks_time, block
    ),
    bases as (
        select *, lag(last_x) over by_block as tail_x, lag(last_y) over by_block as tail_y
        from blocks
        window by_block as (partition by group_key, lacks_time order by block)
    ),
    shifted as (
        select r.*, b.* exclude (group_key, lacks_time, block),
            x - head_x + x_remainder as head_dx, y - head_y + y_remainder as head_dy,
            x - last_x + x_remainder as tail_dx, y - last_y + y_remainder as tail_dy,
            row_index - head_start as head_offset,
            row_index - position + row_count - 1 as tail_offset
        from _slr_sized as r
        join bases as b on r.group_key is not distinct from b.group_key
            and r.lacks_time = b.lacks_time and r.block = b.block
    )
    select group_key, time, head_x, head_y, tail_x, tail_y,
            _slr_exact_ticks(x_type, log_x) as x_ticks, _slr_is_rounded(x_type, log_x) as x_rounded,
            _slr_exact_ticks(y_type, log_y) as y_ticks, _slr_is_rounded(y_type, log_y) as y_rounded,
            case when lacks_time then 1 else row_count end as window_rows,
            case when log_y then count(n_nonpositive) over whole else 0 end as n_nonpositive,
            $window_sums
    from shifted
    window
        ordered as (partition by group_key, lacks_time order by row_index),
        whole as (ordered rows between tail_offset preceding and position - row_index following),
        head as (ordered rows between head_offset preceding and position - row_index following),
        tail as (ordered rows between tail_offset preceding and head_offset + 1 preceding);

-- Each window's result row.
create or replace macro _slr_fit_windows(windows_name, scale_tag) as table
    $window_fit;

-- One row for each row of the source, with the fit to its window.
create or replace macro slr_rolling(
    source, y, x, grp, order_by, n_rows, log := null, level := 0.95, intercept := true
) as table
    with _slr_rows as not materialized (
        from _slr_clean_rows(source, y, x, grp, order_by, log, 'classical', null, null, null,
            {x: x, y: y},
            _slr_check_window(order_by, n_rows) and _slr_check_level(level)
                and _slr_check_intercept(intercept))
    ),
    _slr_windows as not materialized (
        select *, _slr_parse_level(level) as level, _slr_parse_intercept(intercept) as has_intercept
        from _slr_sum_windows('_slr_rows', greatest(try_cast(n_rows as bigint), 2),
            _slr_is_logged(log, 'x'), _slr_is_logged(log, 'y'))
    )
    select group_key as grp, * exclude (group_key)
    from _slr_fit_windows('_slr_windows', _slr_scale_tag(log))
    order by group_key nulls first, time nulls first;
