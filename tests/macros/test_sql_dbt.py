"""`slopewise sql --dbt`, in a real dbt project whose database does not exist yet."""

import json
import os
import shutil
import subprocess

import pytest

from slopewise.cli import main

PROJECT = {
    "dbt_project.yml": """
name: shop
profile: shop
flags: {send_anonymous_usage_stats: false}
on-run-start: "{{ install_slopewise() }}"
""",
    "profiles.yml": """
shop:
  target: fresh
  outputs:
    fresh:
      type: duckdb
      path: fresh.duckdb
      schema: analytics
      threads: 2
      config_options: {autoinstall_known_extensions: false}
""",
    "models/points.sql": "select 1 as g, unnest(range(5)) as x, unnest([2, 4, 5, 4, 5]) as y",
    "models/lines.sql": "select g, unnest(slr_fit(y, x)) from {{ ref('points') }} group by g",
    "models/robust.sql": """
{{ config(materialized='table') }}
with points as (from {{ ref('points') }})
from slr_by('points', y, x, g, se := 'hc3')
""",
    "tests/statistics.sql": """
select 1 from (select max(slope) as slope from {{ ref('lines') }}) as a,
    (select max(slope_se) as se from {{ ref('robust') }}) as b
where (abs(a.slope - 0.6) < 1e-9 and abs(b.se - 0.4297603) < 1e-7) is not true
""",
}


@pytest.mark.skipif(not shutil.which("dbt"), reason="needs dbt-duckdb's dbt on the PATH")
def test_dbt_builds_models_on_a_fresh_target(tmp_path, capsys):
    assert main(["sql", "--dbt"]) == 0
    for name, text in (PROJECT | {"macros/slopewise.sql": capsys.readouterr().out}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    quiet = os.environ | {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}
    run = subprocess.run(["dbt", "build"], cwd=tmp_path, env=quiet, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    results = json.loads((tmp_path / "target" / "run_results.json").read_text())["results"]
    assert sorted(result["status"] for result in results) == ["pass", *["success"] * 4]
