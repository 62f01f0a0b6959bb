"""A library's C header."""

import re
import textwrap
from collections.abc import Iterator

from torchkiln.common.shapes import describe_guard, describe_range, describe_size, in_users_terms
from torchkiln.common.signature import Signature, TensorSpec
from torchkiln.runtime.format.metadata import Metadata
from torchkiln.runtime.native.abi import DTYPE_CODES, MOST_RANK, Names

FIRST_LINE = "/* Written by torchkiln. Saving the library again replaces this file. */"

_HEADER = """{first_line}
#ifndef KILN_{names.prefix}_H
#define KILN_{names.prefix}_H

#include <stdint.h>

#ifndef KILN_TENSOR
#define KILN_TENSOR
enum {{
{dtypes}
}};

/* A contiguous tensor in row-major order. Its data needs only the alignment of its dtype. */
typedef struct {{
    void *data;
    int32_t dtype, rank;
    int64_t shape[{most_rank}];
}} kiln_tensor;
#endif

#ifdef __cplusplus
extern "C" {{
#endif

{about}
typedef struct {names.prefix} {names.prefix};

/* 0 threads is one for each usable core. After an error, the handle is NULL. */
const char *{names.open}({names.prefix} **model, int threads);
void {names.close}({names.prefix} *model);
{functions}
#ifdef __cplusplus
}}
#endif
#endif
"""
_ABOUT = (
    "A function returns NULL, or an error's text, which lasts as long as the library is loaded.",
    "A handle has its own state and serves one caller at a time. Handles share the weights.",
    "A handle owns its outputs. They last until its next call, which may take them as inputs.",
)
_RESET = """
/* Puts the state back to what it was when the model was compiled. */
const char *{names.reset}({names.prefix} *model);
"""


def _comment(lines: list[str]) -> str:
    """Spells as escapes whatever could end the comment, continue a line or hide text."""

    def plain(line: str) -> str:
        line = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)
        return re.sub(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?|\\$", lambda x: f"\\x{ord(x[0]):02x}", line)

    return "/* " + "\n   ".join(map(plain, lines)) + " */"


def _describe(signature: Signature) -> Iterator[str]:
    def tensor(spec: TensorSpec) -> str:
        shape = ", ".join(in_users_terms(signature, str(size)) for size in spec.shape)
        return f"{spec.name}: KILN_{spec.dtype.upper()} [{shape}]"

    for position, spec in enumerate(signature.inputs):
        change = ". The call changes its data." * (position in signature.changed_inputs)
        yield f"inputs[{position}] is {tensor(spec)}{change}"
    for position, spec in enumerate(signature.outputs):
        yield f"outputs[{position}] is {tensor(spec)}"
    for symbol in signature.symbols:
        yield f"{describe_size(signature, symbol.input, symbol.axis)} is {describe_range(symbol)}"
    yield from (describe_guard(signature, guard) for guard in signature.rules)


def header_for(metadata: Metadata, names: Names) -> str:
    levels = " or ".join(x.hardware["cpu"] for x in metadata.levels)
    about = [f"A model for Linux on {levels}.", *_ABOUT]
    if metadata.weights:
        about.append(f"The first handle reads {metadata.weights.path}, from the library's folder.")
    functions = [_RESET.format(names=names)] if metadata.state else []
    for signature, symbol in zip(metadata.entry_points, names.entries):
        functions.append(
            f"\n{_comment(list(_describe(signature)))}\nconst char *{symbol}("
            f"{names.prefix} *model, const kiln_tensor *inputs, kiln_tensor *outputs);\n"
        )
    dtypes = ", ".join(f"KILN_{name.upper()}\0=\0{code}" for name, code in DTYPE_CODES.items())
    return _HEADER.format(
        first_line=FIRST_LINE,
        names=names,
        dtypes=textwrap.indent(textwrap.fill(dtypes, 92), "    ").replace("\0", " "),
        most_rank=MOST_RANK,
        about=_comment(about),
        functions="".join(functions),
    )
