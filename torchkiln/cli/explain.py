"""`kiln explain`."""

from typing import Any

import click

from torchkiln.cli.options import load_job, model_options
from torchkiln.cli.terminal import json_option, print_json, print_table, showing_progress
from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.targets import find_target


@click.command("explain")
@model_options
@json_option
def command(
    model: str,
    task: str | None,
    context: int | None,
    batch: int | None,
    shapes: list[str],
    axes: list[str],
    trust_remote_code: bool,
    calibration: Any,
    as_json: bool,
    **choices: Any,
) -> None:
    """Say what compiling MODEL would fold, fuse and refuse, without compiling it.

    \b
    Example:
      kiln explain hf:microsoft/resnet-50
    """
    options = Options(**choices)
    if options.target == "tosa":
        raise KilnError(
            "there is no dry run for TOSA. `kiln compile --no-verify` names what it refuses."
        )
    find_target(options.target, options.cpu, options.arch)
    with showing_progress() as progress:
        job = load_job(
            model, task, context, batch, shapes, axes, trust_remote_code, options, progress
        )
        from torchkiln.driver.explain import explain, summaries

        report = explain(job.sources, options, progress, calibration, job.generator)
    if as_json:
        print_json(report)
        return

    def places(key: str) -> list[tuple[str, ...]]:
        return [
            (x["op"], f"×{x['count']}", x["source"] or "", x.get("reason") or "")
            for x in report[key]
        ]

    rewrites = report["rewrites"].items()
    sections: dict[str, list[tuple[str, ...]]] = {
        "Folded, fused and decomposed": [
            (name, f"×{count}", summaries()[name])
            for name, count in rewrites
            if not name.startswith("convert-")
        ],
        "Near misses": [(miss["message"],) for miss in report["near_misses"]],
        "On tuned kernels": places("tuned_kernels"),
        "Schedules": [
            (x["source"] or "", f"×{x['count']}", x["schedule"]) for x in report["schedules"]
        ],
        "On IREE's kernels": places("iree_kernels"),
        "Unsupported": places("unsupported"),
    }
    for title, rows in sections.items():
        click.echo(f"{title}:" + ("" if rows else " none"))
        print_table([("", *row) for row in rows])
