"""The implementations of each job: ours and the peers'.

A `prepare_` function takes the input's path and keys, does any untimed setup, and returns the
function to time and one that extracts a statistic to compare from its result (or None).
"""

from collections import ChainMap

from contenders import duckdb_queries, facade, libraries, polars_expressions
from contenders.common import MAX_RUNS as MAX_RUNS


def find_contender(name):
    modules = (polars_expressions, duckdb_queries, facade, libraries)
    return ChainMap(*map(vars, modules))[f"prepare_{name}"]
