"""What the commands print. Results go to stdout, and everything else to stderr."""

import contextlib
import enum
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click


class Exit(enum.IntEnum):
    ERROR = 1
    MISMATCH = 3
    BUG = 70
    INTERRUPTED = 130


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _styled(text: str, colour: str) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, fg=colour, bold=True)


def complain(message: str) -> None:
    click.echo(f"{_styled('error:', 'red')} {message}", err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = (
            cell.rjust(width) if i in right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths))
        )
        click.echo("  ".join(cells).rstrip())


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows each stage and its time on a terminal. Meanwhile a model's prints go to stderr."""
    stream, started = sys.stderr, list[float]()

    def close_line() -> None:
        if started:
            click.echo(f"{time.monotonic() - started.pop():5.1f} s", stream)

    def begin(stage: str) -> None:
        if stream.isatty():
            close_line()
            click.echo(f"  {_styled(f'{stage:10}', 'cyan')}", stream, nl=False)
            started.append(time.monotonic())

    try:
        with contextlib.redirect_stdout(stream):
            yield begin
    finally:
        close_line()
