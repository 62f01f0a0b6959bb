"""`kiln opt`."""

from typing import BinaryIO

import click

from torchkiln.common.options import Options


@click.command("opt")
@click.argument("file", type=click.File("rb"), required=False)
@click.option(
    "-p",
    "--pass",
    "names",
    multiple=True,
    metavar="NAME",
    help="A pass or a stage. Repeat it, or use commas.",
)
@click.option(
    "--cpu", default="host", metavar="LEVEL", help="The machine that cpu-* passes schedule for."
)
@click.option("--remarks", is_flag=True, help="Print each near miss and its reason, as a comment.")
@click.option("--verify-each", is_flag=True, help="Check the IR after each pass.")
@click.option("--list", "lists", is_flag=True, help="List the passes.")
@click.argument("more", nargs=-1, metavar="")
def command(
    file: BinaryIO | None,
    names: list[str],
    more: list[str],
    cpu: str,
    remarks: bool,
    verify_each: bool,
    lists: bool,
) -> None:
    """Run passes on textual MLIR. Lines of `// -----` split FILE into separate modules.

    \b
    Example:
      kiln opt ir/1-import.mlir --pass raise --pass fold-batch-norm --remarks
    """
    from torchkiln.api import require_compiler

    require_compiler()
    from torchkiln.cli.terminal import print_table
    from torchkiln.driver.opt import registry_for, run_on_text

    if lists:
        stages = registry_for(Options(cpu=cpu)).by_name.items()
        print_table(
            [
                (name, steps[0].summary if len(steps) == 1 else "A group of passes")
                for name, steps in stages
            ]
        )
    elif file is None:
        raise click.UsageError("Name a FILE, or - for standard input.")
    else:
        chosen = [name for group in (*names, *more) for name in group.split(",")]
        options = Options(cpu=cpu, verify_each=verify_each)
        click.echo(run_on_text(file.read().decode(errors="replace"), chosen, options, remarks))
