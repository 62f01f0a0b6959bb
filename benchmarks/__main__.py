"""Time workloads on torchkiln and its peers, in alternating rounds."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import generating, workers
from benchmarks.engines import DEFAULT_ENGINES, ENGINES, Job

# Of the largest output. A peer may round more coarsely, as long as it computes the same model.
_AGREEMENT, _PEERS_AGREEMENT = 1e-3, 5e-2


def measure(job: Job, names: list[str], rounds: int, seconds: float) -> dict[str, dict[str, Any]]:
    job.folder.mkdir(parents=True, exist_ok=True)
    failures = workers.build(job, names)
    running = {name: workers.start(job, name) for name in names if name not in failures}
    results = {name: {"failure": why} for name, why in failures.items()}
    try:
        for name, worker in running.items():
            results[name] = worker.report
            limit = _PEERS_AGREEMENT if ENGINES[name].is_peer else _AGREEMENT
            if ENGINES[name].is_exact and not worker.report.get("error", 1) <= limit:
                worker.report.setdefault(
                    "failure", f"disagrees with eager by {worker.report.get('error')}"
                )
        times: dict[str, list[float]] = {
            name: [] for name in running if "failure" not in results[name]
        }
        for _ in range(rounds):
            for name in times:
                times[name] += running[name].time(seconds)
    finally:
        for worker in running.values():
            worker.close()
    for name, taken in times.items():
        results[name]["ms"] = 1e3 * statistics.median(taken)  # type: ignore[assignment]
    return {name: results[name] for name in names}


def lead(results: dict[str, dict[str, Any]]) -> tuple[float, str] | None:
    """The fastest peer's time over the first engine's, and which peer that is."""
    ours = next(iter(results.values())).get("ms")
    peers = [(x["ms"], name) for name, x in results.items() if ENGINES[name].is_peer and "ms" in x]
    return (min(peers)[0] / ours, min(peers)[1]) if peers and ours else None


def report(workload: str, results: dict[str, dict[str, Any]]) -> None:
    ours, best = next(iter(results.values())).get("ms"), lead(results)
    print(workload + (f": {best[0]:.2f}× the fastest peer, {best[1]}" if best else ""))
    for name, x in results.items():
        if "failure" in x:
            print(f"  {name:18}{x['failure']}")
            continue
        ratio = f"{x['ms'] / ours:7.2f}×" if ours else ""
        costs = (
            f"load {x['load_s']:5.2f} s  peak {x['peak_mb'] or 0:5.0f} MB  file "
            f"{x.get('file_mb', 0):5.1f} MB  error {x.get('error', 0):.0e}"
        )
        print(f"  {name:18}{x['ms']:9.3f} ms{ratio}  {costs}", flush=True)


def main() -> None:
    from benchmarks.workloads import GENERATION, GROUPS, WORKLOADS

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join([*GROUPS, *WORKLOADS])}")
    parser.add_argument(
        "--engines",
        help=f"from {', '.join(ENGINES)}; ratios are to the first",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--batch", type=int, default=1, help="for an operator, a factor on its rows"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    parser.add_argument(
        "--keep", type=Path, help="a folder in which built files are kept and reused"
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    chosen = [
        name
        for word in options.workloads or ["models", "operators", "generation"]
        for name in GROUPS.get(word, [word])
    ]
    names = options.engines.split(",") if options.engines else []
    for unknown in (set(chosen) - WORKLOADS.keys()) | (set(names) - ENGINES.keys()):
        parser.error(f"unknown workload or engine: {unknown}")
    everything = {}
    for workload in chosen:
        with tempfile.TemporaryDirectory(prefix="kiln-bench-") as temporary:
            folder = (options.keep or Path(temporary)) / f"{workload}-{options.batch}"
            job = Job(workload, options.batch, options.threads, folder)
            usual = [*generating.ENGINE_NAMES] if workload in GENERATION else DEFAULT_ENGINES
            everything[workload] = measure(job, names or usual, options.rounds, options.seconds)
        report(workload, everything[workload])
        if options.json:
            options.json.write_text(json.dumps(everything, indent=1))
    if len(ratios := [best[0] for best in map(lead, everything.values()) if best]) > 1:
        print(f"Geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}×")


if __name__ == "__main__":
    main()
