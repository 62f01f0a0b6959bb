"""Running the MSL in a Metal module as C++, behind the headers in `tests/support/metal_standin`.

The module's own host program drives it, on IREE's CPU device: only its executables are swapped.
"""

import contextlib
import copy
import functools
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from torchkiln.runtime import engine
from torchkiln.runtime.devices.hal import MetalDevice
from torchkiln.runtime.format.levels import best_level
from torchkiln.runtime.memory.buffers import aligned_copy
from torchkiln.targets.compat import linker, metal
from torchkiln.targets.compat.flatbuffers import (
    bytes_in,
    field,
    pointed_to,
    read,
    replace_bytes,
    tables_in,
)

# Of Apple's GPUs. IREE passes a kernel's constants inline.
MOST_BUFFERS, MOST_THREADS, MOST_SHARED_BYTES, MOST_CONSTANT_BYTES = 31, 1024, 32768, 4096
HEADERS = Path(__file__).parent / "metal_standin"
_NAMES = {b"metal": b"local*", b"metal-msl-fb": b"system-elf-x86_64"}
_ARGUMENTS = {
    "buffer(3)": "*({type} *)dispatch->constants",
    "thread_position_in_threadgroup": "{{current % {x}, current / {x} % {y}, current / {x} / {y}}}",
    "threadgroup_position_in_grid": "{{workgroup->x, workgroup->y, workgroup->z}}",
    "threadgroups_per_grid": "{{dispatch->count_x, dispatch->count_y, dispatch->count_z}}",
}


@dataclass
class Kernel:
    name: str
    source: str
    threads: tuple
    constants: int
    buffers: int


def _number(code, table, number):
    return (place := field(code, table, number)) and read(code, place, "I")


def _executables(image):
    """Each with the places of its offset and its length."""
    start = linker._aligned(4 + read(image, 0, "I"))
    for offset, offset_at, length_at in linker._segments(image):
        if image[start + offset :][:4] == b"MTL1":
            yield image[start + offset :][: read(image, length_at, "Q")], offset_at, length_at


def kernels_in(image):
    for code, *_ in _executables(bytes(image)):
        sources = list(metal.sources_in(code).values())
        for table in tables_in(code, pointed_to(code, metal.HEADER_BYTES), 0):
            yield Kernel(
                bytes_in(code, table, 8).decode(),
                sources[_number(code, table, 0)],
                struct.unpack_from("<III", code, field(code, table, 3)),
                _number(code, table, 5),
                read(code, pointed_to(code, field(code, table, 6)), "I"),
            )


def _as_cpp(number, kernel):
    (x, y, z), source = kernel.threads, kernel.source
    assert x * y * z <= MOST_THREADS and kernel.buffers <= MOST_BUFFERS
    assert 4 * kernel.constants <= MOST_CONSTANT_BYTES
    source = re.sub(r"^#.*", "", source, flags=re.M)
    source = re.sub(r"template<.*\nstruct spvUnsafeArray\n(?s:.*?)\n};", "", source)
    source = re.sub(r"(\w+) _m0\[1\];", r"Unsized<\1> _m0;", source)
    shared = re.findall(r"^    threadgroup (\w+) \w+;", source, re.M)
    source = re.sub(
        r"^    threadgroup \w+ (\w+);",
        r"\g<0> { static uint64_t at; standin::spoil(\1, at); }",
        source,
        flags=re.M,
    )
    function, parameters = re.search(r"^kernel void (\w+)\((.*)\)$", source, re.M).groups()
    slots = re.findall(r"^    (?!//).* \[\[id\((\d+)\)\]\];", source, re.M)
    arguments = [
        f"*({type} *)buffers"
        if role == "buffer(0)"
        else _ARGUMENTS[role].format(type=type, x=x, y=y)
        for type, role in re.findall(r"(\w+)&? \w+ \[\[(.*?)\]\]", parameters)
    ]
    shared_bytes = " + ".join(["0", *(f"sizeof({x})" for x in shared)])
    return f"""namespace kernel{number} {{
        {source}
        static_assert({shared_bytes} <= {MOST_SHARED_BYTES});
        int start(const void *, const standin::Dispatch *launch, const standin::Workgroup *group) {{
            using namespace standin;
            bool meets = {int("barrier" in source or "simd" in source)};
            return run("{kernel.name}", launch, group, {x * y * z}, meets, [] {{
                void *buffers[] = {{{", ".join(f"dispatch->bindings[{x}]" for x in slots)}}};
                {function}({", ".join(arguments)});
            }});
        }}
    }}"""


