"""`options={"freezing": True}`: a subgraph whose weights are constants, to fold and pack once."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchkiln.common.options import Options
from torchkiln.dynamo.subgraph import Subgraph

_MOST_COPIES = 8  # Later sets of weights are passed as inputs.
_version_of = operator.attrgetter("_version")


class Frozen:
    """Compiles the graph for each set of weights that it meets.

    Dynamo gives one graph to every instance of a class, and a weight may be replaced or changed in
    place. So each call checks which tensors it has, their addresses and their version counters.
    """

    def __init__(self, graph: GraphModule, options: Options, places: Sequence[int]) -> None:
        self._options, self._places, self.unfrozen = options, places, Subgraph(graph, options)
        count = len(graph.graph.find_nodes(op="placeholder"))
        self._others = [place for place in range(count) if place not in places]
        # Each holds its weights and their memory, so no others can get their ids or addresses.
        self._copies: dict[tuple[int, ...], tuple[Subgraph, list[torch.Tensor]]] = {}

    def __call__(self, *values: Any) -> Any:
        weights = [values[place] for place in self._places]
        try:
            versions = list(map(_version_of, weights))
        except RuntimeError:  # A tensor from inference mode has no counter.
            versions = [0 if x.is_inference() else x._version for x in weights]
        key = (*map(id, weights), *map(torch.Tensor.data_ptr, weights), *versions)
        if not (copy := self._copies.get(key)):
            if len(self._copies) >= _MOST_COPIES:
                return self.unfrozen(*values)
            own = {place: x.detach() for place, x in zip(self._places, weights)}
            copy = self._copies[key] = Subgraph(self.unfrozen.graph, self._options, own), weights
        return copy[0](*[values[place] for place in self._others])
