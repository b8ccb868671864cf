"""Run one model through any interface, and get the result table back."""

import os
import shutil
import sys

import polars as pl
import pytest

import slopewise as sw

EXPRESSIONS = ["eager", "lazy", "sql_fit", "sql_by"]
FACADES = ["frame", "parquet", "relation", "spark"]

# Any other option is passed on, so that a mistyped one fails.
_FACADE_OPTIONS = {"order_by", "lags", "where"}
_UNSUPPORTED_OPTIONS = {
    "eager": {*_FACADE_OPTIONS, "cluster", "absorb"},
    "lazy": {*_FACADE_OPTIONS, "cluster", "absorb"},
    "sql_fit": {*_FACADE_OPTIONS, "cluster", "absorb", "controls", "se", "weights", "per"},
    "sql_by": {*_FACADE_OPTIONS, "per"},
}


def create_spark_session(master):
    pyspark = pytest.importorskip("pyspark.sql", reason="needs the spark extra")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": "America/Mexico_City",
        "spark.sql.timestampType": "TIMESTAMP_NTZ",
        "spark.executor.memory": "512m",
        # The queries are too short to repay the JVM's optimizing compiler.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m",
    }
    session = pyspark.SparkSession.builder.master(os.environ.get("SPARK_MASTER", master))
    session = session.config(map=settings).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


def format_sql_options(options):
    parts = []
    for name, value in options.items():
        if name == "cluster" and isinstance(value, list):
            parts += [
                f"cluster := {quote_identifier(value[0])}",
                f"cluster2 := {quote_identifier(value[1])}",
            ]
        elif name == "controls":
            parts.append(
                f"controls := [{', '.join(f'{quote_identifier(c)}::double' for c in value)}]"
            )
        elif name in ("weights", "cluster", "absorb"):
            parts.append(f"{name} := {quote_identifier(value)}")
        else:
            parts.append(f"{name} := {value!r}")
    return "".join(f", {part}" for part in parts)


class Interface:
    def __init__(self, name, request, directory):
        self.name, self.request, self.directory = name, request, directory
        self.is_facade = name in FACADES

    @property
    def db(self):
        return self.request.getfixturevalue("db")

    def data(self, frame):
        """The frame as this facade's kind of source."""
        if self.name == "parquet":
            path = self.directory / f"{len(list(self.directory.iterdir()))}.parquet"
            frame.write_parquet(path)
            return path
        if self.name == "relation":
            return self.db.from_arrow(frame.to_arrow())
        if self.name == "spark":
            arrow = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
            return self.request.getfixturevalue("spark").createDataFrame(arrow)
        return frame

    def takes(self, options):
        if self.is_facade:
            return True
        return not set(options) & _UNSUPPORTED_OPTIONS[self.name] and not isinstance(
            options.get("absorb"), list
        )

    def fit(self, frame, y="y", x="x", by=None, **options):
        return sw.fit(self.data(frame), y, x, by, **options)

    def table(self, frame, y="y", x="x", by=None, **options):
        if self.is_facade:
            return self.fit(frame, y, x, by, **options).table
        if not self.takes(options) or (x is None and "sql" in self.name):
            pytest.skip(f"{self.name} has no such option")
        if "sql" in self.name:
            table = self._run_sql(
                frame,
                f"{quote_identifier(y)}, {quote_identifier(x)}",
                by,
                format_sql_options(options),
            )
        else:
            source = frame.lazy() if self.name == "lazy" else frame
            fit = sw.slr(y, x, **options)
            table = source.group_by(by).agg(fit) if by else source.select(fit)
            table = table.lazy().unnest("slr").collect()
        return table.sort(by) if by else table

    def row(self, frame, y="y", x="x", **options):
        """The result row of a frame that is one group."""
        table = self.table(frame.with_columns(everyone=pl.lit("all")), y, x, "everyone", **options)
        assert table.height == 1
        return table.drop("everyone").row(0, named=True)

    def _run_sql(self, frame, columns, by, options):
        self.db.register("input", frame.to_arrow())
        if self.name == "sql_by":
            table = self.db.sql(f"from slr_by('input', {columns}, {by or 1}{options})").pl()
            return table.rename({"grp": by}) if by else table.drop("grp")
        fit = f"unnest(slr_fit({columns}{options})) from input"
        return self.db.sql(f"select {by}, {fit} group by {by}" if by else f"select {fit}").pl()
