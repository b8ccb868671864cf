"""The library's messages, with flags in place of Python's keyword arguments."""

import shlex

from slopewise.errors import InterfaceText, Message, MessagePart, Option, split_message


def format_flag(option_name: str) -> str:
    return (
        "--storage-option"
        if option_name == "storage_options"
        else f"--{option_name.replace('_', '-')}"
    )


def format_with_flags(message: Message) -> str:
    return "".join(map(_format_part, split_message(message)))


def _format_part(part: MessagePart) -> str:
    match part:
        case Option("intercept", False):
            return "--no-intercept"
        case Option(name, None | [] | False):
            return f"no {format_flag(name)}"
        case Option(name, value) if value is ... or value is True:
            return format_flag(name)
        case Option(name, [*values]):
            return shlex.join([format_flag(name), *map(str, values)])
        case Option(name, value):
            return shlex.join([format_flag(name), str(value)])
        case InterfaceText():
            return part.command_line
    return str(part)
