"""The DuckDB macros: `sql/slr.sql`, which `python -m slopewise.macros` writes."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_DBT_MACRO = """\
{#- Written by `slopewise sql --dbt`. Keep it as macros/slopewise.sql, and add to dbt_project.yml:

on-run-start: "{{ install_slopewise() }}"
-#}
{% macro install_slopewise() %}
{% raw %}
SQL_FILE
{% endraw %}
{% endmacro %}
"""


def read_sql() -> str:
    """The text of `slr.sql`."""
    package = Path(__file__).parent.parent
    # A wheel carries the file inside the package; a checkout has it at the top.
    path = package / "slr.sql"
    return (path if path.exists() else package.parents[1] / "sql" / "slr.sql").read_text("utf-8")


def register(connection: DuckDBPyConnection | None = None, *, persist: bool = False) -> None:
    """Create the `slr_*` macros on a DuckDB connection, or on the default one.

    They are temporary, so they leave the database file alone and work when it is read-only.
    With `persist=True` they are stored in it, so that views over them outlast the connection.
    """
    if connection is None:
        import duckdb

        connection = duckdb.default_connection()
    kind = "macro" if persist else "temporary macro"
    connection.execute(read_sql().replace("create or replace macro", f"create or replace {kind}"))


def build_dbt_macro() -> str:
    """A file for a dbt project's `macros/` directory, which installs `slr.sql` in the target."""
    return _DBT_MACRO.replace("SQL_FILE", read_sql())
