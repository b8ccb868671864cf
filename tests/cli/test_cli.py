"""The command line."""

import csv
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import duckdb
import polars as pl
import pytest
from lakes import B, assert_fits, make_sales, write_parquet
from polars.testing import assert_frame_equal
from references import PANEL, approx

import slopewise as sw
from slopewise.cli import main, terminal
from slopewise.cli.error_messages import format_with_flags

FIT = "fit lake --y y --x x"
ON_PANEL = "fit panel --y y --x x"
ROLLING = "rolling panel --y y --x x --by unit --order-by t"


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_parquet(tmp_path / "lake" / "a.parquet", make_sales(1))
    write_parquet(tmp_path / "b.parquet", B.with_columns(c=pl.Series(list("aabbc")), w=pl.col("x")))

    write_parquet(tmp_path / "panel" / "a.parquet", PANEL)

    def run_cli(command_line):
        try:
            code = main(shlex.split(command_line))
        except SystemExit as system_exit:
            code = system_exit.code
        return code, *capsys.readouterr()

    return run_cli


def test_a_table(run_cli):
    code, out, stderr = run_cli("fit b.parquet --y y --x x")
    log = "slopewise: read 1 file from b.parquet; rows used: 5, dropped: 0; wrote 1 row to standard"
    assert code == 0 and re.fullmatch(log + r" output; \d+\.\d s\n", stderr)
    assert out.splitlines()[-1].split()[:5] == ["5", "2.2", "0.6", "0.283", "0.124"]


@pytest.mark.parametrize("output_format", ["parquet", "csv", "json"])
def test_out(run_cli, output_format):
    assert run_cli(f"{FIT} --by g --out fit.{output_format} --quiet") == (0, "", "")
    assert_fits(getattr(pl, f"read_{output_format}")(f"fit.{output_format}"), make_sales(1))


@pytest.mark.parametrize(
    ("flags", "column", "value"),
    [
        ("--x x --se hc3", "slope_se", 0.4297603),
        ("--x x --cluster c --se cr1", "slope_se", 0.1743560),
        ("--x x --weights w", "slope", 3 / 7),
        ("--x x --no-intercept", "slope", 66 / 55),
        ("--x x --log x", "slope", 1.6763037),
        ("--x x --absorb c", "slope", 0.5),
        ("--x x --se hac --order-by x --lags 0", "slope_se", 0.2394438),
        ("--x x --where 'x < 3'", "slope", 2),
        ("--x x --where 'x < 4 or x > 9' --where 'x > 1'", "slope", 1),
        ("--x x --se HC3", "slope_se", 0.4297603),
        ("--x x --log X", "slope", 1.6763037),
        ("--x x --level 0.9", "slope_high", 0.6 + 2.353363435 * 0.2828427125),
        ("", "intercept", 4),
    ],
)
def test_options(run_cli, flags, column, value):
    _, out, _ = run_cli(f"fit b.parquet --y y {flags} --format csv")
    assert pl.read_csv(out.encode())[column].item() == pytest.approx(value)


def test_contrast(run_cli, tmp_path):
    (tmp_path / "c.csv").write_text("k;y\na b;1,0\na b;3\nc d;4\nc d;6\n")
    command_line = "contrast c.csv --y y --category k --reference 'c d' --decimal ,"
    assert run_cli(command_line)[1].splitlines()[-1].split()[4:6] == ["-3", "1.41"]
    assert pl.read_json(run_cli(f"{command_line} --anova --format json")[1].encode())[
        "f"
    ].item() == pytest.approx(4.5)


