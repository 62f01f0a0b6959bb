"""Finding the fields of IREE's FlatBuffers, to change them in place."""

import struct


def read(code: bytes | bytearray, at: int, format: str) -> int:
    return struct.unpack_from(f"<{format}", code, at)[0]


def pointed_to(code: bytes | bytearray, at: int) -> int:
    return at + read(code, at, "I")


def field(code: bytes | bytearray, table: int, number: int) -> int:
    """Returns where a field lies, or 0 if the table leaves it out."""
    vtable, slot = table - read(code, table, "i"), 4 + 2 * number
    offset = read(code, vtable + slot, "H") if slot < read(code, vtable, "H") else 0
    return offset and table + offset


def tables_in(code: bytes | bytearray, table: int, number: int) -> list[int]:
    """Returns the tables in a field that is a list of tables."""
    place = field(code, table, number)
    start = place and pointed_to(code, place)
    return [pointed_to(code, start + 4 + 4 * i) for i in range(start and read(code, start, "I"))]


def bytes_in(code: bytes | bytearray, table: int, number: int) -> bytes:
    start = pointed_to(code, field(code, table, number))
    return bytes(code[start + 4 :][: read(code, start, "I")])


def replace_bytes(code: bytearray, table: int, number: int, content: bytes) -> None:
    """Replaces a string. The new one goes at the end."""
    code += bytes(-len(code) % 4)
    place = field(code, table, number)
    struct.pack_into("<I", code, place, len(code) - place)
    code += struct.pack("<I", len(content)) + content + bytes(4 - len(content) % 4)
