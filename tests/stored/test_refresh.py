"""`refresh` gives the full fit, reads only what changed, and leaves a valid state."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import numpy as np
import polars as pl
import pytest
from lakes import B, assert_fits, make_sales, write_parquet
from polars.testing import assert_frame_equal

import slopewise as sw
from slopewise.stored import refresh as refreshing
from slopewise.stored.reader import BatchReader


@pytest.fixture
def lake(tmp_path):
    for seed in range(4):
        write_parquet(tmp_path / "lake" / f"day={seed}" / "a.parquet", make_sales(seed))
    return tmp_path / "lake"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.parquet"


@pytest.fixture
def read_paths(monkeypatch):
    """The files whose rows are read."""
    paths, read_batch, read_all = [], BatchReader.read_batch, BatchReader.read_all_files

    def record_batch(reader, batch, types):
        paths.extend(batch)
        return read_batch(reader, batch, types)

    def record_all(reader):
        paths.extend(reader.files.file_versions)
        return read_all(reader)

    monkeypatch.setattr(BatchReader, "read_batch", record_batch)
    monkeypatch.setattr(BatchReader, "read_all_files", record_all)
    return paths


def read_lake(lake):
    return pl.concat(pl.read_parquet(path) for path in sorted(lake.rglob("*.parquet")))


def assert_current(state, lake):
    assert_fits(sw.refresh(state, lake, "y", "x", "g").table, read_lake(lake))


@pytest.mark.parametrize("max_unmerged_rows", [5, 1_000])
def test_random_file_changes(lake, state, read_paths, monkeypatch, max_unmerged_rows):
    monkeypatch.setattr(refreshing, "_MAX_UNMERGED_ROWS", max_unmerged_rows)
    rng = np.random.default_rng(max_unmerged_rows)
    assert_current(state, lake)
    for night in range(15):
        read_paths.clear()
        written = {lake / f"day={day}" / "a.parquet" for day in rng.integers(0, 8, night % 3)}
        for path in written:
            write_parquet(path, make_sales(night, groups=rng.choice(list("abcdefgh"), 3)))
        if night % 2 and len(others := sorted(set(lake.rglob("*.parquet")) - written)) > 1:
            others[rng.integers(len(others))].unlink()
        assert_current(state, lake)
        assert sorted(read_paths) == sorted(map(str, written))
    assert len(list(state.parent.glob(".*.parts/*"))) <= len(list(lake.rglob("*.parquet")))
    assert_fits(sw.load(state).fit().table, read_lake(lake))


def test_a_rewrite_that_keeps_size_and_mtime(tmp_path, state):
    (lake := tmp_path / "lake").mkdir()
    for seed in (1, 2):
        make_sales(seed).write_parquet(
            lake / "a.parquet", compression="uncompressed", statistics=False
        )
        os.utime(lake / "a.parquet", (1e9, 1e9))
        assert_current(state, lake)


def test_removing_a_huge_outlier_keeps_precision(lake, state):
    outlier = write_parquet(
        lake / "day=9" / "a.parquet", make_sales(9).with_columns(pl.col("x", "y") * 1e30)
    )
    sw.refresh(state, lake, "y", "x", "g")
    outlier.unlink()
    assert_current(state, lake)


@pytest.mark.parametrize(
    "corrupt", [shutil.rmtree, lambda f: [p.write_text("") for p in f.iterdir()]]
)
def test_the_parts_are_only_a_cache(lake, state, corrupt):
    assert_current(state, lake)
    corrupt(state.with_name(".state.parquet.parts"))
    shutil.rmtree(lake / "day=2")
    assert_current(state, lake)


@pytest.mark.parametrize(
    ("rows", "status", "slope", "se"),
    [
        (B.with_columns(x=17 * 10**17 + 100 * pl.col("x")), "ok", 0.006, 0.002828427125),
        (
            B.with_columns(y=pl.col("y") / 2**30 + pl.col("x")),
            "ok",
            1 + 0.6 / 2**30,
            0.08**0.5 / 2**30,
        ),
        (B.with_columns(y=0.1 * pl.col("x") + 0.7), "perfect_fit", 0.1, None),
        (B.with_columns(x=0.1), "constant_x", None, None),
        (B.with_columns(y=7e13 + 1), "constant_y", 0, None),
    ],
)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_ill_conditioned_groups(tmp_path, state, rows, status, slope, se, size):
    extra = write_parquet(
        tmp_path / "lake" / "extra.parquet", rows.reverse().with_columns(pl.col("y") * 3)
    )
    for number, part in enumerate(rows.iter_slices(size)):
        write_parquet(tmp_path / "lake" / f"{number}.parquet", part)
        sw.refresh(state, tmp_path / "lake", "y", "x")
    extra.unlink()
    row = sw.refresh(state, tmp_path / "lake", "y", "x").table.row(0, named=True)
    assert row["status"] == status
    for actual, expected in [(row["slope"], slope), (row["slope_se"], se)]:
        assert actual == (expected and pytest.approx(expected, rel=1e-6, abs=0))


def test_a_new_partition_may_turn_the_keys_into_text(lake, state):
    sw.refresh(state, lake, "y", "x", "day")
    write_parquet(lake / "day=007" / "a.parquet", make_sales(7))
    assert sw.refresh(state, lake, "y", "x", "day").table["day"].to_list()[:2] == ["0", "007"]
    shutil.rmtree(lake / "day=007")
    assert sw.refresh(state, lake, "y", "x", "day").table["day"].to_list() == [0, 1, 2, 3]


def test_csv_files_are_typed_as_a_full_fit_types_them(tmp_path, state):
    (lake := tmp_path / "lake").mkdir()

    def keys():
        return sw.refresh(state, lake, "y", None, "g").table["g"].to_list()

    (lake / "a.csv").write_text("g,y\n7,1\n")
    assert keys() == [7]
    (lake / "b.csv").write_text("g,y\n007,1\n")
    assert keys() == ["007", "7"]
    (lake / "b.csv").unlink()
    assert keys() == [7]


@pytest.mark.parametrize("unusual", [1.5, None])
def test_a_float_key_does_not_merge_long_integers(tmp_path, state, unusual):
    lake, keys = tmp_path / "lake", [2**60, 2**60 + 1, 2**60 + 2]
    write_parquet(lake / "a.parquet", rows := make_sales(1, groups=keys))
    sw.refresh(state, lake, "y", "x", "g")
    path = write_parquet(
        lake / "b.parquet", make_sales(2).with_columns(g=pl.lit(unusual, pl.Float64))
    )
    with pytest.raises(sw.SlopewiseError, match="cannot hold"):
        sw.refresh(state, lake, "y", "x", "g")
    path.unlink()
    assert_fits(sw.refresh(state, lake, "y", "x", "g").table, rows)


def test_an_empty_file_does_not_keep_a_type(tmp_path, state):
    lake, rows = tmp_path / "lake", make_sales(1, groups=[1, 2])
    write_parquet(lake / "a.parquet", rows)
    floats = write_parquet(lake / "b.parquet", rows.cast({"g": pl.Float64}))
    write_parquet(lake / "c.parquet", pl.read_parquet(floats).clear())
    assert sw.refresh(state, lake, "y", "x", "g").table["g"].dtype == pl.Float64
    floats.unlink()
    assert_frame_equal(
        sw.refresh(state, lake, "y", "x", "g").table, sw.fit(lake, "y", "x", "g").table
    )


def test_a_narrower_file_does_not_cause_a_full_read(lake, state, read_paths):
    assert_current(state, lake)
    read_paths.clear()
    path = write_parquet(lake / "day=9" / "a.parquet", rows := make_sales(9).cast({"x": pl.Int32}))
    fit = sw.refresh(state, lake, "y", "x", "g")
    assert read_paths == [str(path)]
    assert_fits(fit.table, pl.concat([*map(make_sales, range(4)), rows], how="vertical_relaxed"))


@pytest.mark.parametrize("missing_part_count", [0, 1, 2])
def test_removing_a_file_with_its_own_clusters(lake, state, missing_part_count, monkeypatch):
    monkeypatch.setattr(refreshing, "_ROWS_PER_BATCH", 1)
    write_parquet(lake / "day=1" / "b.parquet", make_sales(7))
    sw.refresh(state, lake, "y", "x", "g", cluster="day")
    files = json.loads(pl.read_parquet_metadata(state)["slopewise"])["refresh"]["files"]
    for name in ["b.parquet", "a.parquet"][:missing_part_count]:
        (state.parent / ".state.parquet.parts" / files[str(lake / "day=1" / name)][1]).unlink()
    (lake / "day=1" / "a.parquet").unlink()
    actual, expected = (
        fit(lake, "y", "x", "g", cluster="day") for fit in (partial(sw.refresh, state), sw.fit)
    )
    assert_frame_equal(actual.table, expected.table, rel_tol=1e-9, abs_tol=0)


def test_filters(lake, state, read_paths):
    (lake / "day=0" / "a.parquet").write_text("junk, in a file that is pruned")
    for _ in range(2):
        read_paths.clear()
        fit = sw.refresh(state, lake, "y", "x", "g", where="day in (1, 2) and x > 8")
        assert_fits(fit.table, pl.concat([make_sales(1), make_sales(2)]).filter(pl.col("x") > 8))
    assert not read_paths


def test_a_long_list_that_changes_in_the_middle(lake, state):
    for day in (1, 2):
        days = [*range(100, 150), day, *range(200, 250)]
        fit = sw.refresh(state, lake, "y", "x", "g", where=pl.col("day").is_in(days))
        assert_fits(fit.table, make_sales(day))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(log="y"), "another model: log=None, not 'y'"),
        (dict(by="day"), r"another model: by=\['g'\]"),
        (dict(where="x > 1"), "another model: where=None"),
        (dict(se="hc3"), "se='hc3' cannot be served"),
        (dict(cluster="day"), r"another model: cluster=\[\]"),
        (dict(absorb="day"), r"another model: absorb=\[\]"),
        (dict(controls="day"), r"another model: controls=\[\]"),
        (dict(cluster=["day", "g"]), "two columns cannot be served"),
        (dict(se="hac", order_by="day"), "se='hac' cannot be served"),
        (dict(se="ar1", order_by="day"), "se='ar1' cannot be served"),
    ],
)
def test_errors_leave_the_state_unchanged(lake, state, options, message):
    assert_current(state, lake)
    before = state.read_bytes()
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.refresh(state, lake, "y", "x", **{"by": "g", **options})
    assert state.read_bytes() == before


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pl.col("x") - pl.col("x").mean(), "depends on other rows"),
        (pl.sum_horizontal(pl.col("^x.*$")), "by a selector"),
        (pl.col("x").map_batches(abs, pl.Float64, is_elementwise=True), "Python function"),
    ],
)
def test_expressions_that_cannot_be_refreshed(lake, state, x, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.refresh(state, lake, "y", x)


def test_other_files_are_not_overwritten(lake, state):
    with pytest.raises(sw.SlopewiseError, match="among the source's files"):
        sw.refresh(lake / "state.parquet", lake, "y", "x")
    sw.moments(B, "y", "x").save(state)
    with pytest.raises(sw.SlopewiseError, match="holds saved moments"):
        sw.refresh(state, lake, "y", "x")


@pytest.mark.parametrize(
    "unusual",
    [
        make_sales(9).drop("x"),
        make_sales(9).with_columns(g=1),
        make_sales(9).cast({"y": pl.String}),
    ],
)
def test_a_bad_new_file_is_named(lake, state, unusual):
    assert_current(state, lake)
    path = write_parquet(lake / "day=9" / "odd.parquet", unusual)
    with pytest.raises(sw.SlopewiseError, match=r"odd\.parquet"):
        sw.refresh(state, lake, "y", "x", "g")
    path.unlink()
    assert_current(state, lake)


# Refreshes for two sets of files in turn, so that every run has a state to rewrite.
REFRESH_LOOP_SCRIPT = """
import sys, slopewise as sw
state, lake, rounds = sys.argv[1:]
for turn in range(int(rounds)):
    fit = sw.refresh(state, lake + ("/day=[012]", "/day=[23]")[turn % 2], "y", "x", "g")
    print(fit.table["n"].sum(), flush=True)
