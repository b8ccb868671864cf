"""Quoting that the fast readers misread, rewritten to follow RFC 4180.

Spark puts a backslash before a quote, but only inside quotes. People put a space before a quote.
"""

import re
from collections.abc import Iterator
from typing import TextIO

_BLOCK_CHARACTERS = 1 << 18


def compile_quoted_field(delimiter: str, *, escaped: bool) -> re.Pattern[str]:
    pad = "" if delimiter == " " else " *"
    content = r'(?:[^"\\]++|\\.|"")*+' if escaped else '(?:[^"]++|"")*+'
    start = rf"(?<![^{re.escape(delimiter)}\n\ufeff])"
    return re.compile(rf'{start}(?P<pad>{pad})"(?P<text>{content})(?P<end>"{pad}|\Z)', re.DOTALL)


def standardize_quotes(text: TextIO, delimiter: str, *, escaped: bool) -> Iterator[str]:
    quoted_field, unclosed = compile_quoted_field(delimiter, escaped=escaped), ""

    def rewrite_field(match: re.Match[str]) -> str:
        nonlocal unclosed
        if not match["end"]:
            unclosed = match[0]
            return ""
        parts = match["text"].split("\\\\")
        content = "\\".join(p.replace('\\"', '""') for p in parts) if escaped else match["text"]
        return f'"{content}"'

    while block := text.read(max(_BLOCK_CHARACTERS, len(unclosed))) + text.readline():
        block, unclosed = unclosed + block, ""
        # In most blocks every escape is of a quote, which a plain replacement handles.
        simple = escaped and "\\\\" not in block and ' "' not in block
        if simple and (doubled := block.replace('\\"', '""')).count('"') % 2 == 0:
            yield doubled
        else:
            yield quoted_field.sub(rewrite_field, block)
    yield unclosed
