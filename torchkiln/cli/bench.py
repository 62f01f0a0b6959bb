"""`kiln bench`."""

import dataclasses
from typing import Any

import click

from torchkiln.cli.options import entry_option, load_module, module_options, shape_option
from torchkiln.cli.terminal import json_option, print_json, print_table


@click.command("bench")
@module_options
@entry_option
@shape_option
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="How long to run.",
)
@click.option("--profile", "profiles", is_flag=True, help="Also time each kernel.")
@json_option
def command(
    entry: str, shapes: list[str], seconds: float, profiles: bool, as_json: bool, **where: Any
) -> None:
    """Time calls of FILE, on its stored sample. If it generates, also give its rates.

    \b
    Example:
      kiln bench model.vmfb --threads 2 --profile
    """
    import numpy as np

    from torchkiln.common.shape_options import InputShape
    from torchkiln.runtime import benchmark
    from torchkiln.runtime.devices.hal import thread_count
    from torchkiln.runtime.generation.rates import rates
    from torchkiln.runtime.module import generator_of

    parsed = [InputShape.parse(text) for text in shapes]
    module = load_module(**where)
    inputs = benchmark.example_inputs(module, entry, parsed)
    times = benchmark.latencies(module, entry, inputs, seconds)
    points = {"min": 0, "p50": 50, "p90": 90, "p99": 99}
    latency = {name: 1e3 * float(np.percentile(times, point)) for name, point in points.items()}
    kernels = benchmark.profile(module, entry, inputs, latency["p50"] / 1e3) if profiles else []
    threads = thread_count(where["threads"])
    generates = module.info["generation"] and entry == "main" and not shapes
    speeds = rates(generator_of(module).cache, seconds) if generates else {}
    if as_json:
        profile = {"profile": [dataclasses.asdict(row) for row in kernels]} if profiles else {}
        print_json(
            {"calls": len(times), "threads": threads, "latency_ms": latency, **speeds, **profile}
        )
        return
    figures = ", ".join(f"{name} {value:.4g} ms" for name, value in latency.items())
    click.echo(f"{len(times)} calls on {threads} thread{'s' * (threads > 1)}: {figures}")
    if speeds:
        _print_rates(speeds)
    if kernels:
        rows = [
            (
                x.kernel,
                x.op,
                x.source or "",
                str(x.dispatches),
                f"{1e3 * x.seconds:.3f}",
                f"{x.share:.1%}",
                *(f"{rate:.0f}" if rate else "" for rate in (x.gflops, x.gigabytes_per_second)),
            )
            for x in kernels
        ]
        print_table(
            [("kernel", "op", "source", "runs", "ms", "share", "GFLOP/s", "GB/s"), *rows],
            right=range(3, 8),
        )


def _print_rates(speeds: dict[str, float]) -> None:
    prefill = (
        "{prefill_audio_seconds_per_second:.1f} seconds of audio a second"
        if "audio_seconds" in speeds
        else "{prefill_tokens_per_second:.1f} tokens/s, for a prompt of {prompt_tokens}"
    )
    decode = "{decode_tokens_per_second:.1f} tokens/s, for the next {new_tokens}"
    print_table([("prefill", prefill.format(**speeds)), ("decode", decode.format(**speeds))])
