"""`kiln inspect`."""

from typing import Any

import click

from torchkiln.cli.terminal import json_option, print_json, print_table

_SCHEMES = {
    "floats": "left in floats",
    "int4-weights": "with int4 weights",
    "int8": "in int8",
    "int8-weights": "with only their weights in int8",
}

_MOST_STATE_ROWS = 8


def describe_verification(outcome: dict[str, Any]) -> str:
    forms = {"quantize": "{}", "precision": "{} operands"}
    roundings = " and ".join(form.format(outcome[x]) for x, form in forms.items() if x in outcome)
    if outcome["status"] != "verified":
        text = f"Unverified: {outcome['reason'].split('. ')[0].rstrip('.')}."
        if "calls" in outcome:
            return f"Unverified: {outcome['reason']}"
        if "stand_in_error" in outcome:
            rounded = f" with {roundings}" if roundings else ""
            text += (
                "\nThe code in this file has not been run. Only a separate build of the same "
                f"graph, for the compiling machine's CPU, was compared with eager{rounded}: its "
                f"largest relative error is {outcome['stand_in_error']:.1e}. Run `kiln check` on "
                "the device."
            )
        return text
    calls = f"{outcome['calls']} call{'s' * (outcome['calls'] != 1)}"
    calls += f" on {outcome['device']}" if "device" in outcome else ""
    if roundings:
        return (
            f"Verified against eager PyTorch in floats. With {roundings}, the largest "
            f"relative error against the float model is {outcome['error']:.1e}, in {calls}."
        )
    written = (
        f" {outcome['tokens']} greedy tokens equal transformers'." if "tokens" in outcome else ""
    )
    return (
        f"Verified against eager PyTorch in {calls}: the largest relative error is "
        f"{outcome['error']:.1e}.{written}"
    )


def describe_results(info: dict[str, Any]) -> str:
    """Describes the outcome of verification, for each CPU level."""
    others = [x for x, status in info["levels"].items() if status != info["verification"]["status"]]
    if others and info["verification"]["status"] == "verified":
        return (
            f"{_describe_level(info)}\nThe code for {' and '.join(others)} has not been run. "
            "Run `kiln check` on the module's .vmfb, on such a machine."
        )
    return _describe_level(info)


def _describe_level(info: dict[str, Any]) -> str:
    """Describes the outcome of verification, and what quantizing cost."""
    outcome, report = info["verification"], info["quantization"]
    worst = max(outcome.get("loss", {}).items(), key=lambda item: item[1], default=None)
    loss = (
        [f"{worst[0]}, on the example: an error of {worst[1]:.2%} of its spread."] if worst else []
    )
    if report is None:
        return "\n".join([describe_verification(outcome), *loss])
    counts = (f"{count} {_SCHEMES[scheme]}" for scheme, count in sorted(report["layers"].items()))
    sizes = (f"{report[f'bytes_{when}'] / 1e6:.1f} MB" for when in ("before", "after"))
    lines = [f"Weights: {' before, '.join(sizes)} after. Layers: {', '.join(counts) or 'none'}."]
    count = report.get("batches")
    data = f"{count} calibration batch{'es' * (count != 1)}" if count else "the example"
    for name, found in report.get("outputs", {}).items():
        top = f", and the same top class in {found['top1']:.1%}" if "top1" in found else ""
        parts = [f"an error of {found['loss']:.2%} of its spread"] if "loss" in found else []
        if not found.get("is_one_number"):
            cosine, least = found["cosine"], found["least_cosine"]
            parts.append(f"cosine {cosine:.4f} to the float model (at least {least:.4f})")
        lines.append(f"{name}, on {data}: {', '.join(parts)}{top}.")
    lines += loss if count else []
    if text := report.get("text"):
        lines.append(
            f"On {text['tokens']} tokens that calibration did not see: a KL divergence of "
            f"{text['kl']:.3f} from the float model, and the same top token in {text['top1']:.1%}."
        )
    if outcome["status"] != "verified":
        return "\n".join([describe_verification(outcome), *lines])
    verdict = (
        f"Verified against eager PyTorch in floats, and {report['verified_ops']} quantized ops "
        "against their own arithmetic in f64."
    )
    return "\n".join([verdict, *lines])


@click.command("inspect")
@click.argument("file")
@json_option
def command(file: str, as_json: bool) -> None:
    """Describe a compiled FILE, without running it.

    \b
    Example:
      kiln inspect model.vmfb --json
    """
    from torchkiln.common.signature import TensorSpec
    from torchkiln.runtime.module import Module, read_archive
    from torchkiln.runtime.native.engine import engine_for

    info = Module(engine_for(read_archive(file), None)).info
    if as_json:
        print_json(info)
        return

    def tensors(label: str, specs: list[dict[str, Any]]) -> list[tuple[str, str]]:
        return [(label, f"{spec['name']}  {TensorSpec(**spec)}") for spec in specs]

    def listed(pairs: dict[str, Any]) -> str:
        return ", ".join(
            f"{key} {' '.join(value) if isinstance(value, list) else value}"
            for key, value in pairs.items()
        )

    rows = [("target", f"{info['target']}: {listed(info['hardware'])}")]
    if levels := ", ".join(info["levels"]):
        rows.append(("levels", f"{levels}. This machine takes {info['level'] or 'none of them'}."))
    rows += [("library", f"its symbols start with {info['library']}_")] if info["library"] else []
    rows.append(("built by", f"{listed(info['versions'])}; format {info['format']}"))
    for name, entry in info["entry_points"].items():
        rows.append(("entry point", f"{name}, {entry['dispatches']} dispatches"))
        rows += tensors("  input", entry["inputs"]) + tensors("  output", entry["outputs"])
        rows += [
            ("  size", f"{key} = {x['min']}..{x['max'] or ''}") for key, x in entry["sizes"].items()
        ]
        rows += [("  rule", guard) for guard in entry["needs"]]
    rows += tensors("state", info["state"][:_MOST_STATE_ROWS])
    if (more := len(info["state"]) - _MOST_STATE_ROWS) > 0:
        rows.append(("state", f"… and {more} more, which --json lists"))
    if task := info["task"]:
        rows.append(("task", f"{task['name']}, from {task['takes']}"))
    rows += [("generates", listed(info["generation"]))] if info["generation"] else []
    rows += [("weights", info["weights"]["path"])] if info["weights"] else []
    rows += [("rewrites", f"{name} ×{count}") for name, count in info["rewrites"].items()]
    print_table(rows)
    click.echo(describe_results(info))