def _library(kernels):
    """With fast math, as IREE has Metal compile it, unless the source turns that off."""
    is_safe = all(kernel.source.startswith(metal.SAFE_MATH) for kernel in kernels)
    attributes = (f"{{0, 0, {x.constants}, {x.buffers}, 1, 1, 1}}" for x in kernels)
    text = f"""#include <metal_stdlib>
        {"".join(_as_cpp(*pair) for pair in enumerate(kernels))}
        using namespace standin;
        const Export exports[] = {{{", ".join(f"kernel{i}::start" for i in range(len(kernels)))}}};
        const Attributes attributes[] = {{{", ".join(attributes)}}};
        const char *const names[] = {{{", ".join(f'"{x.name}"' for x in kernels)}}};
        Header header = {{0, "metal"}};
        const Library library = {{&header, {{}}, {len(kernels)}, exports, attributes, 0, 0, names}};
        extern "C" __attribute__((visibility("default")))
        const void *iree_hal_executable_library_query(uint32_t version, const void *) {{
            header.version = version;
            return &library;
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cc").write_text(text)
        # Without the start files, since with fast math they would flush this process's denormals.
        flags = "-std=c++20 -O1 -ffast-math -march=native -fsingle-precision-constant -fsigned-char"
        flags += " -fno-strict-aliasing -fwrapv -w -shared -fPIC -fvisibility=hidden -nostartfiles"
        flags += " -fno-fast-math" * is_safe  # GCC's own pragma for this is not reliable.
        command = ["g++", *flags.split(), f"-I{HEADERS}", "kernels.cc", "-o", "kernels.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert not done.returncode, done.stderr[:3000]
        return Path(folder, "kernels.so").read_bytes()


def _for_the_cpu(image):
    end = 4 + read(image, 0, "I")
    head, data = bytearray(image[:end]), image[linker._aligned(end) :]
    for table in tables_in(image, pointed_to(image, 4), linker._RODATA_SEGMENTS):
        if field(image, table, 2) and (name := _NAMES.get(bytes_in(image, table, 2))):
            replace_bytes(head, table, 2, name)
    if kernels := list(kernels_in(image)):
        library = _library(kernels)
        # The first segment has no offset to change. If it is an executable, the library goes first.
        swapped = {length_at for *_, length_at in _executables(image)}
        is_first, room = data.startswith(b"MTL1"), linker._aligned(len(library))
        start, shift = (0, room) if is_first else (linker._aligned(len(data)), 0)
        data = library.ljust(room) + data if is_first else data.ljust(start) + library
        for offset, offset_at, length_at in linker._segments(image):
            if length_at in swapped:
                struct.pack_into("<Q", head, length_at, len(library))
            if offset_at:
                struct.pack_into(
                    "<Q", head, offset_at, start if length_at in swapped else offset + shift
                )
    struct.pack_into("<I", head, 0, len(head) - 4)
    return aligned_copy(np.frombuffer(head + bytes(-len(head) % 64) + data, np.uint8))


@functools.cache
def _device():
    return MetalDevice("local-sync")


@contextlib.contextmanager
def standing_in():
    """Here, modules for Metal run."""
    if not shutil.which("g++"):
        pytest.skip("it needs g++, for the Metal stand-in")
    open_gpu, session = engine.open_gpu, engine.Session

    def new_session(own, *others):
        if own.uri == "metal":
            own = copy.copy(own)
            own.archive = copy.copy(own.archive)
            own.archive.image = _for_the_cpu(own.archive.image.tobytes())
            own.level = best_level(own.archive)
        return session(own, *others)

    def open_device(uri, make):
        return _device() if uri == "metal" else open_gpu(uri, make)

    with mock.patch.multiple(engine, open_gpu=open_device, Session=new_session):
        yield
