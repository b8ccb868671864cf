"""Delta and Iceberg tables, on disk."""

import base64
import json
import struct
from datetime import UTC, datetime

import polars as pl
import pyarrow.parquet as pq
import pytest
from lakes import B, assert_fits, make_sales, write_int96_parquet, write_parquet

import slopewise as sw
from slopewise.sources.exception_translation import translate_exceptions

deltalake = pytest.importorskip("deltalake")


def write_delta(path, frame, mode="append", **options):
    deltalake.write_deltalake(path, frame.to_arrow(), mode=mode, **options)


@pytest.mark.parametrize("partition_by", [None, ["g"]])
def test_delta_after_each_operation(tmp_path, partition_by):
    path, state = tmp_path / "my table", tmp_path / "state.parquet"
    labels = ["007", "a b%/c", "z"]

    def assert_current(rows):
        assert_fits(sw.fit(path, "y", "x", "g").table, rows)
        assert_fits(sw.refresh(state, path, "y", "x", "g").table, rows)

    first, second, third = (make_sales(seed, groups=labels) for seed in range(3))
    write_delta(path, first, partition_by=partition_by)
    assert_current(first)
    write_delta(path, second)
    assert_current(rows := pl.concat([first, second]))
    deltalake.DeltaTable(path).delete("x > 12 or g = 'z'")
    assert_current(rows := rows.filter(pl.col("x") <= 12, pl.col("g") != "z"))
    deltalake.DeltaTable(path).optimize.compact()
    assert_current(rows)
    write_delta(path, third, "overwrite")
    assert_current(third)
    deltalake.DeltaTable(path).delete()
    assert_current(third.clear())
    write_delta(path, first)
    assert_current(first)


def test_delta_with_a_column_added_later(tmp_path):
    path, state = tmp_path / "t", tmp_path / "state.parquet"
    write_delta(path, make_sales(1).drop("g"))
    write_delta(path, make_sales(2), schema_mode="merge")
    rows = pl.concat([make_sales(1).with_columns(g=pl.lit(None, pl.String)), make_sales(2)])
    assert_fits(sw.refresh(state, path, "y", "x", "g").table, rows)


