"""Keeping the KV cache in bf16.

Beside quantized weights, f32 would be much of what a step reads.
"""

from functools import partial

import numpy as np
from torch_mlir import ir

from torchkiln.common.dtypes import BF16, F32
from torchkiln.dialect import Map, Reshape, Scatter, build, producer
from torchkiln.dialect.base import as_kind
from torchkiln.dialect.movement import View
from torchkiln.dialect.scalar import LOOKUP, READ, Scalar, lookup, substitute, tensors_in
from torchkiln.ir.program import Program, body_of, current_program, update_function_type
from torchkiln.ir.rewrite import Step, remove_dead_code, replace_uses
from torchkiln.ir.tensor import Tensor


def _rounded(tensor: Tensor) -> Tensor:
    """Rounds to bf16 before any reshape, so that the rounding can fuse into the map that makes
    `tensor`.
    """
    if view := producer(tensor, Reshape):
        return build.reshape(_rounded(view.input), tensor.shape)
    return build.convert(tensor, BF16)


def _looking_up(wide: Tensor, narrow: Tensor, node: Scalar) -> Scalar | None:
    is_ours = node.op == LOOKUP and node.detail == wide
    return lookup(narrow, node.operands).to(F32) if is_ours else None


def _follow(wide: Tensor, narrow: Tensor) -> None:
    """Gives each reader of `wide` the tensor `narrow`, which is widened only where it must be."""
    for reader in wide.readers:
        with ir.InsertionPoint(reader), reader.location:
            types = tuple(Tensor(x).type.with_dtype(BF16) for x in reader.results)
            if view := as_kind(reader, View):
                _follow(view.result, view.but(input=narrow, types=types).emit())
            elif (op := as_kind(reader, Scatter)) and op.destination == wide:
                updates = _rounded(op.updates)
                _follow(op.result, op.but(destination=narrow, updates=updates, types=types).emit())
            elif (rows := as_kind(reader, Map)) and wide not in tensors_in(rows.body, READ):
                body = substitute(rows.body, partial(_looking_up, wide, narrow))
                for old, new in zip(rows.results, rows.but(body=body).emit_all()):
                    replace_uses(old, new)
            elif reader.name == "func.return":
                reader.operands[list(reader.operands).index(wide.value)] = narrow.value
            else:
                replace_uses(wide, build.convert(narrow, F32), within=reader)


def _run(program: Program) -> None:
    chosen = {
        i for i in program.interface.caches if program.interface.state[i][1].dtype == F32.numpy
    }
    for position in chosen:
        name, array = program.interface.state[position]
        program.interface.state[position] = name, np.zeros(array.shape, BF16.numpy)
    for function, signature in program.entry_points:
        block = body_of(function)
        for position, argument in zip(signature.state, [*block.arguments][len(signature.inputs) :]):
            if position in chosen:
                _narrow(argument, block)
        update_function_type(function)
    remove_dead_code(program)


def _narrow(argument: ir.BlockArgument, block: ir.Block) -> None:
    uses = [(use.owner.operation, use.operand_number) for use in argument.uses]
    argument.set_type(Tensor(argument).type.with_dtype(BF16).torch)
    with ir.InsertionPoint.at_block_begin(block):
        wide = build.convert(Tensor(argument), F32)
    for user, number in uses:
        user.operands[number] = wide.value
    current_program().rewriter.readings.clear()
    _follow(wide, Tensor(argument))


STEP = Step("narrow-caches", "Keep a generating model's keys and values in bf16", _run)
