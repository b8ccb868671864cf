"""A CRC-32 of a whole Parquet file, stored in its metadata and located without decoding it.

A Parquet reader may exhaust memory on a corrupt file, so the checksum is verified first.
"""

import zlib

CHECKSUM_KEY, CHECKSUM_PLACEHOLDER = "slopewise_crc32", "00000000"
# The key, followed by the Thrift header of an 8-byte string.
_MARKER = CHECKSUM_KEY.encode() + b"\x18\x08"


def has_checksum(content: bytes) -> bool:
    return content.rfind(_MARKER) >= 0


def write_checksum(content: memoryview) -> None:
    """Replace `CHECKSUM_PLACEHOLDER` with the checksum, in place."""
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    start = footer_start + bytes(content[footer_start:]).rindex(_MARKER) + len(_MARKER)
    content[start : start + len(CHECKSUM_PLACEHOLDER)] = _compute_checksum(content, start)


def verify_checksum(content: bytes) -> bool:
    start = content.rfind(_MARKER) + len(_MARKER)
    expected = _compute_checksum(memoryview(content), start)
    return has_checksum(content) and content.startswith(expected, start)


def _compute_checksum(content: memoryview, start: int) -> bytes:
    """The CRC-32 of all bytes except the checksum itself, which begins at `start`."""
    end = start + len(CHECKSUM_PLACEHOLDER)
    return b"%08x" % zlib.crc32(content[end:], zlib.crc32(content[:start]))
