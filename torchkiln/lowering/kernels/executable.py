"""A plan's code, as one of IREE's executables."""

import hashlib
from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torchkiln.ir.builder import create, for_iree, parse_type
from torchkiln.ir.index import RuntimeIndex, index_value, unravel
from torchkiln.ir.program import current_program
from torchkiln.ir.sizes import product
from torchkiln.lowering.host.shape_materialization import WORKLOAD
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory, stored_as
from torchkiln.lowering.kernels.vectors import held_as


def emit(plan: Plan, name: str, symbols: list[str]) -> None:
    launch, index, binding = plan.launch, parse_type("index"), parse_type("!stream.binding")
    buffers, given = launch.buffers, len(launch.inputs)
    parameters = [binding] * given + [index] * len(symbols) + [binding] * (len(buffers) - given)
    entry = _new_executable(plan, name, parameters)
    values, bindings = ([x for x in entry.arguments if x.type == t] for t in (index, binding))
    with ir.InsertionPoint(entry):
        size = launch.new_kernel(dict(zip(symbols, map(RuntimeIndex, values))), entry).size
        for held, argument in zip(buffers.values(), bindings):
            values.append(launch.bind(argument, held_as(stored_as(held.dtype)), size(held.count)))
        if launch.SETS_BODY_APART:
            callee = _body_apart(plan, symbols, values)
            with launch.float_mode():
                create("func.call", values, callee=callee)
        else:
            _build_body(plan, symbols, values)
        create("func.return")


def _build_body(plan: Plan, symbols: list[str], values: Sequence[ir.Value]) -> None:
    """Builds the loop over a workgroup's places. `values` are the symbols', then the buffers."""
    launch, entry = plan.launch, ir.InsertionPoint.current.block
    kernel = launch.new_kernel(dict(zip(symbols, map(RuntimeIndex, values))), entry)
    for (slot, held), memref in zip(launch.buffers.items(), values[len(symbols) :]):
        kernel.memories[slot] = Memory(memref, held.dtype, kernel.vectors)
    for number in launch.own_places(kernel, product(plan.grid)):
        places = unravel(number, [kernel.size(size) for size in plan.grid])
        kernel.place = [0 if size == 1 else place for size, place in zip(plan.grid, places)]
        plan.body(kernel)


def _body_apart(plan: Plan, symbols: list[str], values: Sequence[ir.Value]) -> ir.Attribute:
    """Builds the body as a function of its own.

    It is named after its code, so that IREE can still merge the kernels that come out the same.
    """
    types, caller = [value.type for value in values], ir.InsertionPoint.current.block.owner
    with ir.InsertionPoint(caller.operation.block):
        type = ir.FunctionType.get(types, [])
        function = create("func.func", [], [], 1, sym_name="body", function_type=type)
    with ir.InsertionPoint(block := function.regions[0].blocks.append(*types)):
        _build_body(plan, symbols, list(block.arguments))
        create("func.return")
    # A third of the ops repeat an address.
    merging = PassManager.parse("any(cse)")
    merging.enable_verifier(False)
    merging.run(function)
    code = function.get_asm(binary=True, use_local_scope=True, assume_verified=True)
    name = f"k{hashlib.sha256(code).hexdigest()[:32]}.body"
    function.attributes["sym_name"] = ir.StringAttr.get(name)
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    return ir.FlatSymbolRefAttr.get(name)


def _new_executable(plan: Plan, name: str, parameters: list[ir.Type]) -> ir.Block:
    """Returns the body of its one function."""
    launch, reference = plan.launch, ir.FlatSymbolRefAttr.get(name)
    with ir.InsertionPoint.at_block_begin(current_program().module.body):
        executable = create("stream.executable", [], [], 1, sym_name=name, sym_visibility="private")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        export = create(
            "stream.executable.export", [], [], 1, sym_name=name, function_ref=reference
        )
        counter = export.regions[0].blocks.append(*[parse_type("index")] * WORKLOAD)
        with ir.InsertionPoint(counter):
            counts = launch.launch_grid(RuntimeIndex(counter.arguments[0]))
            create("stream.return", [index_value(count) for count in counts])
        inner = create("builtin.module", [], [], 1)
        create("stream.executable.end")
    attributes = launch.attributes() | {
        "sym_name": name,
        "function_type": ir.FunctionType.get(parameters, []),
        "translation_info": for_iree("iree_codegen", f"translation_info<{launch.translation}>"),
    }
    with ir.InsertionPoint(inner.regions[0].blocks.append()):
        return create("func.func", [], [], 1, **attributes).regions[0].blocks.append(*parameters)
