"""Parquet files, directories, globs and hive keys."""

import json
import ntpath
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from pathlib import Path
from types import SimpleNamespace

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from lakes import B, assert_fits, make_sales, write_int96_parquet, write_parquet

import slopewise as sw
from slopewise.sources import files, open_source


@pytest.fixture
def lake(tmp_path):
    directory = tmp_path / "lake"
    for number, store in enumerate(["007", "12", "a%2Fb%20c", "__HIVE_DEFAULT_PARTITION__"]):
        for day in (1, 2):
            partition = directory / f"store={store}" / f"day=2024-01-0{day}"
            write_parquet(partition / "part.parquet", make_sales(10 * number + day))
    return directory


def make_store_rows():
    return pl.concat(
        make_sales(10 * number + day).with_columns(store=pl.lit(store, pl.String))
        for number, store in enumerate(["007", "12", "a/b c", None])
        for day in (1, 2)
    )


@pytest.mark.parametrize(
    "format_path",
    [
        lambda lake: lake,
        lambda lake: f"{lake}/",
        lambda lake: "lake",
        lambda lake: "./lake/../lake",
        lambda lake: lake.as_uri(),
        lambda lake: f"{lake}/*/*/*.parquet",
        lambda lake: "lake/**/*.parquet",
        lambda lake: "lake/**",
        lambda lake: "lake/store=*",
        lambda lake: list(lake.rglob("*.parquet")),
        lambda lake: [lake, "lake/store=12", *lake.rglob("*.parquet")],
    ],
)
def test_hive_keys_mean_the_same_however_the_path_is_written(lake, format_path, monkeypatch):
    monkeypatch.chdir(lake.parent)
    assert_fits(sw.fit(format_path(lake), "y", "x", "store").table, make_store_rows(), "store")


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["-3", "10", "2"], [-3, 2, 10]),
        (["1", "+2"], ["+2", "1"]),
        (["1", "99999999999999999999"], ["1", "99999999999999999999"]),
        (["1.10", "1.1"], ["1.1", "1.10"]),
        (["1.10", "1.9"], ["1.10", "1.9"]),
        (["10.5", "9.5", "11", "-0.25", "NULL"], [None, -0.25, 9.5, 10.5, 11]),
        (["10.50", "9.00"], [9, 10.5]),
        (["1.0E-4", "1e-05", "2.0"], [1e-5, 1e-4, 2]),
        (["1e5", "2e3"], ["1e5", "2e3"]),
        (["01.5", "2.5"], ["01.5", "2.5"]),
        (["0.5", "9007199254740993"], ["0.5", "9007199254740993"]),
        (["2024-01-31", "__HIVE_DEFAULT_PARTITION__"], [None, date(2024, 1, 31)]),
        (["2024-01-31", "2024-2-1"], ["2024-01-31", "2024-2-1"]),
        (["", "5"], [None, 5]),
        (["", "a"], [None, "a"]),
        (["NULL", "5"], [None, 5]),
        (["NULL", "2024-01-31"], [None, date(2024, 1, 31)]),
        (["true", "false"], [False, True]),
        (["2024-01-31 10%3A30%3A00"], [datetime(2024, 1, 31, 10, 30)]),
        (["S%C3%A3o", "100%", "a+b", "a%3Db", "é 1"], ["100%", "São", "a+b", "a=b", "é 1"]),
    ],
)
def test_types_of_hive_keys(tmp_path, texts, values):
    for text in texts:
        write_parquet(tmp_path / f"k={text}" / "f.parquet", B)
    assert sw.fit(tmp_path, "y", "x", "k").table["k"].to_list() == values


@pytest.mark.parametrize("broken", ["store=007", "store=a%2Fb%20c"])
@pytest.mark.parametrize("where", ["store = '12'", pl.col("store") == "12"])
def test_a_pruned_file_may_be_corrupt(lake, broken, where):
    (lake / broken / "day=2024-01-01" / "part.parquet").write_text("junk")
    fit = sw.fit(lake, "y", "x", "g", where=where)
    assert_fits(fit.table, make_store_rows().filter(store="12"))
    assert fit.augment().collect().height == 120


def test_a_date_key_in_where(lake):
    fit = sw.fit(lake, "y", "x", where="day > DATE '2024-01-01' and store = '007'")
    assert_fits(fit.table, make_sales(2), None)


