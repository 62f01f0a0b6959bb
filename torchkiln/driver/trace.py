"""Tracing the user's models into functional programs, and checking each trace against eager."""

import time
from collections.abc import Mapping

from torchkiln import passes
from torchkiln.common.errors import KilnError
from torchkiln.frontend.decompose.driver import decompose
from torchkiln.frontend.export.capture import export
from torchkiln.frontend.huggingface.missing_weights import refuse_missing
from torchkiln.frontend.sources.source import Source
from torchkiln.pipeline.progress import Progress
from torchkiln.verify.attribute_mutation import refuse_memory
from torchkiln.verify.reference import Reference
from torchkiln.verify.shape_guards import constrain_sizes
from torchkiln.verify.traced import Traced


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
            program = decompose(source, exported.program, passes.CONVERTED_OPS)
        refuse_missing(program)
        reference = references[name] = Reference(source, exported.program, program)
        with timing("eager-trials"):
            refuse_memory(reference, exported.changed_attributes)
            constrain_sizes(reference, exported.branches)
    return Traced(references, started=started)
