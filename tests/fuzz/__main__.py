"""Seeded random graphs against eager, on every route that runs here: `make fuzz`."""

import argparse
import collections
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from fuzz.checking import FAULTS, ROUTES, check, draw
from support.workers import Lost, Worker

GRAPHS_IN_A_MODULE = 5
TIME_LIMIT = 180
MOST_SHRINKING_STEPS = 40
MOST_REFUSED = 0.1


def outcomes(worker, batch, route):
    try:
        return worker.call(check, batch, route)
    except Lost as lost:
        if len(batch) == 1:
            return [(str(lost), "")]
        return [outcome for graph in batch for outcome in outcomes(worker, [graph], route)]


def shrunk(worker, graph, route, fault):
    """A smaller graph with the same kind of fault, and its details."""
    candidates = graph.simpler()
    for _ in range(MOST_SHRINKING_STEPS):
        if (candidate := next(filter(lambda x: x.is_valid(), candidates), None)) is None:
            break
        if (outcome := outcomes(worker, [candidate], route)[0])[0] == fault[0]:
            graph, fault, candidates = candidate, outcome, candidate.simpler()
    return graph, fault


def run(route, seeds, shrinks):
    worker, counts = Worker(TIME_LIMIT), collections.Counter()
    for start in range(0, len(seeds), GRAPHS_IN_A_MODULE):
        batch = [draw(seed, route) for seed in seeds[start : start + GRAPHS_IN_A_MODULE]]
        for graph, outcome in zip(batch, outcomes(worker, batch, route)):
            counts[outcome[0]] += 1
            if outcome[0] in FAULTS and shrinks:
                graph, outcome = shrunk(worker, graph, route, outcome)
            if outcome[0] != "agrees":
                text = graph.description if outcome[0] in FAULTS else ""
                print(
                    f"{route}, seed {graph.seed}: {': '.join(outcome)}\n{text}", end="", flush=True
                )
    worker.close()
    print(f"{route}: {dict(counts)}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser("make fuzz ARGS=", description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--routes", nargs="+", default=list(ROUTES), choices=ROUTES)
    parser.add_argument("--no-shrink", action="store_true")
    given = parser.parse_args()
    seeds, step = range(given.first, given.first + given.graphs), len(given.routes)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(run, route, seeds[i::step], not given.no_shrink)
            for i, route in enumerate(given.routes)
        ]
    counts = sum((job.result() for job in jobs), collections.Counter())
    faults = sum(counts[kind] for kind in FAULTS)
    print(f"{counts['agrees']} of {len(seeds)} agree, {counts['refused']} refused, {faults} faults")
    return int(faults > 0 or counts["refused"] > MOST_REFUSED * len(seeds))


if __name__ == "__main__":
    sys.exit(main())