def test_a_directory_above_the_data_does_not_replace_a_column(tmp_path):
    directory = tmp_path / "y=income"
    write_parquet(directory / "k=1" / "f.parquet", make_sales(1))
    write_parquet(directory / "k=2" / "f.parquet", make_sales(2))
    rows = pl.concat(make_sales(k).with_columns(k=k) for k in (1, 2))
    assert_fits(sw.fit(directory, "y", "x", "k").table, rows, "k")


def test_keys_that_the_files_hold_too(tmp_path):
    make_sales(1).write_parquet(tmp_path / "t", partition_by="g")
    assert_fits(sw.fit(tmp_path / "t", "y", "x", "g").table, make_sales(1))


def test_a_file_outside_the_partitions(lake):
    write_parquet(lake / "stray.parquet", make_sales(99))
    assert sw.fit(lake, "y", "x").table["n"].item() == 540
    with pytest.raises(sw.SlopewiseError, match=r"'store' not found in .*stray.parquet"):
        sw.fit(lake, "y", "x", "store")


def test_markers_hidden_files_and_links_are_skipped(tmp_path):
    directory = tmp_path / "_hidden" / "lake"
    file = write_parquet(directory / "a[1]*.parquet", B)
    write_parquet(directory / "_temporary" / "b.parquet", B)
    write_parquet(directory / ".b.parquet", B)
    for name in ("_SUCCESS", "README.md", "a.parquet.crc", "schema.json"):
        (directory / name).write_text("words")
    (directory / "link.parquet").symlink_to(file)
    (directory / "loop").symlink_to(directory)
    for path in (directory, file, f"{directory}/*", f"{directory}/**/*.parquet"):
        assert_fits(sw.fit(path, "y", "x").table, B, None)


def test_parquet_without_a_suffix(tmp_path):
    write_parquet(tmp_path / "000000_0", make_sales(1))
    write_parquet(tmp_path / "b.parquet", make_sales(2))
    assert_fits(sw.fit(tmp_path, "y", "x", "g").table, pl.concat([make_sales(1), make_sales(2)]))


@pytest.mark.parametrize("name", ["b.orc", "b.csv", "b.parquet.bak", "part-0.json", "000001_0"])
def test_data_of_another_kind_is_not_skipped(tmp_path, name):
    write_parquet(tmp_path / "a.parquet", B)
    (tmp_path / name).write_text("x,y\n1,2\n")
    with pytest.raises(sw.SlopewiseError, match=name):
        sw.fit(tmp_path, "y", "x")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("none", "does not exist"),
        ("*.parquet", "matches no"),
        ("no/*/x", "matches"),
        ("", "contains"),
    ],
)
def test_nothing_to_read(tmp_path, path, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(tmp_path / path, "y", "x")


@pytest.mark.parametrize("names", ["abc", "cba", "bca"])
def test_column_orders_and_widths_are_unified(tmp_path, names):
    parts = [
        B.cast({"x": pl.Int8, "y": pl.Float32}).with_columns(g=pl.lit(1, pl.Int8)),
        B.select(g=2**40, other=pl.lit("z"), y=pl.col("y") + 0.1, x=pl.col("x") + 0.5),
        B.select(pl.col("x") * 1000, pl.col("y").cast(pl.Int64), g=None),
    ]
    for name, part in zip(names, parts):
        write_parquet(tmp_path / f"{name}.parquet", part)
    dtypes = {"g": pl.Int64, "x": pl.Float64, "y": pl.Float64}
    rows = pl.concat(part.select(*dtypes).cast(dtypes) for part in parts)
    fit = sw.fit(tmp_path, "y", "x", "g")
    assert_fits(fit.table, rows)
    assert fit.augment().collect()["other"].null_count() == 10


def test_times_keep_the_finer_unit(tmp_path):
    ticks = {"ms": 0, "ns": 1}
    for unit, tick in ticks.items():
        write_parquet(
            tmp_path / f"{unit}.parquet", B.with_columns(t=pl.lit(tick).cast(pl.Datetime(unit)))
        )
    assert sw.fit(tmp_path, "y", "x", "t").table["n"].to_list() == [5, 5]


@pytest.mark.parametrize(
    ("unusual", "message"),
    [
        (B.drop("x"), "'x' not found in .*odd"),
        (B.cast({"x": pl.String}), "'x' is .*odd"),
        (B.with_columns(x=pl.col("x") + 2**60), "odd.* cannot hold"),
    ],
)
@pytest.mark.parametrize("other", ["a", "z"])
def test_a_file_that_does_not_fit_is_named(tmp_path, unusual, message, other):
    write_parquet(tmp_path / f"{other}.parquet", B.cast(pl.Float64))
    write_parquet(tmp_path / "odd.parquet", unusual)
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(tmp_path, "y", "x")


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b"", lambda b: b[:-20], lambda b: b[:4] + b"\xff" * 1500 + b[1504:]],
    ids=["empty", "cut short", "pages"],
)
@pytest.mark.parametrize("corrupt_name", ["a", "b"])
def test_a_corrupt_file_is_named(tmp_path, corrupt, corrupt_name):
    for name in "abc":
        write_parquet(tmp_path / f"{name}.parquet", make_sales(1, 500))
    path = tmp_path / f"{corrupt_name}.parquet"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(sw.SlopewiseError, match=f"cannot read .*{corrupt_name}.parquet"):
        sw.fit(tmp_path, "y", "x", "g")


