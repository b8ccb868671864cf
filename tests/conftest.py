"""Fixtures that run one test through each interface."""

import duckdb
import polars as pl
import pytest
from interfaces import EXPRESSIONS, FACADES, Interface, create_spark_session

import slopewise as sw


@pytest.fixture(scope="session")
def db():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        sw.register(connection)
        yield connection


@pytest.fixture(scope="session")
def spark():
    yield from create_spark_session("local[2]")


def _build_params(names):
    return [pytest.param(n, marks=pytest.mark.spark) if "spark" in n else n for n in names]


@pytest.fixture(params=_build_params([*EXPRESSIONS, *FACADES]))
def anywhere(request, tmp_path):
    return Interface(request.param, request, tmp_path)


@pytest.fixture(params=EXPRESSIONS)
def one_pass(request, tmp_path):
    return Interface(request.param, request, tmp_path)


@pytest.fixture(params=_build_params(FACADES))
def facade(request, tmp_path):
    return Interface(request.param, request, tmp_path)


@pytest.fixture
def b():
    return pl.DataFrame({"x": [1.0, 2, 3, 4, 5], "y": [2.0, 4, 5, 4, 5]})
