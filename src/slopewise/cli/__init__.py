"""The `slopewise` command. Nothing heavy is imported until the arguments are validated."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from slopewise.cli.arguments import build_parser
from slopewise.cli.error_messages import format_with_flags
from slopewise.cli.terminal import escape_control_characters, normalize_interrupts
from slopewise.errors import SlopewiseError


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            # What goes to a pipe or a file is data, and must not depend on the locale.
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with normalize_interrupts():
            exit_status = _run_command(build_parser().parse_args(argv))
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SlopewiseError, OSError, MemoryError) as error:
        text = format_with_flags(error) if isinstance(error, SlopewiseError) else str(error)
        message = " ".join(text.splitlines()) or "out of memory"
        print(f"slopewise: {escape_control_characters(message)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("slopewise: interrupted", file=sys.stderr)
        return 130
    return exit_status


def _run_command(arguments: Namespace) -> int:
    if arguments.command == "sql":
        from slopewise.macros import build_dbt_macro, read_sql

        sys.stdout.write(build_dbt_macro() if arguments.dbt else read_sql())
    elif arguments.command == "demo":
        from slopewise.demo import run_demo

        run_demo()
    else:
        from slopewise.cli.commands import run_analysis

        return run_analysis(arguments)
    return 0