def test_a_misspelled_column_gets_a_suggestion(lake):
    with pytest.raises(sw.SlopewiseError, match="did you mean 'store'"):
        sw.fit(lake, "y", "x", "stor")


def test_a_later_pass_sees_a_rewrite_but_not_a_new_file(tmp_path):
    path, options = tmp_path / "a.parquet", dict(compression="uncompressed", statistics=False)
    B.write_parquet(path, **options)
    fits = [sw.fit(tmp_path, "y", "x"), sw.refresh(tmp_path / "_state", tmp_path, "y", "x")]
    before = path.stat()
    write_parquet(tmp_path / "b.parquet", B)
    assert fits[0].augment().collect().height == 5
    B.with_columns(pl.col("y").reverse()).write_parquet(path, **options)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    for later_pass in (method for fit in fits for method in (fit.diagnose, fit.augment)):
        with pytest.raises(sw.SourceChangedError):
            later_pass()


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    "change_metadata",
    [
        lambda path: path.chmod(0o400),
        lambda path: path.chmod(path.stat().st_mode),
        lambda path: path.with_name("backup").hardlink_to(path),
    ],
)
def test_a_metadata_change_is_not_a_source_change(tmp_path, suffix, change_metadata):
    getattr(B, f"write_{suffix}")(path := tmp_path / f"a.{suffix}")
    fit, expected = sw.fit(path, "y", "x"), sw.fit(path, "y", "x").diagnose()
    change_metadata(path)
    assert fit.diagnose().equals(expected)
    assert fit.augment().collect().height == 5


def test_chmod_during_a_read(tmp_path):
    path, modes = write_parquet(tmp_path / "a.parquet", B), [0o400]

    def collect_rows(rows):
        if modes:
            path.chmod(modes.pop())
        return rows.collect()

    assert open_source(path).read(collect_rows, None).equals(B)


