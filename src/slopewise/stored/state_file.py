"""The state file: plain Parquet, with a JSON header and a checksum in its metadata."""

import io
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import polars as pl

from slopewise.errors import SlopewiseError
from slopewise.estimation.design import build_design
from slopewise.model.options import Each, Model
from slopewise.model.scales import MIXED_TYPES, ColumnInfo, get_type_family
from slopewise.sources.writing import write_atomically
from slopewise.stored.checksum import (
    CHECKSUM_KEY,
    CHECKSUM_PLACEHOLDER,
    has_checksum,
    verify_checksum,
    write_checksum,
)
from slopewise.stored.definitions import Definition, get_internal_names
from slopewise.stored.state import State, get_stored_field_names

FORMAT_VERSION = 2
_NARROW_FLOATS = {16: pl.Float16(), 32: pl.Float32()}
_HEADER_KEY = "slopewise"
# The header's key and length in Thrift encoding, then the start of its JSON.
_HEADER_PATTERN = re.compile(
    _HEADER_KEY.encode() + rb'\x18.{1,5}?(?P<start>\{"format": (?P<format>\d+),)', re.S
)
_DECODE_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, LookupError, TypeError)


class CorruptStateError(SlopewiseError):
    """A state file fails its checksum or cannot be decoded."""

    def __init__(self, path: str | os.PathLike[str], content: bytes) -> None:
        # Two markers are checked, because the corruption may be in one of them.
        self.was_refreshed = b'"refresh": {' in content or b'"fingerprint": "' in content
        fix = "refresh it" if self.was_refreshed else "save its moments again"
        super().__init__(f"the state {path} is corrupt; {fix}, or restore a copy")

    def __reduce__(self) -> tuple[Any, ...]:
        return SlopewiseError, self.args


def encode_parquet(table: pl.DataFrame, metadata: dict[str, str] | None = None) -> memoryview:
    # Floats compress poorly. Encoding in memory makes a full disk an ordinary OSError.
    content = io.BytesIO()
    table.write_parquet(content, compression="lz4", statistics=False, metadata=metadata)
    return content.getbuffer()


def reject_data_file(path: str | os.PathLike[str]) -> None:
    """Raise if a state at `path` would replace other Parquet data, such as its own source."""
    with suppress(OSError, *_DECODE_ERRORS), Path(path).expanduser().open("rb") as file:
        if not {_HEADER_KEY, CHECKSUM_KEY} & pl.read_parquet_metadata(file).keys():
            raise SlopewiseError(
                f"{path} is Parquet data, not a slopewise state; give another path or remove it"
            )


def write_state(path: str | os.PathLike[str], state: State, **extra_header: Any) -> None:
    design, model = state.design, state.design.model
    header = dict(
        format=FORMAT_VERSION,
        model=state.definition.options,
        digests={o: digests for o, digests in state.definition.digests.items() if any(digests)},
        columns=_encode_numeric_columns(state),
        labels=[design.column_infos[key].name for key in model.moment_keys],
        **({"wide_role": model.wide_role} if model.wide_role else {}),
        **extra_header,
    )
    fields = [
        state.moments[name].alias(stored_name)
        for name, stored_name in get_stored_field_names(model).items()
    ]
    keys = [state.moments[key] for key in model.moment_keys]
    table = state.restore_key_names([*keys, pl.DataFrame(fields).to_struct("moments")])
    content = encode_parquet(
        table, {_HEADER_KEY: json.dumps(header), CHECKSUM_KEY: CHECKSUM_PLACEHOLDER}
    )
    write_checksum(content)
    with write_atomically(path) as file:
        file.write(content)


@dataclass(frozen=True)
class StateFile:
    """A state that has passed its checksum, or is of format 1 and has none."""

    path: str | os.PathLike[str]
    content: bytes
    header: dict[str, Any]
    definition: Definition

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> StateFile:
        # One read, so that the header and the rows agree even if another run replaces the file.
        content = Path(path).expanduser().read_bytes()
        match = _HEADER_PATTERN.match(
            content, max(content.rfind(_HEADER_KEY.encode() + b"\x18"), 0)
        )
        # One flipped bit invalidates at most one marker of each pair.
        is_parquet = content.startswith(b"PAR1") or content.endswith(b"PAR1")
        if not is_parquet or not (match or has_checksum(content)):
            raise SlopewiseError(
                f"{path} is not a slopewise state file, or is truncated; give another file or "
                "remove it"
            )
        if match and (version := int(match["format"])) > FORMAT_VERSION:
            start, end = match.span("format")
            if not verify_checksum(b"%b%d%b" % (content[:start], FORMAT_VERSION, content[end:])):
                raise SlopewiseError(
                    f"{path} has format {version}, from a newer slopewise; this one reads formats "
                    f"up to {FORMAT_VERSION}, so upgrade it"
                )
        if not match or not (
            verify_checksum(content) or (version == 1 and not has_checksum(content))
        ):
            raise CorruptStateError(path, content)
        try:
            text = content[match.start("start") :].decode("latin-1")
            header = json.JSONDecoder().raw_decode(text)[0]
            return cls(path, content, header, Definition.from_header(header))
        except (ValueError, *_DECODE_ERRORS) as error:
            raise CorruptStateError(path, content) from error

    def decode_state(self) -> State:
        try:
            return _decode_table(pl.read_parquet(self.content), self.header, self.definition)
        except (OSError, *_DECODE_ERRORS) as error:
            raise CorruptStateError(self.path, self.content) from error


