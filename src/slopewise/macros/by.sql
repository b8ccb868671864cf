-- slr_by and slr_augment -------------------------------------------------------------------------

-- The moments of each cell. DuckDB has no weighted variance, so weights take two passes.
create or replace macro _slr_simple_cells(rows_name, level_in, intercept_in) as table
    with _slr_weighted_rows as not materialized (from query_table(rows_name) where weighted),
    cells as (
        select group_key, cell, false as absorbed, unnest(moments)
        from (
            select group_key, cell, _slr_moments(y, x, count(n_nonpositive)) as moments
            from query_table(rows_name)
            where not weighted
            group by group_key, cell
        )
        union all by name
        from _slr_simple_two_pass_cells('_slr_weighted_rows', false)
    )
    select *, cell as fit_key,
        _slr_parse_level(level_in) as level, _slr_parse_intercept(intercept_in) as has_intercept
    from cells;

create or replace macro _slr_controlled_by(
    source, y, x, grp, controls, absorb, log, se, weights, cluster, cluster2, level, intercept,
    any_controls
) as table
    with _slr_rows as not materialized (
        from _slr_controlled_rows(source, y, x, grp, controls, absorb, log, se, weights, cluster,
            cluster2, level, intercept, null)
    ),
    _slr_cells as materialized (from _slr_controlled_two_pass_cells('_slr_rows', any_controls)),
    _slr_groups as not materialized (from _slr_pool_cells('_slr_cells', level, intercept)),
    _slr_solutions as materialized (from _slr_controlled_solve('_slr_groups')),
    _slr_terms as not materialized (
        from _slr_controlled_row_terms('_slr_rows', '_slr_cells', '_slr_solutions')
    ),
    _slr_clusters as not materialized (from _slr_controlled_cluster_terms('_slr_terms')),
    _slr_meats as not materialized (from _slr_controlled_meats('_slr_terms', '_slr_clusters'))
    select group_key as grp, * exclude (group_key)
    from _slr_controlled_results('_slr_solutions', '_slr_meats', se, _slr_scale_tag(log))
    order by group_key nulls first;

-- One row per value of grp. Naming controls or absorb selects the second or third overload, so
-- that a simple regression never plans their steps.
create or replace macro slr_by
(
    source, y, x, grp, log := null, se := 'classical', weights := null, cluster := null,
    cluster2 := null, level := 0.95, intercept := true
) as table (
    with _slr_rows as not materialized (
        from _slr_clean_rows(source, y, x, grp, true, log, se, weights, cluster, cluster2, null,
            _slr_check_level(level) and _slr_check_intercept(intercept))
    ),
    _slr_cells as materialized (from _slr_simple_cells('_slr_rows', level, intercept)),
    _slr_solutions as materialized (from _slr_simple_solve('_slr_cells')),
    _slr_terms as not materialized (
        from _slr_simple_row_terms('_slr_rows', '_slr_cells', '_slr_solutions')
    ),
    _slr_clusters as not materialized (from _slr_simple_cluster_terms('_slr_terms')),
    _slr_meats as not materialized (from _slr_simple_meats('_slr_terms', '_slr_clusters'))
    select group_key as grp, * exclude (group_key)
    from _slr_simple_results('_slr_solutions', '_slr_meats', se, _slr_scale_tag(log))
    order by group_key nulls first
), (
    source, y, x, grp, controls, absorb := null, log := null, se := 'classical', weights := null,
    cluster := null, cluster2 := null, level := 0.95, intercept := true
) as table (
    from _slr_controlled_by(source, y, x, grp, controls, absorb,
        log, se, weights, cluster, cluster2, level, intercept, any_controls := true)
), (
    source, y, x, grp, absorb, log := null, se := 'classical', weights := null,
    cluster := null, cluster2 := null, level := 0.95, intercept := true
) as table (
    from _slr_controlled_by(source, y, x, grp, null, absorb,
        log, se, weights, cluster, cluster2, level, intercept, any_controls := false)
);

create or replace macro _slr_augment(
    source, y_in, x_in, grp, controls, absorb, log, weights, intercept, any_controls
) as table
    with _slr_rows as not materialized (
        from _slr_controlled_rows(source, y_in, x_in, grp, controls, absorb, log, 'classical', weights,
            null, null, 0.95, intercept, null)
    ),
    _slr_cells as materialized (from _slr_controlled_two_pass_cells('_slr_rows', any_controls)),
    _slr_groups as not materialized (from _slr_pool_cells('_slr_cells', 0.95, intercept)),
    _slr_solutions as not materialized (from _slr_controlled_solve('_slr_groups')),
    _slr_packed as not materialized (
        select *, struct_pack(*columns(*)) as _slr_row from query_table(source)
    ),
    _slr_numbered as not materialized (
        select * replace ({index: row_number() over (), outcome: y, fields: source_row} as source_row)
        from _slr_controlled_rows('_slr_packed', y_in, x_in, grp, controls, absorb, log, 'classical',
            weights, null, null, 0.95, intercept, _slr_row)
    )
    select unnest(source_row['fields']),
        case when has_coef then source_row['outcome'] - residual end as fitted,
        case when has_coef then residual end as residual
    from _slr_controlled_row_terms('_slr_numbered', '_slr_cells', '_slr_solutions')
    order by source_row['index'];

-- Each row of the source, in order, with its fitted value and residual on the fitted scale. They
-- are null in a dropped row and in a group without a slope.
create or replace macro slr_augment
(source, y, x, grp, absorb := null, log := null, weights := null, intercept := true) as table (
    from _slr_augment(source, y, x, grp, null, absorb, log, weights, intercept, any_controls := false)
), (
    source, y, x, grp, controls, absorb := null, log := null, weights := null, intercept := true
) as table (
    from _slr_augment(source, y, x, grp, controls, absorb, log, weights, intercept, any_controls := true)
);
