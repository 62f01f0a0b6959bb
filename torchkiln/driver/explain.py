"""A dry run: every pass, but not IREE, and what each of them did."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torchkiln import passes
from torchkiln.common.options import QUANTIZATIONS, Options
from torchkiln.driver.calibration import calibrate, check_request
from torchkiln.driver.trace import trace
from torchkiln.frontend.compat.patches import one_at_a_time
from torchkiln.frontend.export.capture import Source
from torchkiln.ir.locations import Obstacle, at_line, source_line
from torchkiln.ir.program import Program, Remark
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.torch_ops import op_name
from torchkiln.lowering import PORTABLE
from torchkiln.lowering.host import ops
from torchkiln.passes.quantize import steps_for
from torchkiln.pipeline.build import lowered
from torchkiln.pipeline.iree_backend import REFUSING, IreeBackend
from torchkiln.pipeline.legality import find_unsupported, torch_ops
from torchkiln.pipeline.progress import Progress

# What a near miss was not, by the first word of its pass.
_VERBS = {
    "fold": "folded",
    "fuse": "fused",
    "outline": "outlined as an RMSNorm",
    "integer": "computed in int8",
    "nibble": "stored in 4 bits",
    "quantize": "quantized",
    "narrow": "given 16-bit operands",
    "split": "split",
    "place": "stored in place",
    "cpu": "given a tuned kernel",
    "cuda": "given a tuned kernel",
}
_SUMMARIES = {
    part.name: part.summary
    for step in (
        *passes.RAISE,
        *passes.FOLD,
        *passes.FUSE,
        *passes.BEFORE_CPU_KERNELS,
        *(x for scheme in QUANTIZATIONS for x in steps_for(scheme) if isinstance(x, Pass)),
        *passes.for_precision("f16", only_weights=True),
    )
    for part in step.parts or [step]
}
_TO_IREE = {step.name for step in PORTABLE if step.name.startswith("lower-")} - {ops.PASS.name}


def _counted(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        dict(row, count=count) for row, count in Counter(tuple(row.items()) for row in rows).items()
    ]


def _places(pairs: Iterable[tuple[str, str | None]]) -> list[dict[str, Any]]:
    return _counted({"op": op.removeprefix("kiln."), "source": source} for op, source in pairs)


def explain(
    sources: Mapping[str, Source],
    options: Options,
    progress: Progress | None = None,
    batches: Iterable[Any] | None = None,
) -> dict[str, Any]:
    """What `kiln explain --json` prints."""
    backend, progress = IreeBackend(options), progress or Progress()
    if batches is not None:
        check_request(batches, options)
    with one_at_a_time(), progress.stage("export", options.time_limit):
        traced = trace(sources, progress)
    if batches is not None:
        with progress.stage("calibrate", options.time_limit):
            backend.calibration = calibrate(traced, batches, options, progress).statistics
    with lowered(traced, backend.pipeline.without(REFUSING), options, progress) as program:
        obstacles = find_unsupported(program, backend.target, options)
        return {"target": backend.target.name, **_report(program, obstacles)}


def _near_miss(remark: Remark) -> dict[str, Any]:
    op = remark.op.removeprefix("kiln.")
    noun = {"map": "elementwise op"}.get(op, op if "." in op else op.replace("_", " "))
    verb = _VERBS.get(remark.pass_name.partition("-")[0], "rewritten")
    message = f"{noun}{at_line(remark.source)} not {verb}: {remark.reason}"
    return {
        "pass": remark.pass_name,
        "op": op,
        "source": remark.source,
        "reason": remark.reason,
        "message": message,
    }


def _report(program: Program, obstacles: list[Obstacle]) -> dict[str, Any]:
    refused = {(x.op, x.source) for x in obstacles}
    applied = [x for x in program.remarks if x.reason is None]
    # A pass that runs twice meets the same near miss twice.
    misses = dict.fromkeys(
        x for x in program.remarks if x.reason and (x.op, x.source) not in refused
    )
    by_iree = [
        (x.op, x.source) for x in applied if x.pass_name in _TO_IREE and x.op != "kiln.reshape"
    ]
    unraised = [(op_name(op), source_line(op.location)) for op in torch_ops(program)]
    counts = Counter(x.pass_name for x in applied if x.pass_name in _SUMMARIES)
    return {
        "rewrites": dict(counts),
        "near_misses": [_near_miss(x) for x in misses],
        "tuned_kernels": _places((x.op, x.source) for x in reversed(program.launches)),
        "iree_kernels": _places(by_iree + [place for place in unraised if place not in refused]),
        "unsupported": _counted(
            {"op": x.op, "source": x.source, "reason": x.reason} for x in obstacles
        ),
    }


def summary_of(pass_name: str) -> str:
    return _SUMMARIES[pass_name]
