"""The manual's examples run and print what it shows, and its tables match the code."""

import inspect
import re
import shlex
from pathlib import Path

import duckdb
import polars as pl
import pytest

import slopewise as sw
from slopewise.cli import main
from slopewise.model.result_schema import RESULT_SCHEMA, STATUSES

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# The language, the code, and the output if a text block follows.
EXAMPLE = re.compile(r"(?ms)^```(python|sql|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?")
# The commands on the other pages name the reader's own files.
PAGES_WITH_RUNNABLE_COMMANDS = ("README.md", "tutorial.md", "recipes.md")


def split_words(text):
    return [line.split() for line in text.splitlines() if line.strip()]


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_examples_run_and_print_the_output_shown(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with pl.Config(), duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        sw.register(connection)
        for language, code, expected_output in EXAMPLE.findall(PAGES[name]):
            if language == "python":
                capsys.readouterr()
                exec(compile(code, name, "exec"), namespace)
                if expected_output:
                    assert split_words(capsys.readouterr().out) == split_words(expected_output)
            elif language == "sql":
                for statement in filter(str.strip, code.split(";")):
                    assert connection.execute(statement).fetchall() or "create" in statement
            elif name in PAGES_WITH_RUNNABLE_COMMANDS:
                for arguments in re.findall(r"(?m)^slopewise (.*)", code.replace("\\\n", "")):
                    assert main(shlex.split(arguments)) == 0


def test_results_page_matches_the_result_schema():
    text = PAGES["results.md"]
    assert "\n".join(f"| `{column.name}` | {column.meaning} |" for column in RESULT_SCHEMA) in text
    assert re.findall(r"(?m)^\| `(\w+)` \|.*\|.*\|$", text) == ["status", *STATUSES]


@pytest.mark.parametrize("name", sw.__all__)
def test_public_names_have_docstrings(name):
    """The API reference omits a member that has none."""
    public = getattr(sw, name)
    undocumented = [
        key
        for key, member in vars(public).items()
        if (inspect.isfunction(member) or isinstance(member, property))
        and not (key.startswith("_") or member.__doc__ or f"{key}:" in public.__doc__)
    ]
    assert public.__doc__ and undocumented == []


def test_api_reference_lists_every_public_name():
    text = (ROOT / "docs" / "reference.rst").read_text("utf-8")
    assert sorted(re.findall(r"\.\. auto\w+:: (\w+)", text)) == sorted(sw.__all__)
