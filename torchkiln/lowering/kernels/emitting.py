"""A plan's code, as one of IREE's executables."""

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torchkiln.ir.builder import create, for_iree, parse_type
from torchkiln.ir.index import RuntimeIndex, index_value, unravel
from torchkiln.ir.program import Program, current_program
from torchkiln.ir.rewrite import Step
from torchkiln.ir.sizes import product
from torchkiln.ir.tensor import after_erasure
from torchkiln.lowering.kernels.launch import Plan
from torchkiln.lowering.kernels.memory import Memory, stored_as
from torchkiln.lowering.kernels.vectors import held_as


def _emit_all(program: Program) -> None:
    with after_erasure():
        for kernel in program.kernels.values():
            kernel.emit()


STEP = Step("emit-kernels", "Write the code of each distinct kernel", _emit_all)


def emit(plan: Plan, name: str, symbols: list[str]) -> None:
    launch, index, binding = plan.launch, parse_type("index"), parse_type("!stream.binding")
    buffers, given = launch.buffers, len(launch.inputs)
    parameters = [binding] * given + [index] * len(symbols) + [binding] * (len(buffers) - given)
    entry = _new_executable(plan, name, parameters)
    with ir.InsertionPoint(entry):
        values = [RuntimeIndex(argument) for argument in entry.arguments if argument.type == index]
        kernel = launch.new_kernel(dict(zip(symbols, values)), entry)
        bindings = [argument for argument in entry.arguments if argument.type == binding]
        for (slot, held), argument in zip(buffers.items(), bindings):
            memref = launch.bind(argument, held_as(stored_as(held.dtype)), kernel.size(held.count))
            kernel.memories[slot] = Memory(memref, held.dtype, kernel.vectors)
        for number in launch.own_places(kernel, product(plan.grid)):
            places = unravel(number, [kernel.size(size) for size in plan.grid])
            kernel.place = [0 if size == 1 else place for size, place in zip(plan.grid, places)]
            plan.body(kernel)
        create("func.return")
    # A third of the ops repeat an address. IREE would carry them through dozens of passes.
    merging = PassManager.parse("any(cse)")
    merging.enable_verifier(False)
    merging.run(entry.owner.operation)


def _new_executable(plan: Plan, name: str, parameters: list[ir.Type]) -> ir.Block:
    """Returns the body of its one function."""
    launch, reference = plan.launch, ir.FlatSymbolRefAttr.get(name)
    with ir.InsertionPoint.at_block_begin(current_program().module.body):
        executable = create("stream.executable", [], [], 1, sym_name=name, sym_visibility="private")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        export = create(
            "stream.executable.export", [], [], 1, sym_name=name, function_ref=reference
        )
        counter = export.regions[0].blocks.append(parse_type("index"))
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
