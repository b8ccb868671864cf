-- $title

-- The moments of each cell, summed about its means in a second pass. Unless any_controls is true,
-- the planner drops the sums of the controls.
create or replace macro _slr_${model}_two_pass_cells(rows_name, any_controls) as table
    with _slr_means as materialized (
        select group_key, cell,
            count(y) as n,
            count(*) - count(y) as n_dropped,
            case when count(n_negative) > 0 then error('weights has a negative value')
                else count(n_nonpositive) end as n_nonpositive,
            $cell_flags,
            $bases
        from query_table(rows_name)
        group by group_key, cell
    ),
    deviations as (
        select r.group_key, r.cell, r.w,
            $deviations_from_bases
        from query_table(rows_name) as r
        join _slr_as_build_side('_slr_means') as m
            on r.group_key is not distinct from m.group_key and r.cell is not distinct from m.cell
    ),
    sums as (
        select group_key, cell,
            $raw_sums
        from deviations
        group by group_key, cell
    )
    select m.*, weight,
            $moments
    from _slr_means as m
    join sums as s
        on m.group_key is not distinct from s.group_key and m.cell is not distinct from s.cell;

-- The least-squares solution of each fit, from its moments, with bounds on its rounding error.
create or replace macro _slr_${model}_solve(groups_name) as table
    $solve;

-- Each row's residual and leverage, and its terms of the HC meat and of its cluster's sums.
create or replace macro _slr_${model}_row_terms(rows_name, cells_name, solutions_name) as table
    with projections as (
        select c.group_key, c.cell, s.fit_key, has_coef, c.absorbed and c.n = 1 as is_singleton,
            if(s.has_intercept, sqrt(_slr_divide(1e0, c.weight)), 0e0) as root_bread_0,
            $centers,
            $projection
        from query_table(cells_name) as c
        join query_table(solutions_name) as s
            on c.group_key is not distinct from s.group_key and s.fit_key = $fit_key
    ),
    deviations as (
        select r.*, p.* exclude (group_key, cell),
            $deviations
        from query_table(rows_name) as r
        join _slr_as_build_side('projections') as p
            on r.group_key is not distinct from p.group_key and r.cell is not distinct from p.cell
    )
    $row_terms;

-- Each cluster's influence function and its terms of the meat; singletons are left out. Two ways
-- of clustering give V(a) + V(b) - V(a and b). Each way is scaled by G / (G - 1) for its G
-- clusters; under CR3 or with fixed effects all take the smallest G.
create or replace macro _slr_${model}_cluster_terms(terms_name) as table
    with intersections as (
        select group_key, fit_key, cell, absorbed, is_cr3, two_way, cluster_a, cluster_b,
            sum(columns('^(score|hat)_'))
        from query_table(terms_name)
        where clustered and residual is not null and not is_singleton
        group by group_key, fit_key, cell, absorbed, is_cr3, two_way, cluster_a, cluster_b
    ),
    ways as (
        select group_key, fit_key, cell, absorbed, is_cr3, way,
            {a: case when way <> 2 then cluster_a end, b: case when way <> 1 then cluster_b end} as id,
            sum(columns('^(score|hat)_'))
        from intersections, range(1, 4) as all_ways(way)
        where way = 1 or two_way
        group by group_key, fit_key, cell, absorbed, is_cr3, way, id
    ),
    clusters as (
        select group_key, fit_key, absorbed, is_cr3, way, id,
            count(distinct id) over (partition by group_key, way) as way_count,
            $cell_terms
        from ways
        group by group_key, fit_key, absorbed, is_cr3, way, id
    ),
    weighted_clusters as (
        select *, if(way = 3, -1e0, 1e0) * $cluster_correction as way_factor
        from (
            select *, if(absorbed or is_cr3, min(way_count) over (partition by group_key), way_count)
                as cluster_count
            from clusters
        )
    )
    $cluster_terms;

-- The meat of each fit, summed over its rows or its clusters. Empty for classical standard errors.
create or replace macro _slr_${model}_meats(terms_name, clusters_name) as table
    select group_key, fit_key, max(columns('_leverage$$')), sum(columns('^meat_')),
        sum(any_leverage * any_leverage) as squared_leverage
    from query_table(terms_name)
    where is_hc and residual is not null
    group by group_key, fit_key
    union all by name
    select group_key, fit_key, min(cluster_count) as cluster_count, max(columns('_leverage$$')),
        sum(columns('^(meat|unidentified)_'))
    from query_table(clusters_name)
    group by group_key, fit_key;

-- The result row of each group, from its solution and its meat.
create or replace macro _slr_${model}_results(solutions_name, meats_name, se_in, scale_tag) as table
    with joined as (
        select s.*, se_in::varchar as se, cluster_count is not null as clustered,
            ifnull(columns('^(meat|unidentified)_|_leverage$$|^cluster_count$$'), 0)
        from query_table(solutions_name) as s
        left join query_table(meats_name) as m on s.group_key is not distinct from m.group_key
    )
    $finish;
