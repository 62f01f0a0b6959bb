"""PyTorch's `cond`, `while_loop`, `scan` and `map`, as branches and loops around their graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch.fx import Node

from torchkiln.common.dtypes import BOOL
from torchkiln.dialect import build, control
from torchkiln.dialect.control import Tensors
from torchkiln.dialect.scalar import Scalar, read
from torchkiln.ir.tensor import Tensor, TensorType

_ops = torch.ops.higher_order


class Importer(Protocol):
    """What these functions need of the importer of the enclosing graph."""

    def tensor(self, argument: Any) -> Tensor: ...

    def type_of(self, value: Any) -> TensorType: ...

    def inline(self, body: Node, operands: Sequence[Any]) -> list[Tensor]: ...


def _truth(tensor: Tensor) -> Scalar:
    return read(build.reshape(tensor, ())).to(BOOL)


def _cond(graph: Importer, node: Node) -> Tensors:
    predicate, *bodies, operands = node.args
    sides = [partial(graph.inline, body, operands) for body in bodies]
    types = [graph.type_of(value) for value in node.meta["val"]]
    return control.branch(_truth(graph.tensor(predicate)), sides, types)


def _while_loop(graph: Importer, node: Node) -> Tensors:
    test, body, carried, others = node.args
    return control.repeat_while(
        lambda values: _truth(*graph.inline(test, [*values, *others])),
        lambda values: graph.inline(body, [*values, *others]),
        [*map(graph.tensor, carried)],
    )


def _scanned(graph: Importer, node: Node, carried: Any, inputs: Any, others: Any) -> Tensors:
    return control.scan(
        lambda values, rows: graph.inline(node.args[0], [*values, *rows, *others]),
        [*map(graph.tensor, carried)],
        [*map(graph.tensor, inputs)],
        [graph.type_of(value) for value in node.meta["val"][len(carried) :]],
    )


CONTROL_FLOW: dict[Any, Callable[[Importer, Node], Tensors]] = {
    _ops.cond: _cond,
    _ops.while_loop: _while_loop,
    _ops.scan: lambda graph, node: _scanned(graph, node, *node.args[1:]),
    _ops.map_impl: lambda graph, node: _scanned(graph, node, (), *node.args[1:]),
}
