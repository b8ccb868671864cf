-- Student's t ------------------------------------------------------------------------------------
-- With q = t² / df and b = (df + 1) / 2, the two-sided p-value is Euler's integral
--
--     p = (1 + q)^(-df/2) sqrt(q (1 + q)) / pi * integral of (1 - u)^(b-1) / (sqrt(u) (q + u)) du
--
-- over 0 < u < 1. Putting 1 - u = exp(-r² / b) makes the integrand a bell curve in r, on which the
-- midpoint rule converges geometrically once the pole at u = -q is allowed for. Ten points,
-- h = $t_spacing apart, give 2e-10 for every t and every df >= 1. All terms are positive, so nothing cancels.

-- 1 / sqrt(u) at the ten points, whose r² are listed. Lists are written as text, which the planner
-- copies as one value.
create or replace macro _slr_t_nodes(df) as
    list_transform(
        '$t_squares'::double[],
        lambda _r: sqrt(0.5e0 + 0.5e0 / tanh(_r / (df + 1e0))));

-- 4 h r exp(-r²) / pi at the same points.
create or replace macro _slr_t_weights() as
    '$t_weights'::double[];

-- ln(1 + q) / 2, kept exact for a small q.
create or replace macro _slr_half_log(q) as asinh(q / sqrt(4e0 + 4e0 * q));

-- The p-value: the midpoint rule, plus the pole's residue while the pole is near.
create or replace macro _slr_t_tail(q, df, nodes) as
    case when q >= 0e0 then
        exp(-df * _slr_half_log(q)) * (sqrt(q) * sqrt(1e0 + q) / (df + 1e0) * list_dot_product(
            _slr_t_weights(), list_transform(nodes, lambda _c: _c / (q + 1e0 / (_c * _c)))))
        + case when pow(1e0 + q, df + 1e0) < 1e31
            then 2e0 / (1e0 + exp(2e0 * pi() / $t_spacing * sqrt((df + 1e0) * _slr_half_log(q))))
            else 0e0
        end
    end;

-- Null below 1. Beyond 1e15, t is normal to all the digits that are kept.
create or replace macro _slr_df(df) as
    case when df::double between 1e0 and 1e100 then least(df::double, 1e15) end;

-- The two-sided p-value of t with df degrees of freedom. Null unless df >= 1 and t is a number.
-- Beyond 1e150, where t² would overflow, p falls as a plain power of t.
create or replace macro slr_t_p(t, df) as
    list_transform(list_transform(
        list_filter(
            [{t: abs(t::double), df: _slr_df(df)}],
            lambda _s: _s['t'] <= 'inf'::double and _s['df'] is not null),
        lambda _s: {
            q: pow(least(_s['t'], 1e150), 2e0) / _s['df'],
            df: _s['df'],
            nodes: _slr_t_nodes(_s['df']),
            tail_scale: pow(1e150 / greatest(_s['t'], 1e150), _s['df'])
        }
    ), lambda _s: _slr_t_tail(_s['q'], _s['df'], _s['nodes']) * _s['tail_scale'])[1];

create or replace macro _slr_check_level(level) as
    _slr_require(try_cast(level as double) > 0e0 and try_cast(level as double) < 1e0,
        'level must lie between 0 and 1, such as 0.95');

create or replace macro _slr_parse_level(level) as
    case when _slr_check_level(level) then try_cast(level as double) end;

-- The square of the normal critical value to 3 digits, by Winitzki's approximation of the inverse
-- error function.
create or replace macro _slr_z_squared(level) as
    greatest(1.57e0 * pow(level, 2e0),
        sqrt(pow(4.9439e0 - ln(greatest(1e0 - pow(level, 2e0), 1e-17)), 2e0) + 50.57943504e0)
            - ln(greatest(1e0 - pow(level, 2e0), 1e-17)) - 8.6615e0);

-- The critical value at any level. The initial q is z² widened for df as in Hill's expansion, with
-- the last constants fitted to the smallest df. One fourth-order Householder step on ln p as a
-- function of ln t then gives 8 digits or more: `decay` is minus the slope of that function, and
-- `density_decay` that of ln(t f(t)), where f is the density.
create or replace macro _slr_t_quantile(level, df) as
    list_transform(list_transform(list_transform(list_transform(
        list_filter([{level: level, df: df, zz: _slr_z_squared(level)}], lambda _t: _t['df'] >= 1e0),
    lambda _t: struct_update(_t,
        nodes := _slr_t_nodes(_t['df']),
        q := greatest(_t['zz'] / _t['df'], exp(_t['zz'] / (
            _t['df'] - 0.5e0 + (_t['zz'] + 3.2e0) / (24e0 * _t['df'] - 2.1e0 + 1.7e0 * _t['zz'])
        )) - 1e0 - 1e-15)
    )),
    lambda _t: struct_update(_t, p := _slr_t_tail(_t['q'], _t['df'], _t['nodes']))),
    lambda _t: {
        q: _t['q'],
        t: sqrt(_t['q'] * _t['df']),
        error: ln(_t['p'] / (1e0 - _t['level'])),
        decay: exp(-_t['df'] * _slr_half_log(_t['q'])) / sqrt(1e0 + 1e0 / _t['q'])
            * list_dot_product(_slr_t_weights(), _t['nodes']) / (1e0 + 1e0 / _t['df']) / _t['p'],
        density_decay: (_t['df'] + 1e0) / (1e0 + 1e0 / _t['q']) - 1e0
    }),
    lambda _t: _t['t'] * exp(_t['error'] / (_t['decay'] + _t['error'] * (
        (_t['decay'] - _t['density_decay']) / 2e0 - _t['error'] / _t['decay'] / 12e0 * (
            pow(_t['density_decay'], 2e0) - pow(_t['decay'], 2e0)
            + 4e0 * (_t['density_decay'] + 1e0) / (1e0 + _t['q'])))))
    )[1];

-- The critical value, or null unless df >= 1. At the default level, a minimax rational function of
-- df gives it to 2e-11 in a small part of the time.
create or replace macro _slr_t_critical(level, df) as
    case when level = 0.95e0 then list_transform([df::double], lambda _d: case when _d >= 1e0 then
        (((((((1.95996398451742e0 * _d + 2.79309431190612e0) * _d + 15.0501530713022e0) * _d
            + 2.04419074355467e0) * _d + 18.6839663855944e0) * _d + 3.83633487395019e0) * _d
            + 5.47873091510605e0) * _d + 2.3954080930093e0)
        / (((((((_d + 0.214709593555671e0) * _d + 5.97883738697387e0) * _d - 7.80684088193185e0) * _d
            + 9.28115903640506e0) * _d - 6.37992506283334e0) * _d + 2.08825122298085e0) * _d
            - 0.26466913231248e0) end)[1]
        else _slr_t_quantile(level, df::double)
    end;

-- The critical value: the t for which slr_t_p(t, df) = 1 - level. Null unless df >= 1.
create or replace macro slr_t_crit(level, df) as
    list_transform([{level: _slr_parse_level(level), df: _slr_df(df)}],
        lambda _s: _slr_t_critical(_s['level'], _s['df']))[1];
