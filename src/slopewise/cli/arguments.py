"""The commands and their flags.

A flag named after a parameter of the library call, such as --order-by for `order_by`, is passed to
that call with no further code. A flag that is not given leaves the library's default in effect.
"""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn, get_args

from slopewise import __version__
from slopewise.cli.error_messages import format_flag
from slopewise.cli.terminal import escape_control_characters
from slopewise.errors import Option, SlopewiseError
from slopewise.model.csv_options import CSV_OPTION_HELP, LIST_OPTIONS
from slopewise.model.options import SERIAL_VCOV_TYPES, Log, Per, VcovType

type FlagGroup = argparse._ArgumentGroup

EXIT_SLOPE_CHANGED = 3

# Each of these flags has an effect only together with another.
_FLAG_DEPENDENCIES = {
    "within": ("shrink", "pool"),
    "title": ("report",),
    "window": ("state",),
    "fail_on_change": ("compare_within",),
}


class _StoreOnce(argparse.Action):
    """Store a flag's value and reject a second one, which argparse would silently prefer."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        seen_flags = vars(namespace).setdefault("seen_flags", set())
        if self.dest in seen_flags:
            parser.error(f"{flag} takes one value, and is given twice")
        seen_flags.add(self.dest)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        # A mistyped --storage-option would be echoed with its value.
        message = re.sub(r"(?i)((?:key|secret|token|password)\w*=)\S+", r"\1***", message)
        self.exit(2, f"slopewise: {escape_control_characters(message)}; see {self.prog} --help\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="slopewise", description="One linear regression per group.")
    parser.add_argument("--version", action="version", version=f"slopewise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    _add_fit_flags(add_command("fit", "regress y on x in each group"))
    _add_contrast_flags(add_command("contrast", "compare the means of categories in each group"))
    _add_rolling_flags(add_command("rolling", "regress y on x in each row's trailing window"))
    add_command("sql", "print the macros for DuckDB").add_argument(
        "--dbt", action="store_true", help="as a dbt macro that installs them from on-run-start"
    )
    add_command("demo", "fit a synthetic file with both engines")
    return parser


def _add_column(group: FlagGroup, flag: str, help_text: str, **settings: Any) -> None:
    group.add_argument(flag, metavar="COLUMN", help=help_text, **settings)


def _add_columns(group: FlagGroup, flag: str, help_text: str) -> None:
    _add_column(group, flag, help_text, nargs="+", action="extend", default=[])


def _add_choice(group: FlagGroup, flag: str, choices: Sequence[str], help_text: str) -> None:
    group.add_argument(flag, choices=choices, type=str.lower, help=help_text)


def _parse_window(text: str) -> int | str:
    """A capital M is kept, and so rejected later: it may mean months, and m means minutes."""
    if re.fullmatch(r"-?[0-9]+", text):
        return int(text)
    return text if re.search("M(?![OSos])", text) else text.lower()


def _add_fit_flags(command: argparse.ArgumentParser) -> None:
    model, output = _add_common_flags(command, get_args(Log))
    _add_regressor_flags(model)
    _add_inference_flags(model, serial=True)
    _add_column(model, "--shared-effects", "a column whose fixed effects all groups share")
    _add_column(model, "--order-by", "the time column, for --se hac or ar1, --window or --pool")
    model.add_argument("--lags", type=int, metavar="N", help="the lags for --se hac or --pool")
    model.add_argument(
        "--window", type=_parse_window, help="with --state, fit only the latest days, such as 90d"
    )
    table = output.add_mutually_exclusive_group()
    table.add_argument("--tidy", action="store_true", help="give one row per group and term")
    table.add_argument(
        "--shrink", action="store_true", help="give empirical Bayes slopes, for ranking"
    )
    table.add_argument("--pool", action="store_true", help="give the groups' average coefficients")
    _add_columns(table, "--compare-within", "test for equal slopes within each value of these keys")
    _add_columns(output, "--within", "keys whose values --shrink and --pool treat separately")
    output.add_argument(
        "--fail-on-change",
        action="store_true",
        help=f"exit with status {EXIT_SLOPE_CHANGED} if --compare-within finds unequal slopes",
    )
    output.add_argument("--report", metavar="FILE", help="write an HTML report with charts")
    output.add_argument("--title", metavar="TEXT", help="the heading of --report")
    output.add_argument(
        "--state", metavar="FILE", help="store moments here, and read only new or changed files"
    )


def _add_contrast_flags(command: argparse.ArgumentParser) -> None:
    model, output = _add_common_flags(command, ["y"])
    _add_column(model, "--category", "the categorical column to compare by", required=True)
    model.add_argument(
        "--reference", metavar="VALUE", help="the reference category (default: the first, sorted)"
    )
    _add_inference_flags(model, serial=False)
    table = output.add_mutually_exclusive_group()
    table.add_argument("--anova", action="store_true", help="give each group's F test")
    table.add_argument(
        "--lift",
        action="store_true",
        help="give differences relative to the reference's mean (with --log y, its geometric mean)",
    )


def _add_rolling_flags(command: argparse.ArgumentParser) -> None:
    model, _ = _add_common_flags(command, get_args(Log))
    _add_regressor_flags(model)
    _add_column(model, "--order-by", "the time column", required=True)
    model.add_argument(
        "--window",
        type=_parse_window,
        help="a row count, or a duration such as 30d (default: an expanding window)",
    )
    model.add_argument(
        "--min-rows", type=int, metavar="N", help="the minimum row count of a window (default: 1)"
    )


def _add_regressor_flags(model: FlagGroup) -> None:
    _add_column(model, "--x", "the regressor; without it, only the intercept is fitted")
    model.add_argument(
        "--no-intercept", dest="intercept", action="store_false", help="fit through the origin"
    )


def _add_inference_flags(model: FlagGroup, *, serial: bool) -> None:
    _add_columns(model, "--absorb", "one or two columns of fixed effects")
    _add_column(model, "--weights", "analytic weights, for weighted least squares")
    vcov_types = [se for se in get_args(VcovType) if serial or se not in SERIAL_VCOV_TYPES]
    help_text = "the standard errors: classical (homoskedastic; the default without --cluster), "
    help_text += "hc0 to hc3 (heteroskedasticity-robust), cr3 (the default with --cluster) or cr1"
    help_text += ", hac or ar1 (robust to serial correlation)" if serial else ""
    _add_choice(model, "--se", vcov_types, help_text)
    _add_columns(model, "--cluster", "one or two columns for cluster-robust standard errors")


def _add_common_flags(
    command: argparse.ArgumentParser, log_choices: Sequence[str]
) -> tuple[FlagGroup, FlagGroup]:
    """Add the flags of every analysis. Returns the groups of model flags and of output flags."""
    command.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="Parquet or CSV files, directories, globs or URLs; or one Delta or Iceberg table",
    )
    model, output, inputs = map(command.add_argument_group, ("model", "output", "input"))
    help_text = "the outcome (dependent variable), or several"
    _add_column(model, "--y", help_text, nargs="+", action="extend", required=True)
    _add_columns(model, "--by", "the group keys")
    _add_columns(model, "--controls", "control variables (covariates)")
    model.add_argument(
        "--where",
        action="append",
        metavar="SQL",
        help='a row filter, such as "age >= 18"; repeatable',
    )
    _add_choice(model, "--log", log_choices, "take natural logs")
    model.add_argument("--level", type=float, help="the confidence level (default: 0.95)")
    _add_choice(model, "--per", get_args(Per), "the unit of dates and durations (default: day)")
    output.add_argument("--out", metavar="FILE", help="write a .parquet, .csv or .json file")
    _add_choice(output, "--format", ("table", "csv", "json"), "what to print (default: table)")
    output.add_argument("--quiet", action="store_true", help="omit the line that logs the run")
    for option, help_text in CSV_OPTION_HELP.items():
        inputs.add_argument(
            format_flag(option),
            action="append" if option in LIST_OPTIONS else _StoreOnce,
            type=int if option == "skip" else str,
            help=f"CSV: {help_text}".replace("%", "%%"),
        )
    inputs.add_argument(
        "--storage-option",
        action="append",
        metavar="NAME=VALUE",
        help="an object store setting; repeatable",
    )
    return model, output


def check_flag_dependencies(arguments: argparse.Namespace) -> None:
    for name, required in _FLAG_DEPENDENCIES.items():
        is_enabled = any(getattr(arguments, other, True) for other in required)
        if getattr(arguments, name, None) and not is_enabled:
            flags = " or ".join(map(format_flag, required))
            raise SlopewiseError(t"{Option(name)} applies only to {flags}")


def get_storage_options(arguments: argparse.Namespace) -> dict[str, str] | None:
    pairs = [option.partition("=") for option in arguments.storage_option or ()]
    if not all(equals for _, equals, _ in pairs):
        raise SlopewiseError("--storage-option takes NAME=VALUE, such as aws_region=eu-west-1")
    return {name: value for name, _, value in pairs} or None


def get_csv_options(arguments: argparse.Namespace) -> dict[str, Any] | None:
    values = {option: getattr(arguments, option) for option in CSV_OPTION_HELP}
    return {option: value for option, value in values.items() if value is not None} or None


def get_row_filter(arguments: argparse.Namespace) -> str | None:
    conditions = arguments.where or [None]
    return conditions[0] if len(conditions) == 1 else " and ".join(f"({c})" for c in conditions)
