"""The `kiln` command. Each subcommand imports what it needs when it runs, so that help is quick."""

import os
import signal
from collections.abc import Sequence

import click

from torchkiln.cli import bench, check, compile, explain, generate, inspect, opt, run, serve
from torchkiln.cli.terminal import Exit, complain
from torchkiln.common.errors import KilnError, MismatchError, summarize
from torchkiln.common.version import VERSION


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        compile.command,
        run.command,
        generate.command,
        serve.command,
        inspect.command,
        check.command,
        explain.command,
        bench.command,
        opt.command,
    ],
)
@click.version_option(VERSION, prog_name="kiln", message="%(prog)s %(version)s")
def kiln() -> None:
    """Compile a PyTorch model to one .vmfb file, and run it without PyTorch.

    \b
    Examples:
      kiln compile hf:microsoft/resnet-50 -o resnet.vmfb
      kiln run resnet.vmfb image.npy -o logits.npy

    \b
    Exit codes:
      0 done   1 error   2 bad usage   3 results differ from eager   70 a bug   130 interrupted
    """


class _Terminated(KeyboardInterrupt):
    """Ends the command as Ctrl-C does, even while it tunes, where Ctrl-C ends only the search."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main(arguments: Sequence[str] | None = None) -> int:
    # Unwinding on SIGTERM too lets temporary files be removed.
    signal.signal(signal.SIGTERM, _terminate)
    try:
        return kiln.main(arguments, prog_name="kiln", standalone_mode=False) or 0
    except (click.Abort, KeyboardInterrupt):
        return Exit.INTERRUPTED
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except Exception as error:
        if os.environ.get("KILN_DEBUG"):
            raise
        if isinstance(error, KilnError):
            complain(str(error))
            return Exit.MISMATCH if isinstance(error, MismatchError) else Exit.ERROR
        complain(
            f"this is a bug in torchkiln: {type(error).__name__}: {summarize(error)}\n"
            "KILN_DEBUG=1 shows where it happened."
        )
        return Exit.BUG
