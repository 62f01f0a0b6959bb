"""`kiln compile`."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

import click

from torchkiln.cli.inspect import describe_results, describe_verification
from torchkiln.cli.options import load_job, model_options
from torchkiln.cli.terminal import print_timings, showing_progress
from torchkiln.common.cpus import level_names
from torchkiln.common.errors import KilnError
from torchkiln.common.files import (
    check_not_an_input,
    check_writable,
    has_content,
    refusal_to_replace,
    replacing,
    start_of,
)
from torchkiln.common.options import Options
from torchkiln.targets import find_target

_TOSA = re.compile(rb'(#.*\n|\s)*"builtin\.module"\(\)(?s:.*)"(tosa\.|func\.return)')


@click.command("compile")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .vmfb, or a .so library.")
@model_options
@click.option(
    "--tosa-profile", type=click.Choice(["int", "fp"]), help="Refuse what this profile lacks."
)
@click.option("--weights", metavar="FILE", help="Keep the weights in a file of their own.")
@click.option("--tune", type=float, metavar="SECONDS", help="Time other schedules on this machine.")
@click.option("--no-verify", is_flag=True, help="Skip the comparison with eager PyTorch.")
@click.option("--no-samples", is_flag=True, help="Store no calls for `kiln check` to replay.")
@click.option("--no-cache", is_flag=True, help="Neither read nor write the compile cache.")
@click.option("--dump-ir", type=Path, metavar="DIR", help="Write the IR after each stage.")
@click.option("--timings", is_flag=True, help="Print where the time went.")
def command(
    model: str,
    output: str,
    task: str | None,
    context: int | None,
    batch: int | None,
    shapes: list[str],
    axes: list[str],
    trust_remote_code: bool,
    calibration: Any,
    weights: str | None,
    tosa_profile: str | None,
    no_verify: bool,
    no_samples: bool,
    no_cache: bool,
    timings: bool,
    **choices: Any,
) -> None:
    """Compile MODEL: a .pt2 file, file.py:factory, or hf:ID_OR_FOLDER.

    A factory returns (model, example_inputs). A .py or .pt2 file can run any code, so compile only
    files that you trust.

    \b
    Examples:
      kiln compile model.pt2 -o model.vmfb
      kiln compile net.py:build -o net.vmfb --dynamic x:0=1..64 --cpu x86-64-v3
      kiln compile net.py:build -o net.so --cpu x86-64-v3,x86-64-v4-vnni
      kiln compile hf:sentence-transformers/all-MiniLM-L6-v2 -o minilm.vmfb
      kiln compile hf:HuggingFaceTB/SmolLM2-135M-Instruct --task generate -o chat.vmfb
    """
    from torchkiln.runtime.format.save import check_destination, check_target, relative_path
    from torchkiln.runtime.module import Module, read_archive
    from torchkiln.runtime.native.abi import is_library_path
    from torchkiln.runtime.native.engine import engine_for

    for path in filter(None, (output, weights)):
        check_not_an_input(path, (model, model.rpartition(":")[0]))
    check_target(output, choices["target"])
    if choices["target"] == "tosa":
        _check_tosa_destination(output)
    else:
        check_destination(output, weights)
    beside = weights and relative_path(weights, Path(output).parent)
    options = Options(
        verify=not no_verify, samples=not no_samples, cache=not no_cache, weights=beside, **choices
    )
    written = [os.path.realpath(path) for path in (output, weights) if path]
    if options.schedules and os.path.realpath(options.schedules) in written:
        raise KilnError(f"{options.schedules} cannot hold the schedules too. Name another file.")
    if options.target != "tosa":
        # A misspelling should not wait for the model.
        for cpu in level_names(options.cpu) if options.target == "cpu" else [options.cpu]:
            find_target(options.target, cpu, options.arch)
        if tosa_profile:
            raise KilnError("--tosa-profile needs --target tosa.")
    elif calibration:
        raise KilnError("--calibration does not apply to the target tosa.")
    elif options.tune or options.schedules:
        raise KilnError("--tune and --schedules do not apply to the target tosa.")
    elif task == "generate":
        raise KilnError("TOSA has no state for a cache to stay in. Compile it without a task.")
    with showing_progress() as progress:
        job = load_job(
            model, task, context, batch, shapes, axes, trust_remote_code, options, progress
        )
        with progress.timing("load"):
            from torchkiln.driver.compile import compile_sources
            from torchkiln.driver.tosa import compile_tosa
        if options.target == "tosa":
            tosa = compile_tosa(job.sources["main"], options, tosa_profile, progress)
        else:
            module = compile_sources(
                job.sources, options, progress, job.generator, calibration, job.raw_inputs
            )
    if options.target == "tosa":
        with replacing(output) as temporary:
            temporary.write_bytes(tosa.text)
        click.echo(f"Wrote {output}: {len(tosa.text) / 1e6:.1f} MB of valid TOSA.")
        click.echo(
            describe_verification(tosa.twin.info["verification"]) if tosa.twin else "Unverified."
        )
    else:
        with progress.timing("write"):
            module.save(output)
        if is_library_path(output) and os.path.isfile(output):
            module = Module(engine_for(read_archive(output), None))
        if job.chosen is not None:
            _report_choice(job.chosen, module, task, output)
        _report(module.info, output, weights)
    if timings:
        print_timings(progress.total)


def _check_tosa_destination(path: str) -> None:
    check_writable(path)
    if has_content(path) and not _TOSA.match(start_of(path, 1 << 16)):
        raise refusal_to_replace(path, "TOSA that torchkiln wrote")


def _report_choice(model: Any, module: Any, task: str | None, output: str) -> None:
    name, info = type(model).__name__, module.info
    generation = info["generation"]
    if generation is None:
        click.echo(f"{name}, with outputs: {', '.join(x['name'] for x in info['outputs'])}.")
        if own := info["task"]:
            flag = "--text TEXT" if own["takes"] == "text" else "--image FILE"
            usage = f"Run it with: kiln run {shlex.quote(output)} {flag}"
            click.echo(f"It takes only tensors, since {own['lacks']}." if own["lacks"] else usage)
        if task is None and model.can_generate():
            click.echo("This is one forward pass, with no cache. To generate, add --task generate.")
        return
    prompt = "--audio FILE" if generation["prompt"] == "audio" else "PROMPT"
    usage = (
        f"Run it with: kiln generate {shlex.quote(output)} {prompt}"
        if generation["tokenizer"]
        else "It came without a tokenizer, so it takes and gives only token ids."
    )
    click.echo(f"{name}, with outputs: logits, and a context of {generation['context']}. {usage}")


def _report(info: dict[str, Any], output: str, weights: str | None) -> None:
    from torchkiln.runtime.format.save import header_beside

    hardware = ", ".join(info["levels"]) or "{arch}, as {code}".format(**info["hardware"])
    size = f"{os.path.getsize(output) / 1e6:.1f} MB"
    click.echo(
        f"Wrote {output}: {size}, {info['dispatches']} dispatches, for {info['target']} "
        f"({hardware})."
    )
    if info["library"]:
        click.echo(f"Wrote {header_beside(output)}. Its functions start with {info['library']}_.")
    if weights:
        click.echo(
            f"Wrote {weights}: {os.path.getsize(weights) / 1e6:.1f} MB. Keep it with the module."
        )
    click.echo(describe_results(info))
