"""Building a module's library."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.native import struct_layout as layout
from torchkiln.native.data import Section, add_constant
from torchkiln.native.description import describe, describe_level
from torchkiln.native.host_program import Linkage, translate
from torchkiln.native.host_runtime import aarch64, calls, handles, x86_64
from torchkiln.native.host_runtime.weights import Shared
from torchkiln.native.kernels import PAGE, add_kernels
from torchkiln.native.linker import link
from torchkiln.native.llvm_text import Address, FunctionText, ModuleText
from torchkiln.native.python_frontend import RuntimeCompiler
from torchkiln.runtime.format import weights as weights_file
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.format.levels import LevelCode, levels_of
from torchkiln.runtime.memory.buffers import address_of
from torchkiln.runtime.native.abi import Names
from torchkiln.targets.compat.linker import executables_in

_MACHINES = {"x86_64": x86_64, "aarch64": aarch64}


def _export(
    runtime: RuntimeCompiler, symbol: str, function: Callable[..., Any], *last: int
) -> None:
    """Defines a public function that calls one of the runtime's, perhaps with more arguments."""
    out = FunctionText(runtime.module)
    names = [out.new_name() for _ in range(function.__code__.co_argcount - len(last))]
    out.do(f"llvm.return {out.call(runtime.symbol_of(function), [*names, *last])} : i64")
    out.define(f"llvm.func @{symbol}({', '.join(f'{x}: i64' for x in names)}) -> i64")


def _define_exports(runtime: RuntimeCompiler, names: Names) -> list[str]:
    functions: dict[str, Sequence[Any]] = {
        names.open: [handles.open_handle],
        names.close: [handles.close],
        names.reset: [handles.reset],
        **{symbol: [calls.call, number] for number, symbol in enumerate(names.entries)},
        **{
            names.for_python(x.__name__): [x]
            for x in (handles.open_with, calls.lend, calls.give_back, calls.set_poll)
        },
    }
    for symbol, arguments in functions.items():
        _export(runtime, symbol, *arguments)
    return list(functions)


def _add_level(
    archive: Archive,
    level: LevelCode,
    runtime: RuntimeCompiler,
    sections: tuple[Section, Section],
    parameters: Mapping[str, Address | int],
) -> tuple[list[Address], dict[str, Address]]:
    """Returns the level's functions, and where its weights are."""
    (code, data), metadata, places = sections, archive.metadata, dict[str, Address]()
    weights = level.embedded_weights

    def constant(attribute: str) -> Address:
        address, within = add_constant(data, attribute, weights)
        places.update(within)
        return address

    files = executables_in(
        level.image, {start for start, _ in level.description.weight_places.values()}
    )
    kernels = {name: x for elf in files for name, x in add_kernels(code, elf).items()}
    ranks = {
        x.name: [
            len(spec.shape) for spec in (*x.inputs, *(metadata.state[i].spec for i in x.state))
        ]
        for x in metadata.entry_points
    }
    assert level.description.host_program
    text = zlib.decompress(archive.fetch(level.description.host_program).data).decode()
    prefix = f"level.{level.hardware['cpu'].replace('-', '_')}"
    return translate(text, ranks, Linkage(prefix, runtime, kernels, constant, parameters)), places


def build_library(archive: Archive, weights: np.ndarray | None, names: Names) -> np.ndarray:
    """Returns the bytes of an ELF file. `weights` is the content of the weights file, if any."""
    architecture, module = archive.metadata.hardware["architecture"], ModuleText()
    machine = _MACHINES[architecture]
    runtime = RuntimeCompiler(module, {x86_64: machine})
    code, data = Section("kernels", PAGE), Section("weights")
    parameters: dict[str, Address | int] = {}
    if weights is not None:
        entries = weights_file.entries(weights).items()
        parameters = {name: address_of(x) - address_of(weights) for name, x in entries}
    levels = []
    for number, level in enumerate(levels_of(archive)):
        functions, places = _add_level(archive, level, runtime, (code, data), parameters)
        levels.append(describe_level(level.hardware["features"], machine, functions))
        if number == 0:  # The other levels take its weights as their parameters.
            parameters |= places
    module.table(describe(archive, weights, levels, names, data), "program")
    module.zeros("shared", layout.size_of(Shared) // layout.WORD)
    for section in (code, data):
        module.linked(section.symbol)
    return link(module, code, data, _define_exports(runtime, names), architecture)
