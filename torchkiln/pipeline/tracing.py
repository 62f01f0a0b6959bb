"""From the user's models to functional programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln import passes
from torchkiln.common.errors import KilnError
from torchkiln.frontend.decompose import decompose
from torchkiln.frontend.export import Source, export
from torchkiln.frontend.importer import Imported, import_programs
from torchkiln.frontend.reference import Reference


@dataclass
class Traced:
    references: dict[str, Reference]
    probes: Sequence[Any] = ()  # Nodes to return in place of the results.

    def import_into_program(self) -> Imported:
        programs = {name: reference.program for name, reference in self.references.items()}
        return import_programs(
            {name: x.source for name, x in self.references.items()}, programs, self.probes
        )


def trace(sources: Mapping[str, Source]) -> Traced:
    references = {}
    for name, source in sources.items():
        if not (
            isinstance(name, str) and name.isascii() and name.isidentifier() and name[0] != "_"
        ):
            raise KilnError(
                f"an entry point's name must be letters, digits and underscores, not {name!r}."
            )
        exported = export(source)
        references[name] = Reference(
            source, exported, decompose(source, exported, passes.RAISED_OPS)
        )
    return Traced(references)
