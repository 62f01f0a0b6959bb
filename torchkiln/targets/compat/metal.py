"""Changes to the Metal executables that IREE writes.

IREE has Metal compile their source with fast math, which loses masks, NaN and infinity. So the
source that we ship turns that off itself. And its SPIRV-Cross cannot write `simdgroup_matrix`, so
our kernels call `mix` in the place of a product of fragments. It also moves a shuffle into the side
of a `?:` that reads it, where only some threads would run it.
"""

import itertools
import re
import struct
from collections.abc import Iterator

from torchkiln.targets.compat.edits import StaleWorkaround, edit
from torchkiln.targets.compat.flatbuffers import (
    bytes_in,
    field,
    pointed_to,
    read,
    replace_bytes,
    tables_in,
)

SAFE_MATH = "#pragma METAL fp math_mode(safe)\n"
HEADER_BYTES = 64  # Before an executable's FlatBuffer. Its length is at byte 8.

_EXECUTABLE = re.compile(r'dense<"0x(4D544C31\w+)"> : vector<\d+xi8>')  # It starts with MTL1.
# The pragma leaves the choice of these to the compiler's options.
_APPROXIMATE = re.compile(
    r"\bfast::(?=(?:max|min|clamp)\()|(?<![\w:])(?=(?:r?sqrt|fmod|powr?|exp2?|log2?|sin|cos|tan)\()"
)
_SHUFFLE = re.compile(r"\bspvSubgroupShuffle\w*\(")
_CONDITIONAL = re.compile(
    r"^( *+)(?=.*spvSubgroupShuffle)(?=.* (?:\?|&&|\|\|) )(\S.*)", re.MULTILINE
)
_PLACEHOLDER, _PRELUDE_END = re.compile(r"\bmix\("), "using namespace metal;\n"
_PRODUCT = """
inline __attribute__((always_inline)) float2 multiply_fragments(float2 a, float2 b, float2 c)
{
    simdgroup_matrix<float, 8, 8> left, right, before, after;
    reinterpret_cast<thread float2&>(left.thread_elements()) = a;
    reinterpret_cast<thread float2&>(right.thread_elements()) = b;
    reinterpret_cast<thread float2&>(before.thread_elements()) = c;
    simdgroup_multiply_accumulate(after, left, right, before);
    return reinterpret_cast<thread float2&>(after.thread_elements());
}
"""
_LIBRARIES, _SOURCE, _CODE = 1, 0, 1  # Fields of IREE's tables.
_PIPELINES, _BINDING_FLAGS, IMMUTABLE = 0, 6, 1


def sources_in(executable: bytes | bytearray) -> dict[int, str]:
    """Returns each library's source, by the table that holds it."""
    libraries = tables_in(executable, pointed_to(executable, HEADER_BYTES), _LIBRARIES)
    tables = (pointed_to(executable, field(executable, x, _SOURCE)) for x in libraries)
    return {table: bytes_in(executable, table, _CODE).decode() for table in tables}


def binding_flags_in(executable: bytes | bytearray) -> Iterator[int]:
    """Yields where each binding's flags lie."""
    for pipeline in tables_in(executable, pointed_to(executable, HEADER_BYTES), _PIPELINES):
        if place := field(executable, pipeline, _BINDING_FLAGS):
            start = pointed_to(executable, place)
            yield from range(start + 4, start + 4 + 8 * read(executable, start, "I"), 8)


def _with_products(source: str) -> str:
    source, count = _PLACEHOLDER.subn("multiply_fragments(", source)
    if not count:
        return source
    if source.count(_PRELUDE_END) != 1:
        raise StaleWorkaround("Metal source")
    prelude = f"#include <metal_simdgroup_matrix>\n{_PRELUDE_END}{_PRODUCT}"
    return source.replace(_PRELUDE_END, prelude)


def _with_uniform_shuffles(source: str) -> str:
    """Gives each shuffle in a conditional expression a statement of its own, before that."""
    numbers = itertools.count()

    def hoisted(found: re.Match[str]) -> str:
        (indent, line), before = found.groups(), []
        if line.startswith(("for ", "while ", "else ", "}")):
            raise StaleWorkaround("Metal source")
        while calls := list(_SHUFFLE.finditer(line)):
            start = calls[-1].start()  # The last has no other among its arguments.
            depths = itertools.accumulate((x == "(") - (x == ")") for x in line[calls[-1].end() :])
            end, name = calls[-1].end() + list(depths).index(-1) + 1, f"shuffled{next(numbers)}"
            before.append(f"{indent}auto {name} = {line[start:end]};\n")
            line = line[:start] + name + line[end:]
        return "".join(before) + indent + line

    return _CONDITIONAL.sub(hoisted, source)


def with_safe_executables(vm_module: str) -> str:
    """Edits the Metal executables in the text of a module in IREE's `vm` dialect."""

    def amended(found: re.Match[str]) -> str:
        executable = bytearray.fromhex(found[1])
        if not (sources := sources_in(executable)) or not all(
            "kernel " in x for x in sources.values()
        ):
            raise StaleWorkaround("Metal source")
        for table, source in sources.items():
            source = _with_uniform_shuffles(_APPROXIMATE.sub("precise::", source))
            safe = SAFE_MATH + _with_products(source)
            replace_bytes(executable, table, _CODE, safe.encode())
        # IREE's driver has this flag backwards: it declares only those buffers to be written.
        for place in binding_flags_in(executable):
            struct.pack_into("<Q", executable, place, IMMUTABLE)
        struct.pack_into("<Q", executable, 8, len(executable) - HEADER_BYTES)
        return f'dense<"0x{executable.hex()}"> : vector<{len(executable)}xi8>'

    creations = r"vm\.call\S* @hal\.executable\.create"
    return edit(vm_module, _EXECUTABLE, amended, one_for_each=creations, what="Metal executables")
