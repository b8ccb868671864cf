"""The flags for shared effects, several outcomes, averages, windows and changed slopes."""

import datetime as dt
import io
import shlex

import numpy as np
import polars as pl
import pytest
from lakes import write_parquet
from polars.testing import assert_frame_equal
from references import PANEL, approx, fit_ols

import slopewise as sw
from slopewise.cli import main


@pytest.fixture
def sales():
    """Synthetic: 3 stores over 40 days. The slope of store 0 rises from 1 to 3 on day 20."""
    random, (day, store) = np.random.default_rng(0), np.divmod(np.arange(120), 3)
    x = random.normal(size=120)
    y = x * (1 + 2 * ((store == 0) & (day >= 20))) + random.normal(size=120) / 2
    dates = [dt.date(2026, 1, 1) + dt.timedelta(int(offset)) for offset in day]
    return pl.DataFrame(dict(store=store, day=dates, half=day // 20, x=x, y=y))


@pytest.fixture
def run_fit(tmp_path, monkeypatch, capsys, sales):
    monkeypatch.chdir(tmp_path)
    PANEL.write_parquet("panel.parquet")
    for (half,), rows in sales.group_by("half"):
        write_parquet(tmp_path / "sales" / f"half={half}" / "rows.parquet", rows.drop("half"))

    def run_fit(flags, *, as_text=False):
        status = main(["fit", *shlex.split(flags), *([] if as_text else ["--format", "csv"])])
        out, log = capsys.readouterr()
        return status, out if as_text or not out else pl.read_csv(io.StringIO(out)), log

    return run_fit


def test_shared_effects(run_fit):
    flags = "panel.parquet --y y --x x --by unit"
    assert run_fit(f"{flags} --shared-effects t")[1]["slope"].to_list() == approx(
        [0.9656231, 1.6003683, 1.0936157], 1e-7
    )
    assert "shared effects of t" in run_fit(f"{flags} --shared-effects t", as_text=True)[1]
    status, _, log = run_fit(f"{flags} --absorb t")
    assert status == 1 and "use --shared-effects t" in log


def test_several_outcomes(run_fit):
    _, table, _ = run_fit("panel.parquet --y y z --x x")
    assert table["outcome"].to_list() == ["y", "z"]
    assert table["slope"].to_list() == approx([fit_ols(PANEL, y).params[1] for y in "yz"])
    assert "outcome" in run_fit("panel.parquet --y y z --x x --by unit --pool", as_text=True)[1]


def test_pool(run_fit, sales):
    slopes = [fit_ols(rows).params[1] for rows in sales.partition_by("store")]
    row = run_fit("sales --y y --x x --by store --pool")[1].filter(term="slope")
    assert row.select("estimate", "se").row(0) == approx(
        (np.mean(slopes), np.std(slopes, ddof=1) / 3**0.5)
    )
    by_day = run_fit("sales --y y --x x --by day --pool --order-by day --lags 2")[1]
    assert_frame_equal(by_day, sw.fit(sales, "y", "x", "day").pool(order_by="day", lags=2))


def test_a_window_needs_a_state(run_fit, sales):
    flags = "sales --y y --x x --order-by day --window 10d"
    assert run_fit(f"{flags} --state state")[1]["slope"][0] == approx(
        fit_ols(sales.tail(30)).params[1]
    )
    assert "read 0 of 2 files" in run_fit(f"{flags} --state state")[2]
    assert "--window applies only to --state" in run_fit(flags)[2]


def test_a_changed_slope_sets_the_exit_status(run_fit):
    flags = "sales --y y --x x --by store half --compare-within store"
    status, table, log = run_fit(flags)
    assert status == 0 and (table["p_adjusted"] < 0.05).to_list() == [True, False, False]
    assert "differ in 1 of 3 tests" in log
    assert run_fit(f"{flags} --fail-on-change", as_text=True)[0] == 3
    assert run_fit(f"{flags} --fail-on-change --where 'store > 0'")[0] == 0


def test_the_log_counts_only_the_files_that_were_read(run_fit):
    assert "read 1 file from" in run_fit("sales --y y --x x --where 'half = 1'")[2]