def test_a_file_deleted_during_a_read(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", B)
    with pytest.raises(sw.SourceChangedError):
        open_source(tmp_path).read(lambda rows: (path.unlink(), rows.collect()), None)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_large_files_with_many_groups(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "LARGE_BYTES", 0)
    rows = B.join(pl.DataFrame({"g": range(40_000)}), how="cross", maintain_order="left_right")
    getattr(rows, f"write_{suffix}")(tmp_path / f"a.{suffix}")
    table = sw.fit(tmp_path, "y", "x", "g").table
    assert table["slope"].to_numpy() == pytest.approx([0.6] * 40_000)


@pytest.mark.parametrize(
    ("path", "inside"),
    [
        ("lake", {"lake/new.csv", "lake/k/new.parquet"}),
        ("lake/*.parquet", set()),
        ("lake/**/*.parquet", {"lake/k/new.parquet"}),
    ],
)
def test_what_would_be_read(tmp_path, path, inside):
    file = write_parquet(tmp_path / "lake" / "a.parquet", B)
    source = open_source(tmp_path / path)
    others = {"new.parquet", "lake/_new.parquet", "lake/page.html"}
    names = {"lake/new.csv", "lake/k/new.parquet", *others}
    assert {name for name in names if source.would_read(Path(tmp_path, name))} == inside
    assert source.would_read(file)


MAX_DATETIME = datetime(9999, 12, 31)


def test_int96_timestamps_reach_the_year_9999(tmp_path):
    ends = pl.Series([MAX_DATETIME] * 3 + [datetime(1600, 1, 1), datetime(2300, 1, 1)])
    write_int96_parquet(tmp_path / "m.parquet", B.with_columns(end=ends))
    fit = sw.fit(tmp_path, "y", "x", where=pl.col("end") == MAX_DATETIME)
    assert fit.augment().collect()["end"].to_list() == [MAX_DATETIME] * 3
    assert set(sw.fit(tmp_path, "y", "x", "end").table["end"]) == set(ends)

    write_parquet(tmp_path / "a.parquet", B.with_columns(end=pl.lit(0).cast(pl.Datetime("ns"))))
    assert sw.fit(tmp_path, "y", "x").augment().collect()["end"].max() == MAX_DATETIME
    with pytest.raises(sw.SlopewiseError, match=r"m.parquet, with values .* cannot hold"):
        sw.fit(tmp_path, "y", "x", "end")


def test_int96_timestamps_inside_a_struct(tmp_path):
    write_int96_parquet(
        tmp_path / "a.parquet", B.with_columns(valid=pl.struct(to=pl.lit(MAX_DATETIME)))
    )
    fit = sw.fit(tmp_path, "y", "x", pl.col("valid").struct.field("to"))
    assert fit.table["to"].item() == MAX_DATETIME


def test_reading_never_changes_the_environment(tmp_path, monkeypatch):
    names_set = []
    monkeypatch.setattr(os, "putenv", lambda name, _: names_set.append(name))
    path, before = str(tmp_path / "a.parquet"), dict(os.environ)
    duckdb.from_arrow(B.to_arrow()).project("*, interval 1 day as odd").write_parquet(path)
    with ThreadPoolExecutor(4) as pool:
        slopes = list(pool.map(lambda _: sw.fit(path, "y", "x").table["slope"].item(), range(8)))
    assert slopes == pytest.approx([0.6] * 8)
    monkeypatch.undo()
    assert dict(os.environ) == before and names_set == []


def test_an_unused_column_may_differ_in_kind(tmp_path):
    write_parquet(tmp_path / "a.parquet", B.with_columns(note=1))
    write_parquet(tmp_path / "b.parquet", B.with_columns(note=pl.lit("b")))
    assert sw.fit(tmp_path, "y", "x").augment().collect()["note"].to_list() == ["1"] * 5 + ["b"] * 5


def test_a_spark_stream_is_what_its_log_names(tmp_path):
    lake, log = tmp_path / "lake", tmp_path / "lake" / "_spark_metadata"
    for seed in range(4):
        write_parquet(lake / f"k={seed % 2}" / f"part-{seed}.snappy.parquet", make_sales(seed))
    log.mkdir()

    def commit(batch, *seeds):
        paths = [f"file:///moved/k={seed % 2}/part-{seed}.snappy.parquet" for seed in seeds]
        lines = [json.dumps({"path": path, "action": "add"}) for path in paths]
        (log / batch).write_text("\n".join(["v1", *lines]))

    def assert_current(*seeds):
        rows = pl.concat(map(make_sales, seeds))
        for path in (lake, f"{lake}/*/*.parquet"):
            assert_fits(sw.fit(path, "y", "x", "g").table, rows)
        assert_fits(sw.refresh(tmp_path / "state.parquet", lake, "y", "x", "g").table, rows)

    commit("8", 0, 1)
    commit(".9.tmp", 2)
    assert_current(0, 1)
    commit("9.compact", 1)
    commit("10", 3)
    assert_current(1, 3)


@pytest.mark.parametrize(
    ("directories", "where"),
    [
        (["r%C3%A9gion=a", "r%C3%A9gion=b"], "\"région\" = 'b'"),
        (["k=a*", "k=b*"], "k = 'b*'"),
        (["k=false", "k=true"], "k"),
        (["k=1/k=1", "k=1/k=2"], "k = 2"),
        ([f"k=2024-01-0{d} 09%3A00%3A00.000000000" for d in (1, 2)], "k > DATE '2024-01-02'"),
        (["k=1", "k=NULL"], "k is null"),
        (["k=9.5", "k=10.5"], "k > 10"),
        (["k=9.5", "k=10.5"], "k in (10.5, 3.0) and g in ('a', 'b', 'c')"),
        (["k=9.5", "k=10.5"], pl.all_horizontal(pl.col("k") > 10, pl.col("y") > 0)),
        (["k=a", "k="], "k is null"),
        (["k=2024-01-01 09%3A00%3A00", "k=2024-01-01 10%3A00%3A00.5"], "k > '2024-01-01 10:00'"),
        (["k=2024-01-01 09%3A00%3A00%2B00", "k=2024-01-02 09%3A00%3A00%2B00"], "k > '2024-01-02'"),
    ],
)
def test_hive_directories_of_other_writers(tmp_path, directories, where):
    files = [
        write_parquet(tmp_path / f / "part-0.c000", make_sales(i))
        for i, f in enumerate(directories)
    ]
    assert_fits(sw.fit(tmp_path, "y", "x", "g", where=where).table, make_sales(1))
    files[0].write_text("PAR1 and junk")
    assert_fits(sw.fit(tmp_path, "y", "x", "g", where=where).table, make_sales(1))


@pytest.mark.parametrize("other_name", [None, "a", "z"])
@pytest.mark.parametrize("kind", ["interval", "variant", "offset", "offsets"])
def test_a_column_that_polars_lacks_never_matters(tmp_path, capfd, kind, other_name):
    path, rows = tmp_path / "m.parquet", B.to_arrow()
    if kind == "variant" and duckdb.__version__ < "2":
        pytest.skip("needs a DuckDB that writes VARIANT")
    if value := dict(interval="interval 1 day", variant="1::variant").get(kind):
        duckdb.from_arrow(rows).project(f"*, {value} as odd").write_parquet(str(path))
    elif kind == "offsets":
        unusual = pa.array([[0]] * 5, pa.list_(pa.timestamp("us", "+05:30")))
        pq.write_table(rows.append_column("odd", unusual), path)
    else:
        pq.write_table(
            rows.append_column("odd", pa.array([0] * 5, pa.timestamp("us", "+05:30"))), path
        )
    if other_name:
        write_parquet(tmp_path / f"{other_name}.parquet", B)
    fit = sw.fit(tmp_path, "y", "x", se="hc1")
    assert fit.table["slope"].item() == pytest.approx(0.6)
    assert fit.augment().collect()["odd"].count() == 5
    if kind == "offset":
        assert (
            sw.fit(path, "y", "x", "odd", where="odd = '1970-01-01 05:30'").table["n"].item() == 5
        )
    assert capfd.readouterr().err == ""
    with pytest.raises(pl.exceptions.ComputeError):
        pl.Series([MAX_DATETIME]).dt.replace_time_zone("Asia/Tokio")


def test_a_parquet_file_with_a_list_view(tmp_path):
    keys = pa.array([[1, 2]] * 5, pa.list_view(pa.int64()))
    pq.write_table(B.to_arrow().append_column("key", keys), path := tmp_path / "a.parquet")
    table = sw.fit(path, "y", "x", "key").table
    assert table.select("key", "slope").rows() == [([1, 2], pytest.approx(0.6))]


def test_a_column_that_polars_lacks_in_a_middle_file(tmp_path):
    write_parquet(tmp_path / "a.parquet", B)
    write_parquet(tmp_path / "z.parquet", B)
    relation = duckdb.from_arrow(B.to_arrow()).project("*, interval 1 day as odd")
    relation.write_parquet(str(tmp_path / "m.parquet"))
    assert_fits(sw.fit(tmp_path, "y", "x").table, pl.concat([B] * 3), None)


def test_a_float_key_is_never_compared_as_text(tmp_path):
    for key in (9.5, 10.5):
        write_parquet(tmp_path / f"k={key}" / "a.parquet", B)
    with pytest.raises(sw.SlopewiseError, match="cannot compare string with numeric"):
        sw.fit(tmp_path, "y", "x", where="k > '10'")


def test_pruning_keeps_the_rows_that_a_condition_aggregates(lake):
    where = (pl.col("store") == "12") & (pl.col("x") > pl.col("x").mean())
    assert_fits(sw.fit(lake, "y", "x", "g", where=where).table, make_store_rows().filter(where))
    assert len(open_source(lake, where=where).file_versions) == 8
    assert len(open_source(lake, where="store = '12' and x > 1").file_versions) == 2
    assert len(open_source(lake, where="store = '12' or x > 1").file_versions) == 8


def test_hive_keys_with_windows_directory_entries(lake, monkeypatch):
    scandir = os.scandir

    def scan_like_windows(directory):
        return [
            SimpleNamespace(
                name=entry.name,
                path=ntpath.join(directory, entry.name),
                is_dir=entry.is_dir,
                is_symlink=entry.is_symlink,
            )
            for entry in scandir(directory)
        ]

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_like_windows)
        table = sw.fit(lake, "y", "x", "store").table
    assert_fits(table, make_store_rows(), "store")


