"""The exceptions that slopewise raises, and the checks that every layer shares.

A message that names an option is a template string, so that each interface can spell the option
in its own syntax:

    raise SlopewiseError(t"{Option('se', se)} needs {Option('order_by')}")

Python shows `se='hac' needs order_by`, and the command line `--se hac needs --order-by`.
"""

import pickle
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from string.templatelib import Template, convert

_MAX_COLUMNS_LISTED = 12


@dataclass(frozen=True)
class Option:
    """A parameter in a message: its name alone, or with a value."""

    name: str
    value: object = ...

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"

    def __reduce__(self) -> tuple[object, ...]:
        """A value that cannot be pickled, such as a Spark column, is replaced by its repr."""
        try:
            pickle.dumps(self.value)
        except Exception:
            return type(self), (self.name, repr(self.value))
        return type(self), (self.name, self.value)


@dataclass(frozen=True)
class InterfaceText:
    """Part of a message that differs between interfaces by more than an option's syntax."""

    python: str
    command_line: str

    def __str__(self) -> str:
        return self.python


type Message = str | Template | SlopewiseError
type MessagePart = str | Option | InterfaceText


def split_message(message: Message | MessagePart) -> Iterator[MessagePart]:
    """The parts of a message. Nested messages are flattened, and other values are formatted."""
    if isinstance(message, SlopewiseError):
        yield from message.parts
    elif not isinstance(message, Template):
        yield message
    else:
        for item in message:
            if isinstance(item, str):
                yield item
            elif isinstance(item.value, Template | SlopewiseError | Option | InterfaceText):
                yield from split_message(item.value)
            else:
                yield format(convert(item.value, item.conversion), item.format_spec)


def format_message(message: Message) -> str:
    """The message with options in Python's syntax."""
    return "".join(map(str, split_message(message)))


class SlopewiseError(ValueError):
    """Invalid data or options. The message names the cause, then the fix.

    Attributes:
        parameter: The name of the parameter at fault, or None if the data is the cause.
        value: The value of that parameter, or None if it is not known.
    """

    def __init__(self, message: Message, *, value: object = ...) -> None:
        """The option that starts `message` is at fault; `value` is its value, if not shown."""
        super().__init__(format_message(message))
        self.parts: tuple[MessagePart, ...] = tuple(split_message(message))
        first = self.parts[0] if self.parts else None
        self._option = first if isinstance(first, Option) else None
        if isinstance(message, SlopewiseError):
            self._option = message._option
        elif self._option and value is not ...:
            self._option = Option(self._option.name, value)

    @property
    def parameter(self) -> str | None:
        return self._option.name if self._option else None

    @property
    def value(self) -> object:
        return self._option.value if self._option and self._option.value is not ... else None

    def __reduce__(self) -> tuple[object, ...]:
        # The default calls __init__ with the formatted message, which a subclass would wrap again.
        return _restore_error, (type(self), self.args), vars(self)


def _restore_error(error_type: type[SlopewiseError], args: tuple[object, ...]) -> SlopewiseError:
    return error_type.__new__(error_type, *args)


class SourceChangedError(SlopewiseError):
    """The data differed between two passes."""

    def __init__(self, source: str = "the source") -> None:
        super().__init__(f"{source} changed since it was first read; fit it again")


def check_choice(option: str, value: object, valid: Sequence[object]) -> None:
    if value not in valid:
        choices = InterfaceText(
            ", ".join(map(repr, valid)), ", ".join(repr(v) for v in valid if v is not None)
        )
        raise SlopewiseError(t"{Option(option, value)} is not valid; choose from {choices}")


def build_missing_column_error(name: str, columns: Collection[str], source: str) -> SlopewiseError:
    import difflib

    normalized = {column.strip().casefold(): column for column in columns}
    if matches := difflib.get_close_matches(name.strip().casefold(), normalized, n=1):
        hint = f"did you mean {normalized[matches[0]]!r}?"
    else:
        listed = ", ".join(map(repr, list(columns)[:_MAX_COLUMNS_LISTED]))
        hint = f"its columns are {listed}{', …' if len(columns) > _MAX_COLUMNS_LISTED else ''}"
    return SlopewiseError(f"column {name!r} not found in {source}; {hint}")


def build_no_rows_error(where: object) -> SlopewiseError:
    if where is None:
        return SlopewiseError("the source has no rows; nothing was written")
    return SlopewiseError(t"{Option('where', where)} matches no row; nothing was written")
