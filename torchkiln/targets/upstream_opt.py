"""A minimal `mlir-opt`: upstream's TOSA passes ship only in torch-mlir's Python bindings."""

import re
import sys
from pathlib import Path

from torch_mlir import ir
from torch_mlir.passmanager import PassManager


def main(source: str, result: str, pipeline: str) -> int:
    """Runs a pipeline. A result that ends in `.mlir` is text, and any other is bytecode."""
    with ir.Context():
        try:
            module = ir.Module.parseFile(source)
            PassManager.parse(pipeline).run(module.operation)
        except ir.MLIRError as error:
            for found in error.error_diagnostics:
                place = re.search(r'"([^"]*)":(\d+):\d+', str(found.location))
                where = f"{place[1]}:{place[2]}:0: " if place else ""
                print(f"{where}error: {found.message}", file=sys.stderr)
            return 1
        if "tosa.target_env" in module.operation.attributes:  # MLIR cannot parse what it prints.
            del module.operation.attributes["tosa.target_env"]
        with Path(result).open("wb") as file:
            if result.endswith(".mlir"):
                # Other tools build on other LLVM revisions, and only this form is stable.
                module.operation.print(file=file, binary=True, print_generic_op_form=True)
            else:
                module.operation.write_bytecode(file)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