def _decode_table(table: pl.DataFrame, header: dict[str, Any], definition: Definition) -> State:
    *keys, struct = table.get_columns()
    labels = header.get("labels", [key.name for key in keys])
    columns = header["columns"]
    numbers = {o: [c] if isinstance(c, dict) else c for o, c in columns.items()}
    model = _decode_model(definition, labels, numbers)
    if role := header.get("wide_role"):
        each = Each(tuple(cast("pl.Enum", keys[0].dtype).categories))
        model = replace(model, by=(each, *model.by[1:]), **{role: each})  # type: ignore[arg-type]
    column_infos = {
        k: ColumnInfo(name, key.dtype) for k, name, key in zip(model.moment_keys, labels, keys)
    }
    for option, described in numbers.items():
        for internal, column in zip(get_internal_names(model)[option], described):
            column_infos[internal] = ColumnInfo(column["name"], _decode_dtype(column))
    fields = struct.struct.unnest()
    moments = pl.DataFrame(
        [key.alias(internal) for internal, key in zip(model.moment_keys, keys)]
        + [
            fields[stored_name].alias(name)
            for name, stored_name in get_stored_field_names(model).items()
        ]
    )
    return State(build_design(model, column_infos), moments, definition)


def _decode_model(
    definition: Definition, labels: list[str], numbers: dict[str, list[dict[str, Any]]]
) -> Model:
    """The model with each expression replaced by the name that `predict` looks up."""

    def get_names(option: str) -> list[str]:
        given = (column["name"] for column in numbers.get(option, ()))
        return list(map(choose_name, given, definition.get_column_texts(option)))

    def choose_name(name: str, text: str) -> str:
        """The expression's text if `name` could be confused with an input or a control."""
        plain = f'col("{name}")'
        is_ambiguous = (plain in text and text != plain) or name in definition.options["controls"]
        return text if is_ambiguous else name

    options, key_count = definition.options, len(definition.options["by"])
    absorb = labels[key_count : key_count + len(options["absorb"])]
    # Columns with equal names are treated as identical, but two expressions may differ.
    absorbed = dict(zip(zip(options["absorb"], definition.digests["absorb"]), absorb))
    clusters = zip(options["cluster"], definition.digests["cluster"])
    return Model(
        y=options["y"],
        x=next(iter(get_names("x")), None),
        by=labels[:key_count],
        controls=get_names("controls"),
        absorb=absorb,
        cluster=[absorbed.get(cluster, f"cluster {cluster}") for cluster in clusters],
        log=options["log"],
        weights=next(iter(get_names("weights")), None),
        per=options["per"],
    )


def _encode_numeric_columns(state: State) -> dict[str, Any]:
    design = state.design
    internal = get_internal_names(design.model)
    columns: dict[str, Any] = {
        option: _encode_column_info(design.column_infos[internal[option][0]])
        for option in ("y", "x", "weights")
        if option in internal
    }
    if design.model.controls:
        columns["controls"] = [
            _encode_column_info(ColumnInfo(term, design.column_infos[name].dtype))
            for term, name in zip(design.control_names, internal["controls"])
        ]
    return columns


def _encode_column_info(column: ColumnInfo) -> dict[str, Any]:
    name, dtype = column
    if isinstance(dtype, pl.Decimal):
        return dict(name=name, type="decimal", scale=dtype.scale)
    if isinstance(dtype, pl.Datetime | pl.Duration):
        kind = "duration" if get_type_family(dtype) == "duration" else "datetime"
        return dict(name=name, type=kind, unit=dtype.time_unit)
    if dtype == MIXED_TYPES:
        return dict(name=name, type="mixed")
    if dtype in (pl.Date, pl.Boolean):
        return dict(name=name, type=str(dtype).lower())
    if dtype in _NARROW_FLOATS.values():
        return dict(name=name, type="float", bits=16 if dtype == pl.Float16 else 32)
    return dict(name=name, type="integer" if dtype.is_integer() else "float")


def _decode_dtype(stored: dict[str, Any]) -> pl.DataType:
    if "bits" in stored:
        return _NARROW_FLOATS[stored["bits"]]
    plain = dict(date=pl.Date, boolean=pl.Boolean, integer=pl.Int64, float=pl.Float64)
    if stored["type"] == "mixed":
        return MIXED_TYPES
    if stored["type"] == "decimal":
        return pl.Decimal(38, stored["scale"])
    if stored["type"] in plain:
        return plain[stored["type"]]()
    return dict(datetime=pl.Datetime, duration=pl.Duration)[stored["type"]](stored["unit"])