@pytest.mark.parametrize("log", ["_delta_log", "_spark_metadata", "metadata", ".hoodie"])
@pytest.mark.parametrize("path", ["", "store=12", "store=12/day=2024-01-01/part.parquet", "*/*/*"])
@pytest.mark.parametrize("error", [PermissionError(13, "denied"), OSError(5, "I/O error")])
def test_a_log_that_cannot_be_listed_raises(lake, monkeypatch, log, path, error):
    listdir = os.listdir

    def fail_on_log(directory):
        if directory == f"{lake}/{log}":
            raise error
        return listdir(directory)

    monkeypatch.setattr(os, "listdir", fail_on_log)
    with pytest.raises(sw.SlopewiseError, match=r"denied|I/O error"):
        sw.fit(lake / path, "y", "x")


def test_databricks_commit_markers(tmp_path):
    directory, state = tmp_path / "lake" / "k=1", tmp_path / "state.parquet"

    def write_part(transaction, seed):
        name = f"part-0000{seed}-tid-{transaction}-5c1f-1-1-c000.snappy.parquet"
        write_parquet(directory / name, make_sales(seed))
        (directory / f"_started_{transaction}").touch()
        return name

    def commit(transaction, added, removed=()):
        marker = directory / f"_committed_{transaction}"
        marker.write_text(json.dumps(dict(added=added, removed=removed)))

    def assert_reads(*seeds):
        expected = pl.concat(map(make_sales, seeds))
        for path in (directory.parent, directory / "*.parquet"):
            assert_fits(sw.fit(path, "y", "x", "g").table, expected)
        assert_fits(sw.refresh(state, directory.parent, "y", "x", "g").table, expected)

    first = write_part(11, 1)
    with pytest.raises(sw.SlopewiseError, match="no committed Parquet"):
        sw.fit(directory, "y", "x")
    write_part(11, 2)  # a failed attempt
    commit(11, [first])
    second = write_part(12, 3)
    assert_reads(1)
    commit(12, [second], removed=[first])
    assert_reads(3)
    write_parquet(directory / "other.parquet", make_sales(4))
    assert_reads(3, 4)
    (directory / "_started_13").touch()
    with pytest.raises(sw.SlopewiseError, match=r"_started_13 marks an uncommitted write"):
        sw.fit(directory, "y", "x")
    (directory / "_committed_13").write_text("{")
    with pytest.raises(sw.SlopewiseError, match="not a valid Databricks commit marker"):
        sw.fit(directory, "y", "x")


def test_a_pyarrow_dataset_can_verify_page_checksums(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(make_sales(1).to_arrow(), path, compression="none", write_page_checksum=True)
    verifying = ds.ParquetFileFormat(page_checksum_verification=True)
    assert_fits(sw.fit(ds.dataset(path, format=verifying), "y", "x", "g").table, make_sales(1))
    content = bytearray(path.read_bytes())
    content[content.index(make_sales(1)["y"].to_numpy()[:3].tobytes()) + 6] ^= 1
    path.write_bytes(content)
    with pytest.raises(sw.SlopewiseError, match="checksum"):
        sw.fit(ds.dataset(path, format=verifying), "y", "x", "g")
