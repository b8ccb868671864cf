"""Corrupt states and parts, and files in earlier formats."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from lakes import B, assert_fits, make_sales, write_parquet
from polars.testing import assert_frame_equal

import slopewise as sw
from slopewise.sources import open_source
from slopewise.stored.checksum import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, write_checksum
from slopewise.stored.state_file import encode_parquet

# Written by releases 0.1 (v1) and 0.2 (v2), with the source's path then replaced by /data/lake.
DATA = Path(__file__).parent / "data"
ROWS = pl.concat(map(make_sales, range(3)))


@pytest.fixture
def lake(tmp_path):
    for seed in range(3):
        write_parquet(tmp_path / "lake" / f"day={seed}" / "a.parquet", make_sales(seed))
    return tmp_path / "lake"


def flip_bit(content, byte, bit):
    return content[:byte] + bytes([content[byte] ^ (1 << bit)]) + content[byte + 1 :]


def find_marker_offsets(content):
    """The offsets of the bytes that identify a state, and of its checksum."""
    header, checksum = content.rindex(b"slopewise\x18"), content.rindex(b"slopewise_crc32")
    ends = [*range(4), *range(len(content) - 8, len(content))]
    return [*ends, *range(header, header + 26), *range(checksum, checksum + 25)]


def test_load_rejects_any_flipped_bit(lake, tmp_path):
    sw.refresh(state := tmp_path / "s.parquet", lake, "y", "x", "g")
    content = state.read_bytes()
    flips = [(byte, byte % 8) for byte in range(len(content))]
    flips += [(byte, bit) for byte in find_marker_offsets(content) for bit in range(8)]
    with state.open("r+b", buffering=0) as file:
        for flip in flips:
            file.seek(0)
            file.write(flip_bit(content, *flip))
            with pytest.raises(sw.SlopewiseError, match="is corrupt; refresh it"):
                sw.load(state)


def test_refresh_rebuilds_a_corrupt_state(lake, tmp_path):
    state, rng = tmp_path / "s.parquet", np.random.default_rng(0)
    sw.refresh(state, lake, "y", "x", "g")
    for iteration in range(12):
        content = state.read_bytes()
        byte = rng.choice(find_marker_offsets(content) if iteration % 2 else len(content))
        state.write_bytes(flip_bit(content, byte, rng.integers(8)))
        with pytest.warns(UserWarning, match="was corrupt, and has been rebuilt"):
            assert_fits(sw.refresh(state, lake, "y", "x", "g").table, ROWS)
        assert_fits(sw.load(state).fit().table, ROWS)


def test_a_corrupt_or_swapped_part_is_read_again(lake, tmp_path, recwarn):
    rng = np.random.default_rng(0)
    for iteration in range(8):
        extra = write_parquet(lake / "day=9" / "a.parquet", make_sales(9))
        sw.refresh(state := tmp_path / f"{iteration}.parquet", lake, "y", "x", "g")
        parts = sorted(tmp_path.glob(f".{iteration}.parquet.parts/*"))
        contents = [part.read_bytes() for part in parts]
        corrupted = [flip_bit(c, rng.integers(len(c)), rng.integers(8)) for c in contents]
        for part, content in zip(parts, corrupted if iteration else reversed(contents)):
            part.write_bytes(content)
        extra.unlink()
        assert_fits(sw.refresh(state, lake, "y", "x", "g").table, ROWS)
    assert not [warning for warning in recwarn if "corrupt" in str(warning.message)]


def test_refresh_overwrites_nothing_else(lake, tmp_path):
    sw.refresh(state := tmp_path / "s.parquet", lake, "y", "x", "g")
    valid = state.read_bytes()
    sw.moments(B, "y", "x").save(state)
    others = {
        "not a slopewise state": [
            (lake / "day=0/a.parquet").read_bytes(),
            b"",
            b"a" + valid + b"z",
        ],
        "save its moments again": [flip_bit(state.read_bytes(), 50, 0)],
        "format 3, from a newer": [flip_bit(valid, 50, 0).replace(b'"format": 2', b'"format": 3')],
    }
    for message, contents in others.items():
        for content in contents:
            state.write_bytes(content)
            with pytest.raises(sw.SlopewiseError, match=message):
                sw.refresh(state, lake, "y", "x", "g")
            assert state.read_bytes() == content


@pytest.fixture
def format_1_state(lake, tmp_path):
    """A refreshed state of format 1 with its parts, as if it had been made from this lake."""
    name = "refreshed-v1.parquet"
    shutil.copytree(DATA / f".{name}.parts", tmp_path / f".{name}.parts")
    header = json.loads(pl.read_parquet_metadata(DATA / name)["slopewise"])
    entries = zip(
        open_source(lake).file_versions.items(), header["refresh"]["files"].values(), strict=True
    )
    header["refresh"]["files"] = {file: [version, *entry[1:]] for (file, version), entry in entries}
    metadata = {"slopewise": json.dumps(header)}
    pl.read_parquet(DATA / name).write_parquet(tmp_path / name, metadata=metadata)
    return tmp_path / name


def assert_refreshes(state, lake):
    rows = pl.read_parquet(lake).with_columns(pl.col("x") * 2)
    assert_fits(sw.refresh(state, lake, "y", pl.col("x") * 2, "g", where="x > 0").table, rows)
    assert_fits(sw.load(state).fit().table, rows)


@pytest.mark.parametrize("change", [None, "added", "changed", "removed"])
def test_format_1_refreshes(lake, format_1_state, change):
    doubled = ROWS.with_columns(pl.col("x") * 2)
    assert_fits(sw.load(DATA / format_1_state.name).fit().table, doubled)
    with pytest.raises(sw.SlopewiseError, match="another model"):
        sw.refresh(format_1_state, lake, "y", "x", "g", where="x > 0")
    old_parts = list(format_1_state.parent.glob(".*.parts/*"))
    if change == "removed":
        shutil.rmtree(lake / "day=1")
    elif change:
        write_parquet(
            lake / ("day=1" if change == "changed" else "day=5") / "a.parquet", make_sales(5)
        )
    assert_refreshes(format_1_state, lake)
    assert old_parts and not any(part.exists() for part in old_parts)
    shutil.rmtree(lake / "day=2")
    assert_refreshes(format_1_state, lake)


def test_format_1_moments_are_recomputed(lake, format_1_state):
    header = {"slopewise": pl.read_parquet_metadata(format_1_state)["slopewise"]}
    wrong = pl.col("moments").struct.with_fields(pl.field("sxy") * 2)
    pl.read_parquet(format_1_state).with_columns(wrong).write_parquet(
        format_1_state, metadata=header
    )
    assert_refreshes(format_1_state, lake)


def test_format_1_with_expressions():
    doubled, state = pl.col("x") * 2, sw.load(DATA / "expression-v1.parquet")
    total = state + state + sw.moments(B, "y", doubled)
    assert_fits(total.fit().table, pl.concat([B] * 3).with_columns(doubled), None)

    state = sw.load(DATA / "long-list-v1.parquet")
    assert state.fit().table["slope"].item() == pytest.approx(14 / 3 - 3)
    with pytest.raises(sw.SlopewiseError, match="is truncated"):
        state + sw.moments(B, "y", pl.col("x").is_in([3, 4, 98 + 1, 98]))


def copy_format_2_state(name, lake):
    """A refreshed state of format 2 with its parts, with `lake` as its source."""
    path = lake.parent / name
    shutil.copytree(DATA / f".{name}.parts", path.with_name(f".{name}.parts"))
    header = json.loads(pl.read_parquet_metadata(DATA / name)["slopewise"])
    entries = zip(open_source(lake).file_versions.items(), header["refresh"]["files"].values())
    header["refresh"]["files"] = {file: [version, *entry[1:]] for (file, version), entry in entries}
    metadata = {"slopewise": json.dumps(header), CHECKSUM_KEY: CHECKSUM_PLACEHOLDER}
    content = encode_parquet(pl.read_parquet(DATA / name), metadata)
    write_checksum(content)
    path.write_bytes(content)
    return path


def test_format_2_refreshes_from_its_parts(lake, caplog):
    assert_fits(sw.load(DATA / "refreshed-v2.parquet").fit().table, ROWS)
    state = copy_format_2_state("refreshed-v2.parquet", lake)
    shutil.rmtree(lake / "day=1")
    write_parquet(lake / "day=5" / "a.parquet", make_sales(5))
    with caplog.at_level("INFO", "slopewise.refresh"):
        fit = sw.refresh(state, lake, "y", "x", "g")
    assert_fits(fit.table, pl.concat(map(make_sales, (0, 2, 5))))
    assert caplog.messages == ["read 1 of 3 files"]


def test_format_2_with_controls_fixed_effects_and_clusters(lake):
    controls = (pl.col("x") ** 2).alias("x2")
    model = dict(y="y", x="x", controls=controls, absorb="g", cluster="day", where="x > 0")
    loaded = sw.load(DATA / "refreshed-panel-v2.parquet").fit()
    assert_frame_equal(loaded.table, sw.fit(lake, **model).table, rel_tol=1e-9)
    state = copy_format_2_state("refreshed-panel-v2.parquet", lake)
    write_parquet(lake / "day=1" / "a.parquet", make_sales(5))
    refreshed = sw.refresh(state, lake, **model)
    assert_frame_equal(refreshed.table, sw.fit(lake, **model).table, rel_tol=1e-9)


def test_saved_moments_of_format_2_merge_with_new_ones(lake):
    new = sw.moments(lake / "day=0", "y", "x", "g", controls="day", weights="x", log="y")
    row = (sw.load(DATA / "state-v2.parquet") + new).rollup().fit().table.row(0, named=True)
    rows = pl.concat(make_sales(day).with_columns(day=day) for day in (0, 1, 2, 0)).to_pandas()
    expected = smf.wls("np.log(y) ~ x + day", rows, weights=rows["x"]).fit()
    assert [row["slope"], row["slope_se"]] == pytest.approx(
        [expected.params["x"], expected.bse["x"]]
    )
