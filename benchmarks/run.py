"""Time slopewise and its peers in one run, and print the table as Markdown.

    python benchmarks/run.py [PATTERN]

PATTERN picks the cases whose "section | input name | call" it matches. Each contender runs in a
process of its own, so that its peak memory is its own and a crash is only a row in the table.
"""

import json
import math
import os
import platform
import re
import resource
import shutil
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from subprocess import PIPE, TimeoutExpired

import psutil
from cases import CASES
from inputs import INPUT_DIRECTORY, INPUTS, get_input_path, write_input

TIMEOUT = 60
HEAD = """\
| Input | Call | Time | Peer | Its time | Speed-up | Peak MB | Others |
|---|---|--:|---|--:|--:|--:|---|"""
PACKAGES = (
    "polars",
    "duckdb",
    "polars-ds",
    "polars-ols",
    "polars-statistics",
    "statsmodels",
    "pyfixest",
    "fereg",
    "pyspark",
)


def measure_contender(data, contender, options):
    """The best time of 4 runs or more, or of as many as start within 4 seconds."""
    import contenders

    run, statistics = contenders.find_contender(contender)(
        get_input_path(data), INPUTS[data].keys, **options
    )
    times = []
    while sum(times) < (4 if len(times) < 4 else 1) and len(times) < contenders.MAX_RUNS:
        result = None  # frees the last one
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    values = statistics and statistics(result).cast(float).abs().fill_nan(None)
    # A median, since peers give infinities and made-up statistics for groups that we give a status.
    return dict(
        seconds=min(times), megabytes=peak / 1024, answer=values.median() if statistics else None
    )


@cache
def run_in_subprocess(*arguments):
    command = [sys.executable, __file__, "--child", *arguments]
    deadline = time.monotonic() + TIMEOUT
    with psutil.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as child:
        while True:
            with suppress(TimeoutExpired):
                output, errors = child.communicate(timeout=0.5)
                break
            late = time.monotonic() > deadline
            if late or psutil.virtual_memory().percent > 85:
                child.kill()
                return dict(failure=f"timed out at {TIMEOUT} s" if late else "ran out of memory")
    if child.returncode:
        print(arguments, errors[-400:], file=sys.stderr)
        return dict(failure="failed")
    return json.loads(output.splitlines()[-1])


def format_seconds(result):
    value = result["seconds"]
    return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1000:.3g} ms"


def build_table_row(case):
    run_in_subprocess(case.data)
    ours, *peers = (
        run_in_subprocess(case.data, call.contender, json.dumps(call.options, sort_keys=True))
        for call in (case.ours, *case.peers)
    )
    start = [INPUTS[case.data].description, case.ours.label]
    if "failure" in ours:
        return [*start, ours["failure"], *[""] * 5]
    notes, finished = {}, {}
    for call, peer in zip(case.peers, peers):
        if "failure" in peer:
            notes[call.label] = peer["failure"]
            continue
        finished[call.label] = peer
        answers = (ours["answer"], peer["answer"])
        if None not in answers and not math.isclose(*answers, rel_tol=1e-6):
            gap = abs(answers[1] / answers[0] - 1)
            notes[call.label] = f"{format_seconds(peer)}, answer differs by {gap:.0e}"
    ranked = sorted(finished, key=lambda label: finished[label]["seconds"])
    notes = {label: format_seconds(finished[label]) for label in ranked[1:]} | notes
    others = "; ".join(f"{label} {note}" for label, note in notes.items())
    if not ranked:
        return [*start, format_seconds(ours), "", "", "", f"{ours['megabytes']:,.0f}", others]
    best = finished[ranked[0]]
    speed_up = f"**{best['seconds'] / ours['seconds']:.3g}**"
    memory = f"{ours['megabytes']:,.0f} / {best['megabytes']:,.0f}"
    return [*start, format_seconds(ours), ranked[0], format_seconds(best), speed_up, memory, others]


def main(pattern=""):
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}"
    print(f"{machine}, Python {platform.python_version()}, {versions}.")
    section = None
    for case in CASES:
        if re.search(pattern, f"{case.section} | {case.data} | {case.ours.label}"):
            if case.section != section:
                section = case.section
                print(f"\n## {section}\n\n{HEAD}")
            print("|", " | ".join(build_table_row(case)), "|", flush=True)
    for scratch in INPUT_DIRECTORY.glob("scratch*"):
        shutil.rmtree(scratch)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--child", data]:
            write_input(data)
            print("{}")
        case ["--child", data, contender, options]:
            print(json.dumps(measure_contender(data, contender, json.loads(options))))
        case arguments:
            main(*arguments)
