"""What all contenders share."""

import polars as pl
from inputs import CONTROLS

MAX_RUNS = 20


def scan_input(path):
    return pl.scan_csv(path) if path.endswith(".csv") else pl.scan_parquet(path)


def build_column_getter(name):
    return name and (lambda table: table[name])


def get_control_names(count):
    return CONTROLS[:count]
