"""Instrumentation: a build whose entry points also return tensors from inside the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from torchkiln.common.signature import TensorSpec
from torchkiln.ir.program import Program
from torchkiln.ir.rewrite import Step, insert_results
from torchkiln.ir.tensor import Tensor
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.runtime.module import Module, entry_of
from torchkiln.verify.traced import Traced


class Instrumented:
    def __init__(
        self,
        traced: Traced,
        backend: IreeBackend,
        choose: Callable[[Program, ir.Operation], Sequence[Tensor]],
    ) -> None:
        """`choose` names a function's tensors, once all is fused and rounded."""
        self._choose, self._outputs = choose, dict[str, int]()
        step = Step("instrument", "Return tensors from inside", self._expose)
        options = replace(backend.options, dump_ir=None, weights=None)
        self.module: Module = IreeBackend(options, backend.calibration, [step]).build(traced)

    def _expose(self, program: Program) -> None:
        for function, signature in program.entry_points:
            chosen = self._choose(program, function)
            count = self._outputs[signature.name] = len(signature.outputs)
            insert_results(function, count, [tensor.value for tensor in chosen])
            for tensor in chosen:
                shape = [x if isinstance(x, int) else str(x) for x in tensor.shape]
                signature.outputs.append(TensorSpec("watched", [*shape], tensor.dtype.name))

    def run(self, name: str, inputs: Sequence[object]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns the usual outputs, and the chosen tensors."""
        entry, count = entry_of(self.module, name), self._outputs[name]
        results = entry.run(inputs)[0]
        return results[:count], results[count : len(entry.signature.outputs)]
