"""A traced model, with the eager references that its module is compared with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchkiln.frontend.importer.functions import import_programs
from torchkiln.ir.locations import IllegalOp
from torchkiln.ir.program import Program
from torchkiln.verify.reference import Reference


@dataclass
class Traced:
    references: dict[str, Reference]
    probes: Sequence[Any] = ()  # Nodes to return in place of the results.
    started: float = field(default_factory=time.monotonic)

    def import_into(self, program: Program) -> list[IllegalOp]:
        named = self.references.items()
        illegal_ops = import_programs(
            program,
            {name: x.source for name, x in named},
            {name: x.program for name, x in named},
            {name: x.conditions for name, x in named},
            self.probes,
        )
        for signature in program.interface.signatures:
            for symbol in signature.symbols:
                if (symbol.input, symbol.axis) in self.references[signature.name].nonempty:
                    symbol.minimum = max(symbol.minimum, 1)
        return illegal_ops
