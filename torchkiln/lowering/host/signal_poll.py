"""A call to the runtime in each turn of a `while` loop, so that a signal can end the loop.

The import is optional. Under IREE's own tools, a function that does nothing takes its place.
"""

from torch_mlir import ir

from torchkiln.common.signature import POLL
from torchkiln.ir.builder import create
from torchkiln.ir.program import Program

_FALLBACK = "_no_poll"


def poll_in_loops(program: Program) -> None:
    loops = [op for op in program.statements if op.name == "scf.while"]
    if not loops:
        return
    for op in loops:
        with ir.InsertionPoint.at_block_begin(op.regions[1].blocks[0]):
            create("util.call", callee=ir.FlatSymbolRefAttr.get(POLL))
    common = {"function_type": ir.FunctionType.get([], [])}
    with ir.InsertionPoint(program.module.body):
        fallback = {"vm.fallback": ir.FlatSymbolRefAttr.get(_FALLBACK)}
        create(
            "util.func", [], [], 1, sym_name=POLL, sym_visibility="private", **common, **fallback
        )
        # Public and unwrapped, since IREE deletes a function that only a declaration refers to.
        stub = {"iree.abi.stub": ir.UnitAttr.get()}
        nothing = create("util.func", [], [], 1, sym_name=_FALLBACK, **common, **stub)
    with ir.InsertionPoint(nothing.regions[0].blocks.append()):
        create("util.return")
