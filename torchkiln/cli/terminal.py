"""What the commands print. Results go to stdout, and everything else to stderr."""

import contextlib
import enum
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click

from torchkiln.common.garbage_collection import rarely_collecting
from torchkiln.pipeline.progress import Progress, Timing

_NOTICEABLE_SECONDS = 0.05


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


def print_timings(total: Timing) -> None:
    """Prints the time of each stage, and under it the steps that take a noticeable time."""

    def rows(timing: Timing, indent: str) -> Iterator[tuple[str, str, str]]:
        for name, part in timing.parts.items():
            if not indent or part.seconds >= _NOTICEABLE_SECONDS:
                yield indent + name, f"{part.seconds:.2f}", f"{part.cpu_seconds:.2f}"
                yield from rows(part, indent + "  ")

    stages = total.parts.values()
    whole = Timing(sum(x.seconds for x in stages), sum(x.cpu_seconds for x in stages))
    table = rows(Timing(parts={**total.parts, "total": whole}), "")
    print_table([("stage", "seconds", "CPU seconds"), *table], right=(1, 2))


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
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

    def detail(text: str) -> None:
        if stream.isatty():  # It stays to the right of where the time will go.
            click.echo(f"{'':9}{text}" + "\b" * (9 + len(text)), stream, nl=False)

    try:
        with contextlib.redirect_stdout(stream), rarely_collecting():
            yield Progress(begin, detail)
    finally:
        close_line()
