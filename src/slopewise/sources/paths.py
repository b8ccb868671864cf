"""Open paths and URLs with the reader for their format."""

from collections.abc import Mapping, Sequence
from typing import Any

from slopewise.errors import Option, SlopewiseError
from slopewise.sources.base import FileSet
from slopewise.sources.commit_logs import ICEBERG_METADATA_SUFFIXES
from slopewise.sources.exception_translation import translate_exceptions
from slopewise.sources.listing import Listing
from slopewise.sources.parquet import ParquetFiles
from slopewise.sources.stores import StorageOptions, Store
from slopewise.sources.tables import open_delta_path, open_iceberg_path

_PROVIDERS = dict(file="local", s3="s3", s3a="s3", gs="gs", az="az", abfs="az", abfss="az")


def open_paths(
    paths: Sequence[str], storage_options: StorageOptions, csv: Mapping[str, Any] | None
) -> FileSet:
    if not paths or not all(paths):
        raise SlopewiseError("a path or the list of paths is empty; give a file or a directory")
    label = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    return translate_exceptions(
        lambda: _open_file_set(paths, label, storage_options, csv), label, storage_options
    )


def _create_store(paths: Sequence[str], options: StorageOptions) -> Store:
    schemes = {path.partition("://")[0].lower() if "://" in path else "file" for path in paths}
    if unsupported := schemes - set(_PROVIDERS):
        raise SlopewiseError(
            f"cannot list {min(unsupported)}:// URLs, only local paths, s3://, gs://, az:// and "
            "abfs(s)://; pass polars.scan_parquet(url) instead"
        )
    if len({_PROVIDERS[scheme] for scheme in schemes}) > 1:
        raise SlopewiseError(
            "the paths must all be local, or all in one cloud; fit them separately"
        )
    if schemes != {"file"}:
        from slopewise.sources.object_store import ObjectStore

        return ObjectStore(paths[0], options)
    if options:
        raise SlopewiseError(t"{Option('storage_options')} applies only to URLs, such as s3://")
    return Store()


def _open_file_set(
    paths: Sequence[str], label: str, options: StorageOptions, csv: Mapping[str, Any] | None
) -> FileSet:
    store = _create_store(paths, options)
    first_path, is_single_path = store.normalize_path(paths[0]), len(paths) == 1
    source: FileSet
    if is_single_path and first_path.endswith(ICEBERG_METADATA_SUFFIXES):
        source = open_iceberg_path(first_path, store.options)
    elif is_single_path and store.list_names(f"{first_path}/_delta_log"):
        source = open_delta_path(first_path, store.options)
    elif (listing := Listing(store, paths)).file_format == "parquet":
        source = ParquetFiles(listing, label)
    else:
        from slopewise.sources.csv import CsvFiles

        return CsvFiles(listing, label, csv or {})
    if csv:
        raise SlopewiseError(t"the CSV option {Option(next(iter(csv)))} does not apply to {label}")
    return source
