"""`kiln check`."""

from typing import Any

import click

from torchkiln.cli.options import load_module, module_options
from torchkiln.cli.terminal import print_table
from torchkiln.common.errors import KilnError, MismatchError


@click.command("check")
@module_options
def command(**where: Any) -> None:
    """Replay the samples in FILE on this machine's device, and compare with the stored outputs.

    \b
    Example:
      kiln check model.vmfb --device cuda:1
    """
    from torchkiln.verify.samples import replay

    outcomes = list(replay(load_module(**where)))
    if not outcomes:
        raise KilnError(
            f"{where['file']} holds no samples. It is a library, or was compiled with "
            "--no-samples, or its inputs are over 4 MiB, or the model refused every input that was "
            "drawn. Compare `kiln run` with eager on an input of your own."
        )
    rows = [
        (
            x.entry_point,
            x.output,
            f"{x.error:.1e}",
            f"{x.tolerance:.1e}",
            "ok" if x.passed else "MISMATCH",
        )
        for x in outcomes
    ]
    print_table([("entry point", "output", "error", "limit", ""), *rows])
    if failed := sum(not outcome.passed for outcome in outcomes):
        raise MismatchError(f"{failed} of {len(outcomes)} outputs differ from the stored ones.")
