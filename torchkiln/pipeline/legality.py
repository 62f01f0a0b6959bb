"""Naming every op that a target cannot compile, before IREE stops at the first."""

from collections.abc import Hashable, Iterator, Sequence

from torch_mlir import ir

from torchkiln.common.errors import UnsupportedError
from torchkiln.common.options import Options
from torchkiln.ir.builder import create
from torchkiln.ir.constants import WEIGHT
from torchkiln.ir.locations import IllegalOp, refusal, source_line
from torchkiln.ir.program import _PLUMBING, Program, torch_ops, update_function_type
from torchkiln.ir.tensor import defining_op, is_tensor, results_of
from torchkiln.ir.torch_ops import op_name
from torchkiln.lowering.host.globals import Detached
from torchkiln.targets import Target, iree


def _alone(op: ir.Operation) -> ir.Module:
    """Returns a module of just this op, with its constant operands."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = create("func.func", [], [], 1, sym_name="main")
    block = function.regions[0].blocks.append()

    def rebuilt(original: ir.Operation) -> ir.Operation:
        operands = [stand_in(value) for value in original.operands]
        attributes = {name: original.attributes[name] for name in original.attributes}
        return create(original.name, operands, [x.type for x in original.results], **attributes)

    def stand_in(value: ir.Value) -> ir.Value:
        source = defining_op(value)
        if source is not None and source.name.startswith(_PLUMBING) and len(source.results) == 1:
            return rebuilt(source).result
        return block.add_argument(value.type, op.location)

    with ir.InsertionPoint(block):
        used = [new for old, new in zip(results_of(op), rebuilt(op).results) if old.readers]
        create("func.return", used)
    update_function_type(function)
    return module


def find_unsupported(
    program: Program, known: Sequence[IllegalOp], target: Target, options: Options
) -> list[IllegalOp]:
    """Adds to `known` the torch ops that IREE refuses. Asking about each takes a compile."""
    reasons = {
        (remark.op, remark.source): remark.reason for remark in program.remarks if remark.reason
    }
    verdicts: dict[Hashable, bool] = {}
    illegal_ops = list(known)
    for op in torch_ops(program):
        name, line = op_name(op), source_line(op.location)
        key = (name, *(str(value.type) for value in op.operands))
        if key not in verdicts:
            verdicts[key] = op.name != "torch.operator" and iree.accepts(
                _alone(op), target, options.time_limit
            )
        if not verdicts[key]:
            illegal_ops.append(IllegalOp(name, line, reasons.get((name, line))))
    return illegal_ops


def with_lacking_dtypes(program: Program, target: Target) -> Iterator[IllegalOp]:
    """Yields the ops whose results have a dtype that the target lacks."""
    for op in program.statements if target.lacks else ():
        tensors = (x for x in results_of(op) if is_tensor(x.value) and op.name != WEIGHT)
        for dtype in {tensor.dtype.name for tensor in tensors} & target.lacks:
            yield IllegalOp(op_name(op), source_line(op.location), f"{target.name} has no {dtype}")


def is_sure_to_fail(program: Program) -> bool:
    """Returns whether to ask IREE about each op now, and not only once the compile has failed."""
    # An op that was to define a size leaves it undefined, and lowering would stop there.
    lacks_size = not all(size.is_defined for size in program.sizes.unbacked.values())
    return lacks_size or any(op.name == "torch.operator" for op in torch_ops(program))


def refuse_unsupported(
    program: Program, known: Sequence[IllegalOp], target: Target, options: Options
) -> None:
    if illegal_ops := find_unsupported(program, known, target, options):
        raise refusal(illegal_ops, target.name)


def refuse_large_weights(target: Target, weights: Detached) -> None:
    for array in (*weights.embedded.values(), *weights.external.values()):
        if array.nbytes > target.most_bytes:
            raise UnsupportedError(
                f"a weight takes {array.nbytes / 2**30:.1f} GiB, and {target.name} can address "
                f"under {target.most_bytes / 2**30:.0f} GiB in one. Split it, or use --quantize."
            )
