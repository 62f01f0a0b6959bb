"""Running a traced graph op by op, and noting which sides of its branches and loops run."""

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from torchkiln.frontend import frames
from torchkiln.frontend.compat.private import pytree
from torchkiln.frontend.dtypes import all_nodes
from torchkiln.frontend.export.custom_ops import CORRECTIONS
from torchkiln.ir.locations import at_line

SQUEEZES = tuple(getattr(torch.ops.aten.squeeze, name) for name in ("default", "dim", "dims"))
_ops = torch.ops.higher_order
WHILE_LOOP = _ops.while_loop
_BODIES = {
    _ops.cond: ("the true side of the branch", "the false side of the branch"),
    **dict.fromkeys((WHILE_LOOP, _ops.scan, _ops.map_impl), ("the body of the loop",)),
}


class Endless(Exception):
    """A loop has run for more turns than it was allowed."""


class Body(NamedTuple):
    node: str  # With the path of its graph.
    side: int


def bodies_of(module: GraphModule) -> dict[Body, str]:
    """Returns each side of a branch and each loop's body, with a description."""
    return {
        Body(_path(module, node), side): name + at_line(frames.spell(frames.frame_of_node(node)))
        for node in all_nodes(module)
        for side, name in enumerate(_BODIES.get(node.target, ()))
    }


def _path(root: GraphModule, node: Node) -> str:
    paths = (path for path, x in root.named_modules() if getattr(x, "graph", None) is node.graph)
    return f"{next(paths)}:{node.name}"


class Execution:
    """One or more runs of a graph and the graphs inside it."""

    def __init__(self, root: GraphModule, most_turns: float = float("inf")) -> None:
        self._root, self._most_turns, self._entered = root, most_turns, set[tuple[Node, int]]()
        self.turns = 0

    @property
    def entered(self) -> set[Body]:
        return {Body(_path(self._root, node), side) for node, side in self._entered}

    def run(self, module: GraphModule, *arguments: Any) -> Any:
        return _AsTraced(module, self).run(*arguments, enable_io_processing=False)

    def enter(self, node: Node, side: int, body: GraphModule, *arguments: Any) -> Any:
        self._entered.add((node, side))
        self.turns += node.target is WHILE_LOOP
        if self.turns > self._most_turns:
            raise Endless
        return self.run(body, *arguments)


class _AsTraced(Interpreter):
    def __init__(self, module: GraphModule, execution: Execution) -> None:
        super().__init__(module)
        self._execution, self.extra_traceback = execution, False

    def run_node(self, node: Node) -> Any:
        if node.target in _BODIES:
            return self._control_flow(node, *self.fetch_args_kwargs_from_env(node)[0])
        if node.target in CORRECTIONS:
            return CORRECTIONS[node.target](*self.fetch_args_kwargs_from_env(node)[0])
        if node.target not in SQUEEZES:
            return super().run_node(node)
        # Only the axes that were 1 while tracing, whatever the others are now.
        before, after = (x.meta["val"].shape for x in (node.args[0], node))
        kept = iter(zip(map(str, before), self.env[node.args[0]].shape))
        shape = [next(size for name, size in kept if name == str(wanted)) for wanted in after]
        return self.env[node.args[0]].reshape(shape)

    def _control_flow(self, node: Node, *arguments: Any) -> Any:
        execution = self._execution
        if node.target is _ops.cond:
            predicate, *sides, operands = arguments
            side = 0 if predicate else 1
            return execution.enter(node, side, sides[side], *operands)
        if node.target is WHILE_LOOP:
            test, body, carried, others = arguments
            while pytree.tree_leaves(execution.run(test, *carried, *others))[0]:
                carried = execution.enter(node, 0, body, *carried, *others)
            return carried
        body, *given, inputs, others = arguments
        carried, made = given[0] if given else (), []
        for rows in zip(*inputs):
            results = execution.enter(node, 0, body, *carried, *rows, *others)
            carried = results[: len(carried)]
            made.append(results[len(carried) :])
        return [*carried, *map(torch.stack, zip(*made))]
