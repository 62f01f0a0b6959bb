"""Compile over 100 shortened architectures, and time each beside eager and ONNX Runtime."""

import argparse
import fnmatch
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import limits
from benchmarks.survey import architectures, steps
from benchmarks.survey.steps import PEERS, Report, SurveyJob

_LISTED_KERNELS = 30


def _ratios(report: Report) -> dict[str, float]:
    ms = report["ms"]
    return {peer: ms[peer] / ms["kiln"] for peer in PEERS if peer in ms}


def _print_models(reports: dict[str, Report]) -> None:
    timed = {name: _ratios(x) for name, x in reports.items() if "ms" in x}
    leads = {name: min(ratios.values()) for name, ratios in timed.items()}
    print(f"{'Each peer’s time over ours':50}{'ms':>9}" + "".join(f"{x:>13}" for x in PEERS))
    for name in sorted(leads, key=leads.__getitem__):
        cells = (f"{timed[name][x]:13.2f}" if x in timed[name] else f"{'–':>13}" for x in PEERS)
        print(f"{name:50}{reports[name]['ms']['kiln']:9.2f}{''.join(cells)}")
    for title, key in (
        ("Left out, as too large or not runnable in eager", "unfit"),
        ("Refused", "refused"),
        ("Notices", "notices"),
    ):
        print(f"\n{title}:")
        for name in (name for name, x in reports.items() if x.get(key)):
            print(f"  {name}: {' '.join(str(reports[name][key]).split())[:200]}")
    fit = sum("unfit" not in x for x in reports.values())
    print(f"\n{sum('compile_s' in x for x in reports.values())} of {fit} compile.")
    if leads:
        median, worst = statistics.median(leads.values()), min(leads, key=leads.__getitem__)
        print(
            f"Over the faster peer, the median is {median:.2f}×, "
            f"and the worst {leads[worst]:.2f}×: {worst}."
        )


def _print_kernels(reports: dict[str, Report], threads: int) -> None:
    """Lists the kernels that lose most of their model's time, against the nearer of two limits."""
    flops, bandwidth = limits.measure(threads)
    rows = []
    for name, report in reports.items():
        for x in report.get("kernels", ()):
            reached = max((x["gflops"] or 0) / flops, (x["gigabytes_per_second"] or 0) / bandwidth)
            rows.append((x["share"] * max(1 - reached, 0) ** 2, name, x, reached))
    print(f"\nFurthest below both {flops:.0f} GFLOP/s and {bandwidth:.0f} GB/s:")
    for _, name, x, reached in sorted(rows, key=lambda row: -row[0])[:_LISTED_KERNELS]:
        print(
            f"  {name:44}{x['kernel']:24}{x['share']:4.0%} of a call, "
            f"{reached:4.0%} of the limit  {x['source'] or ''}"
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm.*'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=2, help="how many to build at once")
    parser.add_argument("--keep", type=Path, help="a folder in which each step's result is kept")
    parser.add_argument("--no-timing", action="store_true", help="only build, and list refusals")
    options = parser.parse_args()
    names = [
        x for x in architectures.names() if any(fnmatch.fnmatch(x, y) for y in options.patterns)
    ]
    with tempfile.TemporaryDirectory(prefix="kiln-survey-") as temporary:
        jobs = [
            SurveyJob(x, 1, options.threads, (options.keep or Path(temporary)) / x) for x in names
        ]
        with ThreadPoolExecutor(options.jobs) as pool:
            reports = dict(zip(names, pool.map(partial(steps.once, steps.build), jobs)))
        for job in jobs:
            if "compile_s" in reports[job.workload] and not options.no_timing:
                reports[job.workload] |= steps.once(steps.measure, job)
    _print_models(reports)
    if not options.no_timing:
        _print_kernels(reports, options.threads)


if __name__ == "__main__":
    main()
