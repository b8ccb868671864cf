"""Convert the Arrow and pandas types that Polars does not support."""

import json
import re
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from slopewise.engines.polars import column
from slopewise.errors import SlopewiseError

if TYPE_CHECKING:
    import pyarrow as pa

# Polars does not support a UTC offset with minutes. These zones have kept theirs for decades.
_ZONE_BY_OFFSET = {
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu",
    "+06:30": "Asia/Yangon",
    "+09:30": "Australia/Darwin",
    "-09:30": "Pacific/Marquesas",
}


def to_supported_type(arrow_type: pa.DataType, fallback_zone: str = "UTC") -> pa.DataType:
    """The nearest Arrow type that Polars supports."""
    import pyarrow as pa

    def convert_field(field: pa.Field) -> pa.Field:
        return field.with_type(to_supported_type(field.type, fallback_zone))

    match arrow_type:
        case pa.TimestampType(tz=str(zone)):
            if offset := re.fullmatch(r"([+-]\d\d):?(?!00)(\d\d)", zone):
                zone = _ZONE_BY_OFFSET.get(":".join(offset.groups()), fallback_zone)
            return pa.timestamp(arrow_type.unit, zone)
        case pa.Decimal256Type():
            return pa.float64()
        case pa.StructType():
            return pa.struct(map(convert_field, arrow_type))
        case pa.MapType():  # a subclass of ListType
            item = convert_field(arrow_type.item_field)
            return pa.map_(convert_field(arrow_type.key_field), item, arrow_type.keys_sorted)
        case pa.ListType():
            return pa.list_(convert_field(arrow_type.value_field))
        case pa.FixedSizeListType():
            return pa.list_(convert_field(arrow_type.value_field), arrow_type.list_size)
        case pa.LargeListType() | pa.ListViewType() | pa.LargeListViewType():
            return pa.large_list(convert_field(arrow_type.value_field))
        case pa.RunEndEncodedType():
            return to_supported_type(arrow_type.value_type, fallback_zone)
    return arrow_type


def find_offset_columns(schema: pa.Schema) -> set[str]:
    """The columns with a UTC offset that no zone has, which `from_arrow` converts to UTC."""
    return {
        field.name
        for field in schema
        if to_supported_type(field.type) != to_supported_type(field.type, fallback_zone="GMT")
    }


def find_ordered_enums(table: pa.Table) -> dict[str, pl.DataType]:
    """An Enum for each ordered dictionary of strings, which Polars would sort lexicographically."""
    import pyarrow as pa

    enums: dict[str, pl.DataType] = {}
    for name, values in zip(table.column_names, table.columns):
        if pa.types.is_dictionary(values.type) and values.type.ordered and len(values):
            labels = pl.Series(values.unify_dictionaries().chunk(0).dictionary)
            if labels.dtype == pl.String:
                enums[name] = pl.Enum(labels.drop_nulls().unique(maintain_order=True))
    return enums


def from_arrow(table: pa.Table | pa.RecordBatch) -> pl.DataFrame:
    """Convert an Arrow table or batch, including the types that Polars does not support."""
    import pyarrow as pa

    columns = {}
    for name, values in zip(table.column_names, table.columns):
        supported = to_supported_type(values.type)
        if pa.types.is_interval(values.type) or pa.types.is_union(values.type):
            strings = [None if value is None else str(value) for value in values.to_pylist()]
            values = pa.array(strings, pa.string())
        elif re.search("list_view<|run_end_encoded<", str(values.type)):
            # Arrow's cast of a list view loses elements.
            values = pa.array(values.to_pylist(), supported)
        elif supported != values.type:
            values = values.cast(supported)
        columns[name] = values
    return pl.DataFrame(pa.table(columns))


def convert_periods_to_dates(frame: pl.LazyFrame) -> pl.LazyFrame:
    """A pandas Period is stored as a count, such as of quarters. Convert it to its start."""
    starts = []
    for name, dtype in frame.collect_schema().items():
        if isinstance(dtype, pl.BaseExtension) and dtype.ext_name() == "pandas.period":
            unit = json.loads(dtype.ext_metadata() or "")["freq"]
            timestamp = pl.Datetime("ns" if unit.endswith("ns") else "us")
            start_dtype = pl.Date() if re.match(r"\d*[YAQMWDB]", unit) else timestamp
            start = partial(_get_period_starts, unit, start_dtype)
            starts.append(
                column(name).ext.storage().map_batches(start, start_dtype, is_elementwise=True)
            )
    return frame.with_columns(starts) if starts else frame


def _get_period_starts(unit: str, start_dtype: pl.DataType, counts: pl.Series) -> pl.Series:
    try:
        from pandas import PeriodIndex
    except ImportError:
        raise SlopewiseError(f"column {counts.name!r} holds periods; pip install pandas") from None
    periods = PeriodIndex.from_ordinals(counts.fill_null(-(2**63)).to_numpy(), freq=unit)
    return pl.Series(periods.to_timestamp().to_numpy()).cast(start_dtype)