def test_a_report_has_its_title_and_advice_as_flags(run_cli, tmp_path):
    year = pl.Series("the year", range(1960, 2020))
    frame = pl.DataFrame([year, pl.Series("y", (year / 5).sin() + 2)])
    both = pl.concat([frame.with_columns(g=0), frame.with_columns(pl.col("y") - 2, g=1)])
    write_parquet(tmp_path / "trend.parquet", both)
    run_cli("fit trend.parquet --y y --x 'the year' --by g --log y --report r.html --title A<b")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<h1>A&lt;b</h1>" in page and """pass --where '"y" &gt; 0'.""" in page
    assert "with --se ar1 and --order-by 'the year'." in page
    assert run_cli(f"{FIT} --title A")[::2] == (1, "slopewise: --title applies only to --report\n")


def test_state_and_report(run_cli, tmp_path):
    command_line = f"{FIT} --by g --state s.parquet --out fit.parquet"
    run_cli(command_line)
    assert "read 0 of 1 files from lake;" in run_cli(command_line)[2]
    write_parquet(tmp_path / "lake" / "b.parquet", make_sales(2))
    code, _, log = run_cli(f"{command_line} --report r.html")
    assert code == 0 and "read 1 of 2 files" in log
    assert "rows to fit.parquet, report r.html, state s.parquet;" in log
    assert_fits(pl.read_parquet("fit.parquet"), pl.concat([make_sales(1), make_sales(2)]))
    assert "<html" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("", "required: COMMAND"),
        ("fit lake --x x", "required: --y"),
        ("fit none --y y", "none does not exist"),
        ("fit lake --y yy", "did you mean 'y'"),
        ("fit lake --y g", "is text"),
        (f"{FIT} --x y", "--x takes one value, and is given twice"),
        (f"{FIT} --se classical --se hc1", "--se takes one value"),
        (f"{FIT} --out a.csv --out b.csv", "--out takes one value"),
        (f"{FIT} --skip 1 --skip 2", "--skip takes one value"),
        (f"{FIT} --tidy --shrink", "not allowed with"),
        (f"{FIT} --within g", "only to --shrink"),
        (f"{FIT} --shrink --report r.html", "--shrink needs"),
        ("fit lake --y y --x g", "use slopewise contrast --category"),
        (f"{FIT} --controls g --state s", "--absorb"),
        (f"{FIT} --controls x", "--x x is among the controls"),
        (f"{FIT} --se ar1", "--se ar1 needs --order-by,"),
        (f"{FIT} --lags 2", "--lags applies only to --se hac"),
        (f"{FIT} --se hac --order-by g", "for CSV give --date-format"),
        (f"{FIT} --cluster g --se hc3", "--cluster cannot be combined with --se hc3; omit --se"),
        ("fit lake --y y --no-intercept", "no --x with --no-intercept"),
        (f"{ON_PANEL} --absorb unit t --se hc2", "use --se hc1 or --cluster"),
        (f"{ON_PANEL} --absorb unit t z", "--absorb takes one or two"),
        (f"{ON_PANEL} --se ar1 --order-by t", "key to --by, or use --se hac"),
        (f"{ROLLING} --window 3M", "--window 3M is not valid"),
        (f"{ROLLING} --window 2 --min-rows 3", "--min-rows 3 is more than --window 2"),
        (f"{FIT} --se hc9", "invalid choice"),
        (f"{FIT} --level 95", "such as 0.95"),
        (f"{FIT} --where 'x >'", "not a valid SQL"),
        (f"{FIT} --where 'g > 1'", "lake"),
        (f"{FIT} --decimal ,", "does not apply"),
        (f"{FIT} --storage-option oops", "NAME=VALUE"),
        (f"{FIT} --storage secret_key=hunter2", "secret_key=***"),
        (
            f"{FIT} --state s.parquet --se hc3",
            "--se hc3 cannot be served from stored moments; omit --state",
        ),
        (
            f"{FIT} --where 'x > 1e9' --out b.parquet --report r.html",
            "--where 'x > 1e9' matches no",
        ),
        (f"{FIT} --where 'x > 1e9' --by g --shrink", "matches no row"),
        (f"{FIT} --where 'x > 1e9' --state s.parquet --out b.parquet", "matches no row"),
        (f"{ROLLING} --where 'x > 1e9' --out b.parquet", "matches no row"),
        ("contrast panel --y y --category z --where 'x > 1e9' --out b.parquet", "matches no row"),
        (f"{FIT} --out r.csv --report R.CSV", "are both"),
        (f"{FIT} --state b.parquet", "not a slopewise state"),
        (f"{FIT} --out fit.xlsx", "must end in"),
        (f"{FIT} --out no/fit.csv", "does not exist"),
        (f"{FIT} --out lake/a.parquet", "is an input"),
        (f"{FIT} --out lake/fit.csv", "is an input"),
        (f"{FIT} --report lake/../lake/a.parquet", "is an input"),
        (f"{FIT} --report lake", "is a directory"),
        (f"{FIT} --out s.parquet --state ./s.parquet", "are both"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(run_cli, tmp_path, command_line, message):
    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = snapshot_files()
    code, out, stderr = run_cli(command_line)
    assert code in (1, 2) and out == ""
    assert message in stderr and stderr.count("\n") == 1
    assert snapshot_files() == before


def read_result(run_cli, command_line):
    code, out, stderr = run_cli(f"{command_line} --format csv")
    assert code == 0, stderr
    return pl.read_csv(out.encode())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--controls z", dict(slope=1.3771626, z_estimate=-0.6447520, z_se=0.5479195)),
        ("--controls z --state s.parquet", dict(slope_se=0.1356903, z_se=0.5479195)),
        ("--absorb unit t", dict(slope=1.4156627, slope_se=0.1602681)),
        ("--absorb unit --absorb t --cluster unit --se cr1", dict(slope_se=0.0249179)),
        ("--absorb unit --cluster unit --se cr1 --state s.parquet", dict(slope_se=0.0747466)),
    ],
)
def test_controls_and_fixed_effects(run_cli, flags, expected):
    actual = read_result(run_cli, f"{ON_PANEL} {flags}").select(*expected).row(0, named=True)
    assert actual == approx(expected, 2e-6)


def test_the_controls_in_each_format(run_cli, tmp_path):
    for output_format in ("parquet", "json"):
        run_cli(f"{ON_PANEL} --controls z --out fit.{output_format}")
        ((control,),) = getattr(pl, f"read_{output_format}")(f"fit.{output_format}")[
            "controls"
        ].to_list()
        assert (control["term"], control["se"]) == ("z", approx(0.5479195, 1e-6))
    assert (
        "controlling for z" in (out := run_cli(f"{ON_PANEL} --controls z")[1]) and "--tidy" in out
    )
    assert run_cli(f"{ON_PANEL} --controls z --tidy")[1].splitlines()[-1].split()[:3] == [
        "z",
        "-0.645",
        "0.548",
    ]
    write_parquet(tmp_path / "named.parquet", PANEL.rename({"z": "slope"}))
    table = read_result(run_cli, "fit named.parquet --y y --x x --controls slope")
    assert table.select("slope_se", "slope_2_se").row(0) == approx((0.1356903, 0.5479195), 1e-6)


def test_tables_equal_those_of_the_library(run_cli, tmp_path):
    rows = pl.concat([make_sales(i).with_columns(h=i % 2, i=i) for i in range(4)])
    rows = rows.with_columns(t=pl.date(2020, 1, 1) + pl.duration(days=pl.int_range(pl.len())))
    write_parquet(tmp_path / "s.parquet", rows)
    fit, command_line = (
        sw.fit(rows, "y", "x", ["h", "g", "i"]),
        "fit s.parquet --y y --x x --by h g i",
    )
    contrast = sw.contrast(PANEL, "y", "z", controls="x", absorb="unit")
    adjusted = "contrast panel --y y --category z --controls x --absorb unit"
    tables = {
        f"{command_line} --tidy": fit.tidy(),
        f"{command_line} --shrink": fit.shrink(),
        f"{command_line} --shrink --within h": fit.shrink(within="h"),
        "fit s.parquet --y y --x t --se AR1 --order-by t --per Decade": sw.fit(
            rows, "y", "t", se="ar1", order_by="t", per="decade"
        ).table,
        adjusted: contrast.table,
        f"{adjusted} --lift": contrast.lift(),
        "rolling s.parquet --y y --x x --order-by t --window 9D --min-rows 4": sw.rolling(
            rows, "y", "x", order_by="t", window="9d", min_rows=4
        ),
    }
    for command, expected in tables.items():
        code, shown, _ = run_cli(f"{command} --out t.parquet --format TABLE")
        assert code == 0 and len(shown.splitlines()) > min(expected.height, 60)
        assert_frame_equal(pl.read_parquet("t.parquet"), expected)


def test_rolling(run_cli):
    table = read_result(run_cli, "rolling panel --y y --x x --controls z --order-by t")
    assert table.select("slope", "z_se").row(-1) == approx((1.3771626, 0.5479195), 1e-6)
    shown = run_cli(f"{ROLLING} --window 2")[1].splitlines()
    assert shown[-1].split()[:5] == ["c", "4", "2", "-4", "2"]


def test_a_damaged_state_is_one_plain_note(run_cli, tmp_path):
    run_cli(f"{FIT} --by g --state s.parquet")
    content = bytearray((tmp_path / "s.parquet").read_bytes())
    content[40] ^= 1
    (tmp_path / "s.parquet").write_bytes(content)
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        stderr = run_cli(f"{FIT} --by g --state s.parquet --quiet")[2]
    assert stderr == "the state s.parquet was corrupt, and has been rebuilt from the source\n"


def test_the_log_contains_no_secret(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "synthetic-secret")
    write_parquet(tmp_path / "synthetic-secret.parquet", B)
    assert "from ***.parquet;" in run_cli("fit synthetic-secret.parquet --y y")[2]


@pytest.mark.parametrize(
    "message",
    [
        "column 'se=1 order_by' not found in lake/level=3/x=1; did you mean 'use slopewise.fit'?",
        "level=3/a.parquet does not exist",
    ],
)
def test_the_users_text_is_not_turned_into_flags(message):
    assert format_with_flags(sw.SlopewiseError(message)) == message


def test_ctrl_c_is_one_line_when_an_engine_wraps_it(run_cli, monkeypatch):
    def interrupted_fit(*_, **__):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None

    monkeypatch.setattr(sw, "fit", interrupted_fit)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run_cli(FIT) == (130, "", "slopewise: interrupted\n")
    finally:
        signal.signal(signal.SIGINT, before)


def test_formulas_stay_text_in_csv(run_cli, tmp_path):
    labels = ["=1+1", "+a", "-2+3", "@b", "\tc", "-5", "plain"]
    write_parquet(tmp_path / "f.parquet", pl.DataFrame({"=g": labels, "y": -1.0}))
    run_cli("fit f.parquet --y y --by =g --out f.csv")
    rows = list(csv.DictReader((tmp_path / "f.csv").read_text().splitlines()))
    assert {row["'=g"] for row in rows} == {"'" + label for label in labels[:5]} | {"-5", "plain"}


@pytest.mark.parametrize(
    "command_line",
    ["fit e.parquet --y y --by G", "contrast e.parquet --y y --category G", "fit e.parquet --y q"],
)
@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
def test_control_characters_do_not_reach_a_terminal(
    run_cli, tmp_path, monkeypatch, command_line, output_format
):
    name = "g\x1b[0m"
    write_parquet(
        tmp_path / "e.parquet", pl.DataFrame({name: ["a\x1b[2J\x07", "b\x9b\r\u202e"], "y": 1.0})
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, out, stderr = run_cli(f"{command_line.replace('G', name)} --format {output_format}")
    assert out + stderr and (out + stderr).replace("\n", "").isprintable()


def test_the_advice_on_nonpositive_y_works(run_cli, tmp_path):
    rows = pl.DataFrame({"x": [1, 2, 3, 4], "Net pay": [1, 2, 4, 0]})
    write_parquet(tmp_path / "p.parquet", rows)
    command_line = "fit p.parquet --y 'Net pay' --x x --log y --format csv"
    advice = run_cli(command_line)[2].partition("add ")[2].partition(". ")[0]
    slope = pl.read_csv(run_cli(f"{command_line} {advice}")[1].encode())["slope"].item()
    assert slope == pytest.approx(0.6931471806)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_for_terminals(monkeypatch, is_terminal):
    shown = threading.Event()
    monkeypatch.setattr(terminal, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys.stderr, "write", lambda text: "fitting" in text and shown.set())
    with terminal.show_progress("fitting"):
        assert shown.wait(30 if is_terminal else 0.1) == is_terminal


def test_sql(run_cli):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute(run_cli("sql")[1])
        assert db.sql("select slr_fit(y, x).slope from B").fetchall()[0] == pytest.approx((0.6,))


def test_demo(run_cli):
    code, out, _ = run_cli("demo")
    assert code == 0 and "slope" in out


def test_help_imports_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "slopewise", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--state" in done.stdout
    assert not any(name in done.stderr for name in ("polars", "duckdb", "numpy"))


def test_piped_output_is_utf8_in_any_locale(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", pl.DataFrame({"g": ["Zürich"], "y": 1.0}))
    command = [sys.executable, "-m", "slopewise", "fit", path, "--y=y", "--by=g", "--format=csv"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "Zürich".encode() in done.stdout


def test_closed_pipe_is_not_an_error(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", pl.DataFrame({"g": range(20_000), "y": 1.0}))
    command = [sys.executable, "-m", "slopewise", "fit", path, "--y=y", "--by=g", "--format=csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout.readline().startswith(b"g,n,")
        child.stdout.close()
        assert b"Error" not in child.stderr.read()


def test_state_is_kept_when_the_filter_stops_matching(run_cli, tmp_path):
    command_line = f"{FIT} --where 'x > 0' --state s.parquet --out fit.csv"
    assert run_cli(command_line)[0] == 0
    outputs = [tmp_path / "s.parquet", tmp_path / "fit.csv", *tmp_path.glob(".*/*")]
    before = [path.read_bytes() for path in outputs]
    write_parquet(tmp_path / "lake" / "a.parquet", make_sales(1).with_columns(x=-pl.col("x").abs()))
    assert run_cli(command_line)[0] == 1
    assert [path.read_bytes() for path in outputs] == before


@pytest.mark.parametrize("flag", ["--out", "--report", "--state"])
@pytest.mark.parametrize("create_link", [Path.hardlink_to, Path.symlink_to])
def test_a_link_to_an_input_is_not_an_output(run_cli, tmp_path, create_link, flag):
    create_link(tmp_path / "link.parquet", tmp_path / "lake" / "a.parquet")
    for source, output in (("lake", "link.parquet"), ("link.parquet", "lake/a.parquet")):
        code, _, stderr = run_cli(f"fit b.parquet {source} --y y {flag} {output}")
        assert code == 1 and "is an input" in stderr


@pytest.mark.parametrize("create_link", [Path.hardlink_to, Path.symlink_to])
def test_linked_outputs_are_one_file(run_cli, tmp_path, create_link):
    create_link(tmp_path / "link.html", tmp_path / "b.parquet")
    assert "are both" in run_cli(f"{FIT} --out b.parquet --report link.html")[2]


@pytest.mark.parametrize("output", ["lake/A.parquet", "LAKE/a.parquet", "LAKE/new.parquet"])
def test_an_input_on_a_case_insensitive_file_system(run_cli, tmp_path, monkeypatch, output):
    real_stat, root = os.stat, str(tmp_path)

    def stat_ignoring_case(path, **options):
        if str(path).startswith(root):
            path = root + str(path).removeprefix(root).lower()
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_ignoring_case)
    monkeypatch.setattr(os, "access", lambda *_: True)
    monkeypatch.setattr(Path, "is_dir", lambda path: not path.suffix)
    assert "is an input" in run_cli(f"{FIT} --out {output}")[2]


def test_csv_options_are_suggested_as_flags(run_cli, tmp_path):
    (tmp_path / "r.csv").write_text("f,x,y\na,1,2\na,2,4\na,3,5\nNA,1,30\nNA,3,5\n")
    command_line = "fit r.csv --y y --x x --absorb f"
    stderr = run_cli(command_line)[2]
    for flag, slope in (("--null NA", 1.5), ("--not-null NA", -5.5)):
        assert flag in stderr
        assert read_result(run_cli, f"{command_line} {flag}")["slope"].item() == pytest.approx(
            slope
        )


def test_help_uses_standard_terms(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    help_text = run_cli("fit --help")[1]
    for term in ("confidence level", "heteroskedasticity-robust", "covariates", "fixed effects"):
        assert term in help_text
