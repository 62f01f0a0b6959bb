"""From the user's models to functional programs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchkiln import passes
from torchkiln.common.errors import KilnError
from torchkiln.frontend.decompose.driver import decompose
from torchkiln.frontend.export.capture import Source, export
from torchkiln.frontend.huggingface.missing_weights import refuse_missing
from torchkiln.frontend.importer.functions import import_programs
from torchkiln.ir.program import Program
from torchkiln.pipeline.progress import Progress
from torchkiln.verify.attribute_mutation import refuse_memory
from torchkiln.verify.reference import Reference
from torchkiln.verify.shape_guards import constrain_sizes


@dataclass
class Traced:
    references: dict[str, Reference]
    probes: Sequence[Any] = ()  # Nodes to return in place of the results.
    started: float = field(default_factory=time.monotonic)

    def import_into(self, program: Program) -> None:
        named = self.references.items()
        import_programs(
            program,
            {name: x.source for name, x in named},
            {name: x.program for name, x in named},
            {name: x.conditions for name, x in named},
            self.probes,
        )
        for signature in program.signatures:
            for symbol in signature.symbols:
                if (symbol.input, symbol.axis) in self.references[signature.name].nonempty:
                    symbol.minimum = max(symbol.minimum, 1)


def trace(sources: Mapping[str, Source], progress: Progress | None = None) -> Traced:
    timing = (progress or Progress()).timing
    references, started = {}, time.monotonic()
    for name, source in sources.items():
        if not (
            isinstance(name, str) and name.isascii() and name.isidentifier() and name[0] != "_"
        ):
            raise KilnError(
                f"an entry point's name must be letters, digits and underscores, not {name!r}."
            )
        with timing("torch.export"):
            exported = export(source)
        with timing("decompose"):
            program = decompose(source, exported.program, passes.RAISED_OPS)
        refuse_missing(program)
        reference = references[name] = Reference(source, exported.program, program)
        with timing("eager-trials"):
            refuse_memory(reference, exported.changed_attributes)
            constrain_sizes(reference, exported.branches)
    return Traced(references, started=started)