@pytest.mark.parametrize(
    "feature", [{"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}]
)
def test_delta_whose_files_cannot_be_read_separately(tmp_path, feature):
    path, state = tmp_path / "t", tmp_path / "state.parquet"
    write_delta(path, make_sales(1), configuration=feature, partition_by=["g"])
    sw.refresh(state, path, "y", "x", "g")
    deltalake.DeltaTable(path).delete("x > 12")
    assert_fits(
        sw.refresh(state, path, "y", "x", "g").table, make_sales(1).filter(pl.col("x") <= 12)
    )


def test_a_delta_fit_stays_at_its_snapshot(tmp_path):
    write_delta(tmp_path, make_sales(1))
    table = deltalake.DeltaTable(tmp_path)
    fits = [sw.fit(source, "y", "x", "g") for source in (tmp_path, table)]
    table.delete("x > 10")
    assert [fit.augment().collect().height for fit in fits] == [60, 60]
    assert_fits(
        sw.fit(deltalake.DeltaTable(tmp_path, version=0), "y", "x", "g").table, make_sales(1)
    )


@pytest.mark.parametrize("path", ["", "t/g=a", "t/**/*.parquet", "*/*/*.parquet", "t/*"])
def test_a_delta_table_is_never_read_as_plain_files(tmp_path, path):
    write_delta(tmp_path / "t", make_sales(1), partition_by=["g"])
    with pytest.raises(sw.SlopewiseError, match=r"Delta format.*table's own directory"):
        sw.fit(tmp_path / path, "y", "x")


def test_a_corrupt_delta_log(tmp_path):
    write_delta(tmp_path, B)
    next((tmp_path / "_delta_log").glob("*.json")).write_text("{junk")
    with pytest.raises(sw.SlopewiseError, match="cannot read"):
        sw.fit(tmp_path, "y", "x")


def test_hudi_raises(tmp_path):
    write_parquet(tmp_path / "a.parquet", B)
    (tmp_path / ".hoodie").mkdir()
    (tmp_path / ".hoodie" / "hoodie.properties").touch()
    with pytest.raises(sw.SlopewiseError, match="Hudi"):
        sw.fit(tmp_path, "y", "x")


@pytest.fixture
def iceberg(tmp_path):
    catalog = pytest.importorskip("pyiceberg.catalog.sql").SqlCatalog(
        "local", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=(tmp_path / "house").as_uri()
    )
    catalog.create_namespace("shop")
    yield catalog.create_table("shop.sales", schema=make_sales(0).to_arrow().schema)
    catalog.close()


def test_iceberg_after_each_operation(iceberg, tmp_path):
    def assert_current(rows):
        for source in (iceberg, iceberg.metadata_location):
            assert_fits(sw.fit(source, "y", "x", "g").table, rows)
        assert_fits(sw.refresh(tmp_path / "state.parquet", iceberg, "y", "x", "g").table, rows)

    assert_current(make_sales(1).clear())
    iceberg.append(make_sales(1).to_arrow())
    iceberg.append(make_sales(2).to_arrow())
    assert_current(rows := pl.concat([make_sales(1), make_sales(2)]))
    earlier = sw.fit(iceberg, "y", "x", "g")
    iceberg.delete("x > 12")
    assert_current(rows := rows.filter(pl.col("x") <= 12))
    iceberg.overwrite(iceberg.scan().to_arrow())  # compaction: the same rows in one file
    assert_current(rows)
    iceberg.overwrite(make_sales(3).to_arrow())
    assert_current(make_sales(3))
    assert earlier.augment().collect().height == 120


@pytest.mark.parametrize("path", ["", "shop/sales", "shop/sales/data", "**/*.parquet"])
def test_an_iceberg_table_is_never_read_as_plain_files(iceberg, tmp_path, path):
    iceberg.append(make_sales(1).to_arrow())
    with pytest.raises(sw.SlopewiseError, match=r"Iceberg format.*metadata\.json"):
        sw.fit(tmp_path / "house" / path, "y", "x")


def get_first_commit_path(path):
    return path / "_delta_log" / f"{0:020}.json"


@pytest.mark.parametrize("features", [None, {"delta.enableDeletionVectors": "true"}])
def test_int96_timestamps_in_delta(tmp_path, features):
    path, max_datetime = tmp_path / "t", datetime(9999, 12, 31, tzinfo=UTC)
    rows = B.with_columns(until=max_datetime)
    write_delta(path, rows, configuration=features)
    (file,) = path.glob("*.parquet")
    before, after = file.stat().st_size, write_int96_parquet(file, rows).stat().st_size
    log = get_first_commit_path(path)
    log.write_text(log.read_text().replace(f'"size":{before}', f'"size":{after}'))
    model = dict(y="y", x="x", by="until", where="until = '9999-12-31'")
    for fit in (sw.fit(path, **model), sw.refresh(tmp_path / "s.parquet", path, **model)):
        assert fit.table.select("until", "n").row(0) == (max_datetime, 5)
    assert sw.fit(path, "y", "x").augment().collect().row(0)[:4] == (
        1,
        2,
        max_datetime,
        pytest.approx(2.8),
    )


def test_a_shallow_clone(tmp_path):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    write_delta(origin, make_sales(1), partition_by=["g"])
    get_first_commit_path(clone).parent.mkdir(parents=True)
    log = (
        get_first_commit_path(origin).read_text().replace('"path":"', f'"path":"{origin.as_uri()}/')
    )
    get_first_commit_path(clone).write_text(log)
    write_delta(clone, make_sales(2))
    rows = pl.concat([make_sales(1), make_sales(2)])
    assert_fits(sw.fit(clone, "y", "x", "g").table, rows)
    assert_fits(sw.refresh(tmp_path / "s.parquet", clone, "y", "x", "g").table, rows)


@pytest.mark.parametrize("name", ["my table é", "a#b"])
def test_no_state_inside_a_table(tmp_path, name):
    write_delta(tmp_path / name, B)
    with pytest.raises(sw.SlopewiseError, match="keep it elsewhere"):
        sw.refresh(tmp_path / name / "s.parquet", tmp_path / name, "y", "x")


def test_iceberg_equality_deletes_raise(iceberg):
    iceberg.append(make_sales(1).to_arrow())
    iceberg.current_snapshot().summary["total-equality-deletes"] = "3"
    with pytest.raises(sw.SlopewiseError, match=r"equality deletes.*compact"):
        sw.fit(iceberg, "y", "x")


def test_any_other_exception_by_pyiceberg_is_a_message(iceberg):
    with pytest.raises(sw.SlopewiseError, match=r"cannot read the table: .*Snapshot not found"):
        translate_exceptions(lambda: iceberg.scan(snapshot_id=1).projection(), "the table", None)


@pytest.mark.filterwarnings("error")
def test_iceberg_emits_no_warnings(iceberg):
    iceberg.append(make_sales(1).to_arrow())
    assert_fits(sw.fit(iceberg, "y", "x", "g").table, make_sales(1))


def delete_with_vector(path, row_indexes):
    """Commit an inline deletion vector, a 64-bit Roaring bitmap, for the table's only file."""
    actions = map(json.loads, get_first_commit_path(path).read_text().splitlines())
    add = next(action["add"] for action in actions if "add" in action)
    count = len(row_indexes)
    bitmap = struct.pack(
        f"<IQIIIHHI{count}H", 1681511377, 1, 0, 12346, 1, 0, count - 1, 16, *row_indexes
    )
    vector = dict(
        storageType="i",
        pathOrInlineDv=base64.z85encode(bitmap).decode(),
        sizeInBytes=len(bitmap),
        cardinality=count,
    )
    commit = [
        dict(remove=dict(path=add["path"], dataChange=True, deletionTimestamp=0)),
        dict(add=add | dict(deletionVector=vector)),
    ]
    (path / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))


@pytest.mark.parametrize(
    ("directory", "key"),
    [("plain", "a"), ("My Data", "a"), ("données", "a"), ("a#b", "a"), ("plain", "a b%:é")],
)
def test_deletion_vectors_apply_under_any_path(tmp_path, directory, key):
    x, path = pl.col("x"), tmp_path / directory / "t"
    y = pl.when(x < 8).then(2 * x + x.sin()).otherwise(-500)
    rows = pl.DataFrame({"x": range(10), "k": key}).with_columns(y=y)
    write_delta(
        path, rows, partition_by=["k"], configuration={"delta.enableDeletionVectors": "true"}
    )
    delete_with_vector(path, [8, 9])
    fits = [sw.fit(source, "y", "x") for source in (path, deltalake.DeltaTable(path))]
    for fit in (*fits, sw.refresh(tmp_path / "state.parquet", path, "y", "x")):
        assert fit.table.select("n", "slope").row(0) == (8, pytest.approx(1.9106177))
        assert fit.augment().collect().height == 8


def test_a_separate_iceberg_data_directory_raises(iceberg, tmp_path):
    with iceberg.transaction() as transaction:
        transaction.set_properties({"write.data.path": (tmp_path / "rows").as_uri()})
    iceberg.append(make_sales(1).to_arrow())
    (first_file,) = (tmp_path / "rows").iterdir()
    iceberg.overwrite(make_sales(2).to_arrow())
    for path in ("rows", "rows/*.parquet"):
        with pytest.raises(sw.SlopewiseError, match="Iceberg format"):
            sw.fit(tmp_path / path, "y", "x")
    assert_fits(sw.fit(iceberg, "y", "x", "g").table, make_sales(2))
    assert_fits(sw.fit(first_file, "y", "x", "g").table, make_sales(1))


def test_iceberg_data_files_are_recognized_by_their_footer(tmp_path):
    table = B.to_arrow().replace_schema_metadata({"iceberg.schema": "{}"})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(sw.SlopewiseError, match="Iceberg format"):
        sw.fit(tmp_path, "y", "x")


@pytest.mark.parametrize(
    "keys",
    [
        pl.Series([None, None], dtype=pl.Int16),
        pl.Series([1.5, None], dtype=pl.Float32),
        pl.Series(["1.50", "2.25"]).cast(pl.Decimal(9, 2)),
        pl.Series([datetime(2025, 1, 1, 9, tzinfo=UTC), None]),
        pl.Series([True, False]),
    ],
    ids=lambda keys: str(keys.dtype),
)
def test_refresh_keeps_the_types_of_delta_partitions(tmp_path, keys):
    rows = B.join(keys.to_frame("k"), how="cross")
    write_delta(tmp_path / "t", rows, partition_by=["k"])
    table = sw.refresh(tmp_path / "state.parquet", tmp_path / "t", "y", "x", "k").table
    assert table["k"].dtype == keys.dtype
    assert_fits(table, rows, "k")
