"""Count the fields of every line, which Polars' reader does not, at several times its speed.

Each byte becomes a bit, so that one operation on a 64-bit word covers 64 bytes.
"""

import numpy as np


def are_rows_complete(lines: bytes, delimiter: str, width: int) -> bool:
    """Whether each of these complete lines has `width` fields, not all of them empty."""
    if not lines.endswith(b"\n"):
        lines += b"\n"
    codes, delimiter_count = np.frombuffer(lines, np.uint8), width - 1
    is_newline, is_delimiter = codes == ord("\n"), codes == ord(delimiter)
    starts_empty = is_delimiter[0] or (is_newline[:-1] & is_delimiter[1:]).any()
    if starts_empty and f"\n{delimiter * delimiter_count}\n".encode() in b"\n" + lines.replace(
        b"\r", b""
    ):
        return False
    newlines, delimiters = _pack_bits(is_newline), _pack_bits(is_delimiter)
    if b'"' in lines:
        is_quote = codes == ord('"')
        quotes, is_boundary = (
            _pack_bits(is_quote),
            is_newline | is_delimiter | is_quote | (codes == ord("\r")),
        )
        quoted = _compute_prefix_xor(quotes)
        # A quote opens only at the start of a field, and closes only at its end.
        stray = quoted & ~_pack_bits(np.roll(is_boundary, 1)) | ~quoted & ~_pack_bits(
            np.roll(is_boundary, -1)
        )
        if quoted[-1] >> 63 or (quotes & stray).any():
            return False
        newlines, delimiters = newlines & ~quoted, delimiters & ~quoted
    # At each newline, the delimiters so far equal those expected of the finished lines.
    change = np.bitwise_count(delimiters) - np.int32(delimiter_count) * np.bitwise_count(newlines)
    surplus = np.cumsum(change, dtype=np.int32) - change
    while len(newlines):
        surplus -= delimiter_count
        before_first = (newlines - 1) & ~newlines
        if ((surplus + np.bitwise_count(delimiters & before_first) != 0) & (newlines != 0)).any():
            return False
        newlines = newlines & (newlines - 1)
        remaining = np.flatnonzero(newlines != 0)
        newlines, delimiters, surplus = (
            newlines[remaining],
            delimiters[remaining],
            surplus[remaining],
        )
    return True


def _pack_bits(flags: np.ndarray) -> np.ndarray:
    packed = np.packbits(flags, bitorder="little").tobytes()
    return np.frombuffer(packed + bytes(-len(packed) % 8), "<u8")


def _compute_prefix_xor(quotes: np.ndarray) -> np.ndarray:
    """The bits that follow an odd number of quotes."""
    for shift in (1, 2, 4, 8, 16, 32):
        quotes = quotes ^ (quotes << shift)
    odd = quotes >> 63
    return np.where(np.bitwise_xor.accumulate(odd) ^ odd, ~quotes, quotes)