"""


def start_refresh_loop(state, lake, rounds, before=""):
    command = [sys.executable, "-c", before + REFRESH_LOOP_SCRIPT, state, lake, str(rounds)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_kill_at_any_moment(lake, state):
    for delay_seconds in np.random.default_rng(0).uniform(0, 0.08, 5):
        with start_refresh_loop(state, lake, 10**6) as child:
            assert child.stdout.readline() == "180\n"
            time.sleep(delay_seconds)
            child.kill()
        assert sw.load(state).table["n"].sum() in (120, 180)
        assert_current(state, lake)


def test_two_runs_at_once(lake, state):
    for child in [start_refresh_loop(state, lake, 30) for _ in range(2)]:
        out, errors = child.communicate(timeout=120)
        assert out.split() == ["180", "120"] * 15, errors
    assert_current(state, lake)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("stops_at", ["part", "state"])
def test_a_full_disk(lake, state, stops_at):
    sw.refresh(state, lake / "day=3", "y", "x", "g")
    before, part = state.read_bytes(), next(state.parent.glob(".*.parts/*"))
    size_limit = 100 if stops_at == "part" else len(before)
    assert part.stat().st_size < len(before)
    limit = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))"
    )
    _, errors = start_refresh_loop(state, lake, 1, limit).communicate(timeout=120)
    assert "File too large" in errors
    assert state.read_bytes() == before
    assert not list(state.parent.rglob("*.tmp"))
    assert_current(state, lake)


def test_a_directory_as_the_state(tmp_path):
    pl.DataFrame({"x": [1, 2], "y": [1, 3]}).write_parquet(source := tmp_path / "a.parquet")
    with pytest.raises(sw.SlopewiseError, match="is a directory"):
        sw.refresh(tmp_path, source, "y", "x")
