"""The options of `csv={...}`, which are also flags of the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slopewise.errors import Option, SlopewiseError, check_choice

CSV_OPTION_HELP = dict(
    delimiter="the field delimiter, or 'tab' (default: detected)",
    escape="the escape character for a quote inside quotes, such as Spark's \\ (default: detected)",
    decimal="the decimal separator, '.' or ','",
    thousands="the thousands separator, such as ','",
    date_format="the strptime format of dates, such as %d/%m/%Y",
    encoding="the text encoding, such as cp1252 or utf-16 (default: UTF-8)",
    null="a text that means a missing value, such as -99; repeatable",
    not_null="a text such as NA that is a label, not a missing value; repeatable",
    skip="the number of lines above the header (default: detected)",
)
LIST_OPTIONS = ("null", "not_null")


class CsvOption(Option):
    """A key of `csv={...}` in a message."""

    def __str__(self) -> str:
        return f"csv[{self.name!r}]" if self.value is ... else f"csv={ {self.name: self.value} }"


@dataclass(frozen=True)
class CsvOptions:
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    null: Sequence[str] = ()
    not_null: Sequence[str] = ()
    skip: int | None = None
    escape: str | None = None

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> CsvOptions:
        options = {name: value for name, value in given.items() if value is not None}
        for name in options:
            check_choice("csv", name, list(CSV_OPTION_HELP))
        for name in LIST_OPTIONS:
            texts = options.get(name, ())
            options[name] = tuple(map(str, texts if isinstance(texts, list | tuple) else [texts]))
        if str(options.get("delimiter")).lower() in ("tab", r"\t"):
            options["delimiter"] = "\t"
        if options.get("thousands") == ".":
            options.setdefault("decimal", ",")
        return cls(**options)

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("escape", self.escape, (None, '"', "\\"))
        check_choice("thousands", self.thousands, (None, ",", ".", " ", "'"))
        if self.thousands and self.thousands == self.decimal:
            raise SlopewiseError(
                t"{Option('thousands', self.thousands)} equals {Option('decimal')}; change one"
            )
        for text in set(self.null) & set(self.not_null):
            raise SlopewiseError(
                t"{Option('not_null', text)} contradicts {Option('null', text)}; remove one"
            )
        if self.delimiter is not None and not (
            isinstance(self.delimiter, str)
            and len(self.delimiter) == 1
            and self.delimiter.isascii()
        ):
            raise SlopewiseError(
                t"{Option('delimiter', self.delimiter)} is not valid; give one ASCII character"
            )
        if self.skip is not None and not (isinstance(self.skip, int) and self.skip >= 0):
            raise SlopewiseError(t"{Option('skip', self.skip)} is not valid; give a line count")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise SlopewiseError(
                t"{Option('encoding', self.encoding)} is not known; try cp1252, latin-1 or utf-16"
            ) from None
