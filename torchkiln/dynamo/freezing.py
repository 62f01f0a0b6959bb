"""`options={"freezing": True}`: a subgraph whose weights are constants, to fold and pack once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchkiln.common.options import Options
from torchkiln.dynamo.subgraph import Subgraph

_MOST_COPIES = 8  # Later sets of weights are passed as inputs.


class Frozen(torch.nn.Module):
    """Compiles the graph for each set of weights that it meets.

    Dynamo gives one graph to every instance of a class, and a weight may be replaced or changed in
    place. So each call checks which tensors it has, and their version counters.
    """

    def __init__(self, graph: GraphModule, options: Options, places: Sequence[int]) -> None:
        super().__init__()
        self._options, self._places, self.unfrozen = options, places, Subgraph(graph, options)
        count = len(graph.graph.find_nodes(op="placeholder"))
        self._others = [place for place in range(count) if place not in places]
        # Each holds its weights, so no other tensor can get their ids.
        self._copies: dict[tuple[tuple[int, int], ...], Subgraph] = {}

    def forward(self, *values: Any) -> Any:
        weights = [values[place] for place in self._places]
        key = tuple([(id(x), 0 if x.is_inference() else x._version) for x in weights])
        if key not in self._copies:
            if len(self._copies) >= _MOST_COPIES:
                return self.unfrozen.forward(*values)
            own = dict(zip(self._places, weights))
            self._copies[key] = Subgraph(self.unfrozen.graph, self._options, own)
        return self._copies[key].forward(*[values[place] for place in self._others])
