-- Rows -------------------------------------------------------------------------------------------
-- These serve the table macros. Each option becomes a filter on a constant, so the planner drops
-- the passes that it does not need. Arguments shadow columns, so no column inside is named like an
-- argument. A cell is the rows of a group that share an intercept.

-- A pattern for text whose brackets are balanced.
create or replace macro _slr_balanced_pattern() as repeat('(?:[^()]|\(', 12) || repeat('\))*', 12);

-- True, or an error if v is text in quotes, or a list or struct that holds some, since that would
-- put all rows in one group. alias() gives the expression as text.
create or replace macro _slr_check_column(v) as
    case when regexp_matches(typeof(v), 'VARCHAR') and regexp_matches(alias(v),
            '^(''([^'']|'''')*''$$|(list_value|array_value|struct_pack|"row")\('
            || '(' || _slr_balanced_pattern() || ', )?(CAST\()?'')')
        then error(alias(v) || ' is text, not a column; write names without single quotes')
        else true
    end;

-- The same for an option that takes one column, and not a list or struct of several.
create or replace macro _slr_check_single_column(v, name, advice) as
    case when regexp_matches(typeof(v), '^(STRUCT|TUPLE)|\]$$')
        then error(name || ' takes one column; ' || advice)
        else _slr_check_column(v)
    end;

create or replace macro _slr_is_given(v) as typeof(v) <> '"NULL"';

-- Whether a label can be used: not null, NaN or infinite. True for an option that is not given.
create or replace macro _slr_is_present(v) as
    case when typeof(v) in ('DOUBLE', 'FLOAT') then coalesce(isfinite(try_cast(v as double)), false)
        else v is not null or typeof(v) = '"NULL"'
    end;

-- A table that is joined to the rows. DuckDB holds in memory the side of a join that it expects to
-- be smaller, and it may expect more groups than rows; a list of them counts as one row.
create or replace macro _slr_as_build_side(name) as table
    select unnest(table_row) from (
        select unnest(list(_slr_row)) as table_row from query_table(name) as _slr_row
    );

-- The rows on the fitted scale, under fixed names: x, y and w are null in a dropped row. The caller
-- may pass an `extra` column through, and adds checks of its own.
create or replace macro _slr_clean_rows(
    source, y_in, x_in, grp, category, log, se_in, weights, cluster, cluster2, extra_in, checks
) as table
    with renamed as (
        select
            grp as group_key,
            category as cell,
            extra_in as extra,
            cluster as cluster_a,
            cluster2 as cluster_b,
            _slr_to_double(y_in) as raw_y,
            _slr_to_double(x_in) as raw_x,
            case when _slr_is_given(weights) then _slr_to_double(weights) else 1e0 end as raw_w,
            _slr_is_logged(log, 'x') as log_x,
            _slr_is_logged(log, 'y') as log_y,
            se_in::varchar as se,
            _slr_is_given(weights) as weighted,
            _slr_is_given(cluster) as clustered,
            _slr_is_given(cluster2) as two_way,
            _slr_is_present(category) and _slr_is_present(cluster) and _slr_is_present(cluster2)
                as has_labels
        from query_table(source)
        where _slr_check_numeric(y_in) and _slr_check_numeric(x_in) and _slr_check_numeric(weights)
            and _slr_check_column(grp) and _slr_check_column(category) and _slr_check_log(log)
            and checks
            and _slr_check_single_column(cluster, 'cluster', 'for two-way clustering add cluster2 := b')
            and _slr_check_single_column(cluster2, 'cluster2', 'clustering has at most two ways')
            and case
                when not coalesce(regexp_full_match(se_in::varchar, 'classical|cr[13]|hc[0-3]'), false)
                    then error('se must be one of classical, cr1, cr3, hc0, hc1, hc2, hc3')
                when _slr_is_given(cluster) and se_in::varchar in ('hc0', 'hc2', 'hc3')
                    then error('cluster cannot go with se := ' || se_in || '; use cr3 or cr1')
                when _slr_is_given(cluster2) and not _slr_is_given(cluster)
                    then error('cluster2 needs cluster')
                when starts_with(se_in::varchar, 'cr') and not _slr_is_given(cluster)
                    then error('se := ' || se_in || ' needs cluster')
                else true
            end
    )
    select group_key, cell, extra, cluster_a, cluster_b, se, weighted, clustered, two_way,
            se <> 'classical' and not clustered as is_hc,
            se in ('classical', 'cr3') as is_cr3,
            false as absorbed,
            $clean_row
    from renamed
    -- An argument with COLUMNS() expands to several columns, which DuckDB names raw_y, raw_y_1, ...
    where _slr_require(not ends_with(alias(columns(*)), '_1'),
        'COLUMNS() matches several columns in an argument that takes one. For grp or controls '
        || 'write struct_pack(*columns(...)); for y or x use slr_fit(columns(...), x)');
