-- Contrasts --------------------------------------------------------------------------------------

-- A sort key that ignores the case of text, and is null for other types.
create or replace macro _slr_lowercase(v) as case when typeof(v) = 'VARCHAR' then lower(v::varchar) end;

-- The test and confidence interval of each difference of two means.
create or replace macro _slr_test_differences(pairs_name) as table
    $contrast;

-- One row per value of grp and category other than the reference, which by default is the first
-- category in sort order; text sorts without regard to case.
create or replace macro slr_contrast(
    source, y, category, grp, reference := null, log := null, se := 'classical', weights := null,
    cluster := null, cluster2 := null, level := 0.95
) as table
    with _slr_rows as not materialized (
        from _slr_clean_rows(source, y, 0e0, grp, category, log, se, weights, cluster, cluster2, null,
            case when _slr_is_logged(log, 'x') then error('a contrast takes only log := ''y''')
                when not _slr_is_given(category) then error('category must be a column')
                else _slr_check_level(level) end)
    ),
    _slr_cells as materialized (from _slr_simple_cells('_slr_rows', level, true)),
    used as (select * from _slr_cells where n > 0),
    base as (
        select case
            when count(distinct cell) > 1000 then error('category has more than 1000 values')
            when reference is null then first(cell order by _slr_lowercase(cell), cell)
            when bool_or(try(cell = reference)) then min(cell) filter (try(cell = reference))
            else error('the reference ' || reference || ' is not among the categories')
        end as cell
        from used
    ),
    groups as (
        select group_key, sum(syy) as ss_within, count(*) filter (n > 0) as n_categories,
            slr_merge(struct_pack(n, n_dropped, n_nonpositive, weight, x_mean, y_mean, sxx, sxy, syy))
                as moments
        from _slr_cells
        group by group_key
    ),
    -- Each category is a fit of its own, in which x is 0 and the intercept is the mean.
    _slr_solutions as not materialized (from _slr_simple_solve('_slr_cells')),
    _slr_terms as not materialized (
        from _slr_simple_row_terms('_slr_rows', '_slr_cells', '_slr_solutions')
    ),
    _slr_clusters as materialized (from _slr_simple_cluster_terms('_slr_terms')),
    cross_meats as (
        select a.group_key, a.fit_key, sum(a.way_factor * a.influence_0 * b.influence_0) as cross_meat
        from _slr_clusters as a
        join _slr_clusters as b
            on a.group_key is not distinct from b.group_key and a.way = b.way
            and a.id is not distinct from b.id
        where b.fit_key = (select cell from base)
        group by a.group_key, a.fit_key
    ),
    _slr_categories as materialized (
        select u.*, m.cluster_count, m.any_leverage, m.squared_leverage, c.cross_meat,
            m.meat_0_0 / u.weight as variance,
            u.cell = (select cell from base) as is_reference
        from used as u
        left join _slr_simple_meats('_slr_terms', '_slr_clusters') as m
            on u.group_key is not distinct from m.group_key and u.cell = m.fit_key
        left join cross_meats as c on u.group_key is not distinct from c.group_key and u.cell = c.fit_key
    ),
    _slr_pairs as not materialized (
        select g.group_key, unnest(g.moments), g.n_categories, g.ss_within,
            _slr_parse_level(level) as level,
            se::varchar as se,
            coalesce(a.cluster_count, b.cluster_count) as cluster_count,
            coalesce(a.cluster_count, b.cluster_count) is not null as clustered,
            greatest(a.any_leverage, b.any_leverage, 0e0) as slope_leverage,
            coalesce(a.weight, 0e0) as category_weight,
            coalesce(b.weight, 0e0) as reference_weight,
            a.squared_leverage as category_squared_leverage,
            b.squared_leverage as reference_squared_leverage,
            a.variance as category_variance,
            a.y_mean - b.y_mean as mean_difference,
            a.variance + b.variance
                - 2e0 * coalesce(a.cross_meat / sqrt(a.weight) / sqrt(b.weight), 0e0) as variance,
            {
                cell: a.cell, mean: a.y_mean, reference_mean: b.y_mean, n: a.n, reference_n: b.n,
                n_dropped: g.moments['n_dropped'], has_means: g.moments['n_nonpositive'] = 0
            } as pair
        from groups as g
        left join (from _slr_categories where not is_reference) as a
            on g.group_key is not distinct from a.group_key
        left join (from _slr_categories where is_reference) as b
            on g.group_key is not distinct from b.group_key
    )
    select group_key as grp, pair['cell'] as category, (select cell from base) as reference,
        * exclude (group_key, pair, status),
        pair['n_dropped'] as n_dropped,
        case when pair['has_means'] then pair['mean'] end as mean,
        case when pair['has_means'] then pair['reference_mean'] end as reference_mean,
        coalesce(pair['n'], 0) as n,
        coalesce(pair['reference_n'], 0) as reference_n,
        case when pair['has_means'] and pair['n'] is not null and pair['reference_n'] is null
            then 'no_reference' else status end as status
    from _slr_test_differences('_slr_pairs')
    order by group_key nulls first, _slr_lowercase(pair['cell']), pair['cell'];
