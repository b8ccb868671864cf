"""CSV and TSV as programs and spreadsheets save them."""

import csv
import gzip
import io
import random
import subprocess
import sys
from datetime import date

import polars as pl
import pytest
from lakes import B, assert_fits

import slopewise as sw
from slopewise.sources import csv_quotes
from slopewise.sources.csv_file import CsvFile
from slopewise.sources.csv_lines import are_rows_complete

CLEAN = "g,x,y\né,1,2\né,2,4\né,3,5\né,4,4\né,5,5\n"
NULL_MARKERS = ["NA", "<NA>", "N/A", "n/a", "#N/A", "NULL", "\\N"]
MANY_ROWS = "g,x,y\n" + "7,1,2\n" * 3_000


@pytest.fixture
def write_csv(tmp_path):
    def write_file(content, name="t[1].csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def build_csv_with_x(values, delimiter=","):
    lines = [f'"{x}"{delimiter}{y}' for x, y in zip(values, B["y"].cast(int))]
    return "\n".join([f"x{delimiter}y", *lines])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, None),
        (CLEAN.replace(",", "\t"), None),
        (CLEAN.replace(",", ";").replace("\n", "\r\n"), None),
        ("\ufeff" + CLEAN, None),
        ("Sales\n\n" + CLEAN, None),
        ("Sales,,\nExported,today,\n,,\n" + CLEAN + ",,\n,,\n", {"skip": 3}),
        ("sep=;\n" + CLEAN.replace(",", ";"), None),
        (CLEAN.replace("\n", ",,\n"), None),
        (CLEAN.replace(",", " , "), None),
        (CLEAN.replace("g,x,y", "G, X ,Y"), None),
        (CLEAN.replace(",2,", ",02,"), None),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace(",", ";").replace("5\n", "5,0\n"), {"decimal": ","}),
        (CLEAN + "é,-99,1\né,1,?\n", {"null": ["-99", "?"]}),
        (CLEAN + "".join(f"é,{marker},1\né,1, {marker}\n" for marker in NULL_MARKERS), None),
        ("Sales,,\nExported,today,\n,,\n" + CLEAN + ",,\n,,\n", None),
        ("Sales, 2024\n\n" + CLEAN.replace(",", ";"), None),
        (CLEAN + "\nSource: the shop\n(5 rows)\n", None),
        (CLEAN.replace("é,3", "   \n\n,,\né,3"), None),
        (CLEAN.replace("\n", "\r\n", 2).replace("4,4\n", "4,4\r"), None),
        (CLEAN.replace("\n", "\r"), None),
        (CLEAN.rstrip(), None),
        (CLEAN.replace("\n", ",\n").replace("y,", "y"), None),
        (CLEAN.replace("\n", ",\n").replace("y,", "y") + "\n", None),
        ('"a long\nname",' + CLEAN.replace("é", "1,é"), None),
        (CLEAN.replace("\n", ",\n").replace("3,5,", "3,5," + "a" * 200_000), None),
        (CLEAN.replace("\n", ',"a\nb, ""c"""\n'), None),
        (CLEAN.replace("\n", ',"as \\"Spark\\", does"\n'), None),
        (CLEAN.replace("\n", ',5" wide\n'), None),
        ("a,b,c\n" + CLEAN, {"skip": 1, "delimiter": ","}),
        (CLEAN.replace("é", ' "é" ').replace("\n", ', "a, b"\n'), None),
        (CLEAN.replace("é", "é\u00a0", 2).replace(",3,", ",\u00a03,"), None),
        (CLEAN.replace("\n", ',"a, \\"b\\""\n') + "é,\\N,1,C:\\\n", None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_every_dialect_gives_the_clean_result(write_csv, content, options):
    fit = sw.fit(write_csv(content), "y", "x", "g", csv=options)
    assert_fits(fit.table, B.with_columns(g=pl.lit("é")))


def test_compressed_and_partitioned(write_csv, tmp_path):
    write_csv(gzip.compress(CLEAN.encode()), "k=007/a.CSV.GZ")
    write_csv("y\tx\n2\t1\n4\t2\n5\t3\n4\t4\n5\t5\n", "k=8/a.tsv")
    rows = pl.concat(B.with_columns(k=pl.lit(k)) for k in ("007", "8"))
    fit = sw.fit(tmp_path, "y", "x", "k")
    assert_fits(fit.table, rows, "k")
    assert fit.augment().collect()["g"].to_list() == ["é"] * 5 + [None] * 5
    assert sw.fit(tmp_path, "y", "x", where="k = '8' and x > 1").table["n"].item() == 4


@pytest.mark.parametrize(
    ("texts", "keys"),
    [
        (["007", "7"], ["007", "7"]),
        (["10", "9"], [9, 10]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["10.0", "2.5"], [2.5, 10.0]),
        (["1" * 25, "1" * 24 + "2"], ["1" * 25, "1" * 24 + "2"]),
        (["#1", "'tis", "NA"], ["#1", "'tis", "NA"]),
        (["New York", "New\u00a0York"], ["New York", "New\u00a0York"]),
        (["TRUE", "false"], [False, True]),
        (["1.2.10", "1.3.10"], ["1.2.10", "1.3.10"]),
        (["F", "no", "yes"], ["F", "no", "yes"]),
        (["31/01/2024", "01/02/2024"], [date(2024, 1, 31), date(2024, 2, 1)]),
    ],
)
def test_keys(write_csv, texts, keys):
    path = write_csv("g,y\n" + "".join(f"{text},1\n" for text in texts))
    assert sw.fit(path, "y", None, "g").table["g"].to_list() == keys


def test_values_beyond_the_sample_affect_the_type(write_csv):
    path = write_csv("g,y\n" + "7,1\n" * 150_000 + '007,1.5\n"a,b",2\n')
    table = sw.fit(path, "y", None, "g").table
    assert dict(zip(table["g"], table["intercept"])) == {"007": 1.5, "7": 1, "a,b": 2}


@pytest.mark.parametrize(
    ("xs", "options", "slope"),
    [
        ([f"2024-01-0{d}" for d in range(1, 6)], None, 0.6),
        ([f"1/{d}/2024" for d in range(11, 16)], None, 0.6),
        ([f"0{d}.01.2024 08:30" for d in range(1, 6)], {"date_format": "%d.%m.%Y %H:%M"}, 0.6),
        ([f"{d}-Jan-2024" for d in range(1, 6)], {"date_format": "%d-%b-%Y"}, 0.6),
        (["FALSE", "false", "TRUE", "true", "True"], None, 5 / 3),
        ([f"2024-01-01T0{d}:00:00.5" for d in range(1, 6)], None, 14.4),
        ([f"2024-01-01T12:00:00-0{d}:00" for d in range(1, 6)], None, 14.4),
        (
            ["2024-01-01 01:00:00", *(f"2024-01-01 00:00:00-0{d}:00" for d in range(2, 6))],
            None,
            14.4,
        ),
        ([f"0{d}/01/24" for d in range(1, 6)], {"date_format": "%d/%m/%y"}, 0.6),
        ([20240130, 20240131, 20240201, 20240202, 20240203], {"date_format": "%Y%m%d"}, 0.6),
        ([f"{d},000.5" for d in range(1, 6)], {"thousands": ","}, 6e-4),
        ([f"{d}.000,5" for d in range(1, 6)], {"thousands": "."}, 6e-4),
        ([1_700_000_000_000_000_000 + 100 * d for d in range(1, 6)], None, 0.006),
    ],
)
def test_dates_and_numbers(write_csv, xs, options, slope):
    fit = sw.fit(write_csv(build_csv_with_x(xs)), "y", "x", csv=options)
    assert fit.table["slope"].item() == pytest.approx(slope)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "é,6,?\n", r"'y' has '\?' on line 7 of .*t\[1\].csv.*'null'"),
        (CLEAN.replace("é,1", "é,one"), "'x' .* 'one'"),
        (build_csv_with_x(["1,5", "2,5"], ";"), "'1,5' .*'decimal'"),
        (build_csv_with_x(["1,500", "2,500"]), "'1,500' .*'thousands'"),
        (build_csv_with_x(["1.500", "900"], ";"), "'1.500'.*'decimal'.*'thousands'"),
        (build_csv_with_x(["$1", "$2"]), r"'\$1'"),
        (build_csv_with_x(["01/02/2024", "02/02/2024"]), "'01/02/2024'.*'date_format'"),
        (build_csv_with_x(["13/02/24", "14/02/24"]), "'13/02/24'.*'date_format'"),
        (build_csv_with_x(["2024-02-28", "2024-02-30"]), "'2024-02-30'"),
        (build_csv_with_x(["2024-02-28", "soon"]), "'soon' on line 3.*'null'"),
        (build_csv_with_x(["yes", "maybe"]), "'maybe' on line 3.*'null'"),
        (build_csv_with_x(["13/01/2024", "15/01/24"]), "year of two digits"),
        ("x;y\n" + "1;2\n" * 30_000 + "1.250;3\n", "'1.250'.*'thousands'"),
        (CLEAN + "g,x,y,z\n" + "a,1,2,3\n" * 3, "line 7: expected 3 fields .* found 4"),
        (CLEAN.replace("g,x,y\n", ""), "line 1 is not the header.*'skip'"),
        ("Title\n\n" + MANY_ROWS + '\n"a\nb",1,1\n7,3,?\n', r"'\?' on line 3007"),
        (MANY_ROWS + "7,1,500,2\n7,1\n7,1,2\n", "line 3002: .*'7,1,500,2'"),
        (MANY_ROWS + "7,1\n7,1,2\n", "line 3002: .*'7,1'"),
        (MANY_ROWS + "North side\n7,1,2\n", "line 3002: .*'North side'"),
        (MANY_ROWS + "7", "line 3002: .*'7'"),
        (MANY_ROWS + '7,1,"2\n7,1,2\n', "line 3002"),
        ('x,y,note\n1,2,"a\n2,3,b\n3,4,"c\n4,5,d\n', "line 2 .* stray quote"),
        (MANY_ROWS.encode() + "é,1,2\n".encode("cp1252"), "'encoding'"),
        (build_csv_with_x(["low", "high"]), "'low'.*contrast"),
        (CLEAN.encode("cp1252"), "'encoding'"),
        (CLEAN.replace("é,3,5", "é,3"), "line 4: expected 3 fields .* found 2"),
        (CLEAN.replace("é,3,5", "é,3,5,5"), "line 4: expected 3 fields .* found 4"),
        (CLEAN.replace("g,x,y", "Y,x, y"), "any of 'Y' and ' y'"),
        (CLEAN.replace("g,x,y", "g,xx,y"), "did you mean 'xx'"),
        (CLEAN + "Total,15,20\n", "line 7 .* labelled 'Total'"),
        (CLEAN + "Total,15,20\n,,\nSource: the shop,,\n", "line 7 .* labelled 'Total'"),
        ("i," + CLEAN.replace("é", "1,é") + "5,Total,15,20\n", "line 7 .* labelled 'Total'"),
        (build_csv_with_x(["1", "#DIV/0!"]), "'null': '#DIV/0!'"),
        ("", "empty"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_invalid_file_names_the_cause(write_csv, content, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(write_csv(content), "y", "x")


def test_text_under_an_expression_is_an_error(write_csv):
    with pytest.raises(sw.SlopewiseError, match="'x'"):
        sw.fit(write_csv(CLEAN + "é,lots,1\n"), "y", pl.col("x") * 2)


def test_an_unused_column_may_be_ambiguous(write_csv):
    path = write_csv(CLEAN.replace("é", "01/02/2024"))
    assert sw.fit(path, "y", "x").augment().collect()["g"][0] == "01/02/2024"


@pytest.mark.parametrize(
    ("where", "n"), [("ok", 1), ("ok != true", 30_001), ("g = 'A12'", 1), ("smokes = 'no'", 2)]
)
def test_where_sees_each_column_as_it_is(write_csv, where, n):
    rows = "7,FALSE,yes,1\n" * 30_000 + "007,TRUE,no,1\nA12,FALSE,no,1\n"
    assert (
        sw.fit(write_csv("g,ok,smokes,y\n" + rows), "y", None, where=where).table["n"].item() == n
    )


def test_a_blank_column_leaves_the_type_to_the_other_files(write_csv, tmp_path):
    write_csv("g,y\n2,1\n10,1\n", "0.csv")
    write_csv("g,y\n,1\n", "1.csv")
    assert sw.fit(tmp_path, "y", None, "g", where="g > 1").table["g"].to_list() == [2, 10]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["1,500", "1,5"], {"thousands": ","}, "'1,5' on line 3"),
        (["1/2/25", "2/2/25"], {"date_format": "%d/%m/%Y"}, "two digits"),
    ],
)
def test_option_that_contradicts_the_values(write_csv, texts, options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(write_csv(build_csv_with_x(texts)), "y", "x", csv=options)


def test_augment_passes_through_long_codes_and_late_text(write_csv):
    code = "89014103211118510720"
    path = write_csv("id,note,y\n" + f"{code},1.5,1\n" * 30_000 + f"{code},n/a,2\n")
    assert sw.fit(path, "y", None).augment().collect().row(-1)[:3] == (code, "n/a", 2)


def test_a_regular_file_is_scanned_once(write_csv, monkeypatch):
    scans, scan = [], CsvFile.scan_with_polars
    monkeypatch.setattr(
        CsvFile, "scan_with_polars", lambda *arguments: scans.append(1) or scan(*arguments)
    )
    monkeypatch.setattr(CsvFile, "read_batches", None)
    path = write_csv("g,x,y\n" + "".join(f'"a,{i % 2}",{i},{i * i % 7}\n' for i in range(3_000)))
    assert_fits(sw.fit(path, "y", "x", "g").table, pl.read_csv(path, glob=False))
    assert len(scans) == 1


@pytest.mark.parametrize(
    ("late", "keys", "dropped"),
    [
        ("7,NA,1", [7], 1),
        ("7,1.5,1", [7], 0),
        ("NA,1,1", ["7", "NA"], 0),
        ("+7,1,1", ["+7", "7"], 0),
        ("7.5,1,1", [7.0, 7.5], 0),
        (",,", [7], 0),
        (" 7 ,1,1", [7], 0),
    ],
)
def test_a_late_value_counts_as_an_early_one_does(write_csv, late, keys, dropped):
    fit = sw.fit(write_csv(f"{MANY_ROWS}{late}\n7,2,3\n"), "y", "x", "g")
    assert (fit.table["g"].to_list(), fit.table["n_dropped"].sum()) == (keys, dropped)
    assert fit.augment().collect().height == fit.table["n"].sum() + dropped


def test_a_row_that_where_filters_out_still_types_the_key(write_csv):
    fit = sw.fit(write_csv(MANY_ROWS + "007,0,1\n7,2,3\n"), "y", "x", "g", where="x > 0")
    assert fit.table["g"].to_list() == ["7"]
    assert fit.augment().collect().height == 3_001


def test_a_late_date_determines_the_order_of_day_and_month(write_csv):
    path = write_csv("g,y\n" + "01/02/2024,1\n" * 3_000 + "01/13/2024,1\n")
    assert sw.fit(path, "y", None, "g").table["g"].to_list() == [date(2024, 1, d) for d in (2, 13)]


def test_missing_values_under_an_expression_and_a_filter(write_csv):
    path = write_csv(CLEAN.replace("é", "NA") + "NA,NA,1\nUS,1,1\n")
    row = sw.fit(path, "y", pl.col("x") * 2, where="g = 'NA'").table.row(0, named=True)
    assert (row["slope"], row["n_dropped"]) == (pytest.approx(0.3), 1)


def test_a_control_is_a_number_and_an_absorbed_column_a_key(write_csv):
    rows = zip(
        ["a"] * 4 + ["07"] * 4 + ["7"] * 4,
        "1234" * 3,
        "124325374486",
        [2, 3, 7, 4, 1, 6, 5, 9, 6, 5, 12, 8],
        "011011000101",
    )
    lines = "".join(f"{unit},{t},{x},{y},0{z}\n" for unit, t, x, y, z in rows)
    path = write_csv(f"unit,t,x,y,z\n{lines}7,,1,1,NA\n")
    assert sw.fit(path, "y", "x", controls="z").table["slope"].item() == pytest.approx(1.3771626)
    absorbed = sw.fit(path, "y", "x", absorb=["unit", "t"])
    assert absorbed.table["slope"].item() == pytest.approx(1.4156627)


def test_fields_are_counted_as_the_csv_module_counts_them():
    generator = random.Random(1)
    cells = ["", "1", "22", "x" * 70, 'a,"b', "c\nd,"]
    for _ in range(300):
        width = generator.randint(2, 5)
        widths = generator.choices(
            [width, width - 1, width + 1], [30, 1, 1], k=generator.randint(1, 25)
        )
        rows = [generator.choices(cells[: generator.randint(3, 6)], k=k) for k in widths]
        csv.writer(
            text := io.StringIO(), lineterminator=generator.choice(["\n", "\r\n"])
        ).writerows(rows)
        expected = all(len(row) == width and any(row) for row in rows)
        assert are_rows_complete(text.getvalue().encode(), ",", width) == expected


def test_a_late_quote_that_spark_escaped(write_csv):
    path = write_csv(MANY_ROWS + '"a \\"b",1,2\n')
    with pytest.raises(sw.SlopewiseError, match=r"line 3002 .*'escape'"):
        sw.fit(path, "y", "x", "g")
    assert sw.fit(path, "y", "x", "g", csv={"escape": "\\"}).table["g"].to_list() == ["7", 'a "b']


def test_sparks_backslash_counts_only_inside_quotes(write_csv, monkeypatch):
    monkeypatch.setattr(csv_quotes, "_BLOCK_CHARACTERS", 5)
    cells = [r'"\"a\", b"', '"a\n\\\\\nb\\\\"', r"a\\b", r"a\b", "ab"]
    path = write_csv("g,y\n" + "".join(f"{cell},1\n" for cell in cells))
    labels = ['"a", b', "a\n\\\nb\\", r"a\\b", r"a\b", "ab"]
    assert sw.fit(path, "y", None, "g").table["g"].to_list() == labels


def test_a_title_that_is_a_columns_name(write_csv):
    assert sw.fit(write_csv("y\n" + CLEAN), "y", None).table["intercept"].item() == 4


def test_multiline_cells_throughout(write_csv):
    path = write_csv("y;note\n" + '2;"one,\ntwo"\n' * 1_000)
    assert sw.fit(path, "y", None).table.select("n", "intercept").row(0) == (1_000, 2)


def test_header_without_rows(write_csv):
    assert sw.fit(write_csv("x,y\n"), "y", "x").table["status"].item() == "too_few_rows"


def test_an_unknown_option(write_csv):
    with pytest.raises(sw.SlopewiseError, match=r"'sep' is not valid.*'delimiter'"):
        sw.fit(write_csv(CLEAN), "y", "x", csv={"sep": ";"})


def build_factor_csv(levels, *, leading_rows=0):
    """The first three rows have slope 1.5. Leading rows have no y, and fill the sample."""
    rows = zip(levels, [1, 2, 3, 1, 3], [2, 4, 5, 30, 5])
    return (
        "f,x,y\n"
        + f"{levels[0]},1,\n" * leading_rows
        + "".join(f"{f},{x},{y}\n" for f, x, y in rows)
    )


@pytest.mark.parametrize("leading_rows", [0, 2_000])
@pytest.mark.parametrize("option", ["absorb", "cluster"])
@pytest.mark.parametrize(
    ("level", "marker"),
    [("1", "NA"), ("1e+05", "NA"), ("02134", " #N/A"), ("2.5", "\\N"), ("2024-01-31", "NULL")],
)
def test_null_marker_among_numbers_is_missing(write_csv, level, marker, option, leading_rows):
    path = write_csv(build_factor_csv([level] * 3 + [marker] * 2, leading_rows=leading_rows))
    table = sw.fit(path, "y", "x", **{option: "f"}).table
    assert table.select("n", "slope").row(0) == (3, pytest.approx(1.5))


@pytest.mark.parametrize(
    "options",
    [
        dict(absorb=pl.selectors.starts_with("f")),
        dict(absorb="f", weights=pl.nth(1) * 0 + 1),
        dict(absorb="f", where=pl.all_horizontal(pl.selectors.numeric() > 0)),
    ],
)
def test_null_marker_is_missing_in_a_model_with_a_selector(write_csv, options):
    path = write_csv(build_factor_csv([1, 1, 1, "NA", "NA"]))
    table = sw.fit(path, "y", "x", se="hc1", **options).table
    assert table.select("n", "slope").row(0) == (3, pytest.approx(1.5))


def test_null_marker_among_numeric_categories_is_missing(write_csv):
    table = sw.contrast(write_csv(build_factor_csv([1, 1, 2, 2, "NA"])), "y", "f").table
    assert table.select("category", "difference").rows() == [(2, pytest.approx(14.5))]


@pytest.mark.parametrize("leading_rows", [0, 2_000])
def test_null_marker_among_labels_is_ambiguous(write_csv, leading_rows):
    path = write_csv(build_factor_csv(["a"] * 3 + ["NA"] * 2, leading_rows=leading_rows))
    message = f"'NA' on line {leading_rows + 5} .*'null': 'NA'.*'not_null': 'NA'"
    for option in ("absorb", "cluster"):
        with pytest.raises(sw.SlopewiseError, match=message):
            sw.fit(path, "y", "x", **{option: "f"})
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.contrast(path, "y", "f")
    for option, slope in (("null", 1.5), ("not_null", -5.5)):
        table = sw.fit(path, "y", "x", absorb="f", csv={option: "NA"}).table
        assert table["slope"].item() == pytest.approx(slope)
    assert sw.fit(path, "y", "x", by="f").table["f"].to_list() == ["NA", "a"]


def test_null_marker_is_judged_over_all_files(write_csv, tmp_path):
    write_csv(build_factor_csv(["1"] * 5), "data/0.csv")
    write_csv(build_factor_csv(["NA"] * 5), "data/1.csv")
    arguments = (tmp_path / "state", tmp_path / "data", "y", "x")
    assert sw.refresh(*arguments, absorb="f").table.select("n", "n_dropped").row(0) == (5, 5)
    write_csv(build_factor_csv(["a"] * 5), "data/2.csv")
    with pytest.raises(sw.SlopewiseError, match=r"1\.csv, among text labels"):
        sw.refresh(*arguments, absorb="f")


@pytest.mark.parametrize("leading_rows", [0, 2_000])
@pytest.mark.parametrize(
    ("suffix", "date_format"), [("", "%m/%d/%y"), ("", "%D"), (" 09:30", "%m/%d/%y %H:%M")]
)
def test_two_digit_year_in_the_future(write_csv, suffix, date_format, leading_rows):
    years = [80] * leading_rows + [70, 68]
    path = write_csv("x,y\n" + "".join(f"1/1/{year}{suffix},1\n" for year in years))
    for options in (dict(x="x"), dict(x=None, by="x"), dict(x=None, where="x > '1975-01-01'")):
        with pytest.raises(sw.SlopewiseError, match=f"68.* line {leading_rows + 3} .* future"):
            sw.fit(path, "y", **options, csv={"date_format": date_format})


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("5,372.74", "give csv={'thousands': ','}"),
        ("5,58", "give csv={'decimal': ','}"),
        ("5,372", "give csv={'decimal': ','} or csv={'thousands': ','}"),
        ("5.372,74", "give csv={'thousands': '.'}"),
        ("5'372.74", """give csv={'thousands': "'"}"""),
        ("5 372,74", "give csv={'decimal': ','} with csv['thousands']"),
        ("$5", "with %y for a year of two digits"),
    ],
)
def test_a_formatted_number_is_never_suggested_as_null(write_csv, text, fix):
    with pytest.raises(sw.SlopewiseError) as raised:
        sw.fit(write_csv(build_csv_with_x(["1", text])), "y", "x")
    assert str(raised.value).endswith(fix) and "'null'" not in str(raised.value)


def test_field_size_limit_of_the_process_is_unchanged(write_csv):
    path = write_csv("y,note\n1," + "a" * 200_000 + "\n")
    script = (
        "import csv, sys; csv.field_size_limit(100); import slopewise; "
        "slopewise.fit(sys.argv[1], 'y', None); print(csv.field_size_limit())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path]).strip() == b"100"
