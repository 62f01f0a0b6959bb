"""Importing one FX graph as the body of a function, through torch-mlir's importer."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch_mlir import ir
from torch_mlir.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter

from torchkiln.common.dtypes import I64
from torchkiln.common.errors import summarize
from torchkiln.common.signature import ShapeGuard
from torchkiln.common.torch_tensors import to_array
from torchkiln.dialect import build
from torchkiln.dialect.scalar import read
from torchkiln.dialect.unbacked import require_guard, settle
from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import OpOverload, pytree
from torchkiln.frontend.decompose.legality import schema_name
from torchkiln.frontend.decompose.strides import is_whole_storage
from torchkiln.frontend.decompose.unused import INDEXING
from torchkiln.frontend.dtypes import DTYPES, tensors_of, why_unsupported
from torchkiln.frontend.importer.constants import fold_constants
from torchkiln.frontend.importer.control_flow import CONTROL_FLOW
from torchkiln.frontend.importer.symbols import Inexpressible, Symbols
from torchkiln.ir.builder import create, parse_type, value_of
from torchkiln.ir.constants import constant
from torchkiln.ir.locations import IllegalOp, current_line
from torchkiln.ir.program import current_program
from torchkiln.ir.sizes import Size
from torchkiln.ir.tensor import Tensor, TensorType, record_shapes
from torchkiln.ir.torch_ops import KEEP, SIZE, decode, item_symbols
from torchkiln.passes.torch_to_kiln.arguments import element

aten = torch.ops.aten

_NUMBER_TYPES = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_ITEMS = (aten._local_scalar_dense.default, aten.item.default)
_HINTS = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}


def type_of(tensor: torch.Tensor, symbols: Symbols) -> TensorType:
    if reason := why_unsupported(tensor):
        raise Inexpressible(reason)
    return TensorType(symbols.shape(tensor), DTYPES[tensor.dtype])


class GraphImporter(GraphNodeImporter):
    """torch-mlir's importer, extended to leave weights uncopied, keep full shapes and list all
    failures.
    """

    def __init__(self, block: ir.Block, symbols: Symbols, known: dict[Node, Any]) -> None:
        module = current_program().module
        super().__init__(
            FxImporter(module=module), module.context, ContextCache(module.context), block
        )
        self._symbols, self._known = symbols, known
        self._items: dict[str, ir.Value] = {}
        self._skipped: set[Node] = set()
        self._failed: set[Node] = set()  # Those of them that have no stand-in.
        self.illegal_ops: list[IllegalOp] = []
        self.guards: list[ShapeGuard] = []

    def import_node(self, node: Node) -> None:
        frame = frames.frame_of_node(node)
        location = ir.Location.file(*frame, 0) if frame else ir.Location.unknown()
        with location:
            try:
                self._import(node, location, frames.spell(frame))
            except (
                Inexpressible,
                NotImplementedError,
                AssertionError,
                KeyError,
                TypeError,
            ) as error:
                self._skipped.add(node)
                self._failed.add(node)
                if not self._failed.intersection(node.all_input_nodes):
                    reason = summarize(error) if isinstance(error, Inexpressible) else None
                    self.illegal_ops.append(
                        IllegalOp(schema_name(node.target), frames.spell(frame), reason)
                    )
                self._stand_in(node)

    def _import(self, node: Node, location: ir.Location, line: str | None) -> None:
        value = node.meta.get("val")
        if node in self._known:
            self.bind_node_value(node, lambda: self._constant(self._known[node]))
        elif node.op != "call_function" or node.target in _HINTS:
            return
        elif node.target is aten._assert_scalar.default and not self._reads_items(node.args[0]):
            self._assume(node.args[0].meta["val"] if isinstance(node.args[0], Node) else True, line)
        elif node.target in _ITEMS:
            self.take_number(value, self.tensor(node.args[0]))
            self.bind_node_value(node, self._number(value))
        elif type(value) in _NUMBER_TYPES or isinstance(value, int | float):
            self.bind_node_value(node, self._number(value))
        elif node.target in CONTROL_FLOW:
            self._control_flow(node)
        elif node.target is operator.getitem:
            self._import_getitem(location, node)
        elif not isinstance(node.target, OpOverload):
            raise Inexpressible("write it with torch.cond, while_loop, scan or map")
        elif is_random(node):
            raise Inexpressible(
                "it draws random numbers; call model.eval(), or pass them as inputs"
            )
        elif "as_strided" in str(node.target) and not is_whole_storage(node.args[0].meta["val"]):
            raise Inexpressible("it reads the memory behind a view; call .clone() first")
        else:
            self._call(node, location)

    def _call(self, node: Node, location: ir.Location) -> None:
        types = [type_of(tensor, self._symbols) for tensor in tensors_of(node)]
        # Naming the target skips the importer's own rewrites, which drop assertions and refuse
        # as_strided.
        target = (
            aten.as_strided_copy.default if node.target is aten.as_strided.default else node.target
        )
        self._import_torch_op_overload(location, node, target)
        if not types:
            return
        op = self.resolve_node_value(node).owner.operation
        if str(op.results[0].type).startswith("!torch.list"):
            op = create("torch.prim.ListUnpack", [op.result], [type.torch for type in types])
            self._unpack_list_values[node] = tuple(op.results)
        shapes = iter(type.shape for type in types)
        is_tensor = (str(result.type).startswith("!torch.vtensor") for result in op.results)
        record_shapes(op, [next(shapes) if tensor else () for tensor in is_tensor])
        if target in INDEXING or node.meta.get("unbacked_bindings"):  # Its size may be in use.
            create("torch.operator", [op.results[0]], [], name=f"torch.{KEEP}")

    def _control_flow(self, node: Node) -> None:
        results = CONTROL_FLOW[node.target](self, node)
        self._multi_result_nodes.add(node)
        for position, (value, result) in enumerate(zip(node.meta["val"], results)):
            if isinstance(value, torch.Tensor):
                self.bind_node_value(node, result.value, position)
            elif value is not None:
                self.take_number(value, result)

    def type_of(self, value: Any) -> TensorType:
        """Returns a value's type. A number that a branch or a loop hands on travels in a tensor."""
        if isinstance(value, torch.Tensor):
            return type_of(value, self._symbols)
        return TensorType((), I64)

    def tensor(self, argument: Any) -> Tensor:
        value = (
            decode(self.resolve_node_value(argument)) if isinstance(argument, Node) else argument
        )
        return value if isinstance(value, Tensor) else build.compute((), element(value or 0, I64))

    def take_number(self, number: Any, tensor: Tensor) -> None:
        """Binds `number` to the value in `tensor`, or checks it if tracing took it to equal
        something else.
        """
        value = read(build.reshape(tensor, ()))
        if name := self._symbols.name_item(number):
            self._items[name] = tensor.value
        elif isinstance(size := decode(self._number(number)()), Size) and not tensor.dtype.is_float:
            settle(size, value)
        else:
            message = f"the number{current_line()} is not the one that the model needs"
            build.check((), ~value.equals(element(size, value.dtype)), message)

    def inline(self, body: Node, operands: Sequence[Any]) -> list[Tensor]:
        """Imports a branch's or a loop's graph here.

        An operand is a tensor, or one of our nodes.
        """
        graph = getattr(body.graph.owning_module, body.target).graph
        pairs = list(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        known = {x: self._known[y] for x, y in pairs if isinstance(y, Node) and y in self._known}
        known = fold_constants(graph, known)
        inner = GraphImporter(ir.InsertionPoint.current.block, self._symbols, known)
        inner._items, inner.illegal_ops, inner.guards = self._items, self.illegal_ops, self.guards
        for node, operand in pairs:
            value = node.meta.get("val", operand)
            if node in known:
                continue
            if isinstance(value, torch.Tensor):
                given = operand if isinstance(operand, Tensor) else self.tensor(operand)
                inner.bind_node_value(node, given.value)
                continue
            if isinstance(operand, Tensor):
                inner.take_number(value, operand)
            inner.bind_node_value(node, inner._number(value))
        for node in graph.nodes:
            inner.import_node(node)
        return [inner.tensor(x) for x in pytree.tree_leaves(graph.output_node().args)]

    def _assume(self, condition: Any, line: str | None) -> None:
        if not isinstance(condition, torch.SymBool) or not condition.node.expr.free_symbols:
            return
        if guard := self._symbols.guard(condition.node.expr, line):
            self.guards.append(guard)
        else:
            require_guard(self._symbols.text(condition.node.expr), line)

    def _reads_items(self, condition: Any) -> bool:
        if not isinstance(condition, Node) or condition in self._failed:
            return False
        value = condition.meta["val"]
        return isinstance(value, torch.SymBool) and bool(
            item_symbols(self._symbols.text(value.node.expr))
        )

    def _number(self, value: Any) -> Callable[[], ir.Value]:
        if type(value) not in _NUMBER_TYPES:
            return partial(self._import_literal, value)
        text = self._symbols.text(value.node.expr)
        items = [self._items[name] for name in item_symbols(text)]
        if isinstance(value, torch.SymInt) and not items:
            text = str(self._symbols.size(value))
        kind = parse_type(f"!torch.{_NUMBER_TYPES[type(value)]}")
        listed = partial(
            value_of, "torch.prim.ListConstruct", items, parse_type("!torch.list<vtensor>")
        )
        return lambda: value_of(SIZE, [listed()] if items else [], kind, expression=text)

    def _constant(self, value: Any) -> ir.Value:
        if not isinstance(value, torch.Tensor):
            return self._import_literal(value)
        type_of(value, self._symbols)
        return constant(to_array(value)).value

    def survivors(self) -> list[Node]:
        """Returns the tensors to keep alive after a failure, so that later stages look at their
        ops too.
        """
        bound = (node for node, _ in self._v if isinstance(node, Node) and node not in self._known)
        ends = (
            x
            for x in bound
            if any(user.op == "output" or user in self._skipped for user in x.users)
        )
        return [node for node in ends if isinstance(node.meta.get("val"), torch.Tensor)]

    def _stand_in(self, node: Node) -> None:
        """Gives a failed op a placeholder result, so that one report can name all failures."""
        try:
            types = [type_of(tensor, self._symbols) for tensor in tensors_of(node)]
        except Inexpressible:
            return
        if (
            len(types) == 1
            and isinstance(node.meta["val"], torch.Tensor)
            and (node, 0) not in self._v
        ):
            op = create("builtin.unrealized_conversion_cast", [], [types[0].torch])
            record_shapes(op, [types[0].shape])
            self.bind_node_value(node, op.result)
            self._failed.discard(node)


def is_random(node: Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in node.target.tags
