-- Inputs -----------------------------------------------------------------------------------------

-- Any number as a DOUBLE, and any date, timestamp or interval as days. The planner keeps only the
-- branch for the column's type. Naive times never pass through a time zone.
create or replace macro _slr_to_double(v) as
    case typeof(v)
        when 'TIMESTAMP WITH TIME ZONE' then epoch(try_cast(v as timestamptz)) / 864e2
        when 'TIMESTAMP_NS' then epoch_ns(try_cast(v as timestamp_ns)) / 864e11
        when 'INTERVAL' then epoch(try_cast(v as interval)) / 864e2
        else case when typeof(v) = 'DATE' or starts_with(typeof(v), 'TIMESTAMP')
            then epoch(try_cast(v as timestamp)) / 864e2
            else try_cast(v as double)
        end
    end;

create or replace macro _slr_is_numeric_type(name) as
    regexp_full_match(name, 'U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DOUBLE|FLOAT|DECIMAL[(0-9,)]+|'
        || 'BOOLEAN|"NULL"|DATE|TIMESTAMP[A-Z_ ]*|INTERVAL');

create or replace macro _slr_check_numeric(v) as
    _slr_require(_slr_is_numeric_type(typeof(v)),
        alias(v) || ' is ' || typeof(v) || ', not a number, date or time. '
        || 'Write column names without quotes; to compare categories use slr_contrast');

create or replace macro _slr_check_log(log) as
    _slr_require(log is null or log::varchar in ('y', 'x', 'both'),
        'log must be ''y'', ''x'' or ''both''');

create or replace macro _slr_is_logged(log, axis) as coalesce(log::varchar in (axis, 'both'), false);

-- The result row has no column for the log option, so the type of `status` records it: appending
-- this empty string gives it the collation NFC after a log fit. NFC changes no comparison of ASCII
-- text, and survives subqueries, unions, views and tables.
create or replace macro _slr_scale_tag(log) as
    {linear: '', logged: '' collate nfc}[case when log is null then 'linear' else 'logged' end];

-- Only under NFC does é equal e followed by a combining accent.
create or replace macro _slr_has_log_tag(status) as
    cast_to_type('é', status) = 'e' || chr(769);

create or replace macro _slr_check_intercept(intercept) as
    _slr_require(intercept::varchar in ('true', 'false', '1', '0'), 'intercept must be true or false');

create or replace macro _slr_parse_intercept(intercept) as
    case when _slr_check_intercept(intercept) then try_cast(intercept as boolean) end;

create or replace macro _slr_is_usable(v, positive) as
    $is_usable;

-- The value as it is fitted, or null. The product lets the planner share one result between the
-- aggregates, which it does not do for a bare CASE.
create or replace macro _slr_to_fitted_scale(v, take_log, positive) as
    1e0 * case when _slr_is_usable(v, positive)
        then $fitted_scale
    end;
