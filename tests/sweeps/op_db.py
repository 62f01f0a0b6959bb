"""One f32 sample of each `op_db` operator: `make sweep`.

Each must agree with eager or be refused cleanly. Name operators to run only those.
"""

import argparse
import collections
import re
import sys

import torch
from support import standin
from support.op_samples import OPS, as_model, check_samples, samples_of
from support.workers import Lost, Worker

import torchkiln

NONDETERMINISTIC = re.compile(
    r"rand|dropout|empty|bernoulli|multinomial|^normal|uniform|cauchy|^exponential|geometric"
    r"|log_normal|rrelu|fractional_max_pool|_lowrank|jiterator"
)
SET_ASIDE = re.compile(
    r"^(special\.|polygamma|[dl]i?gamma|igamma|mvlgamma|i0"
    r"|chalf|cholesky|lu$|lu_|qr|svd|geqrf|ormqr|pinverse|triangular_solve|logdet"
    r"|matrix_exp|norm\.nuc|linalg\.(cholesky|cond|det|eig|householder|inv|ldl|lstsq|lu|matrix_rank"
    r"|pinv|qr|slogdet|solve|svd|tensorinv|tensorsolve))"
)
TIME_LIMIT = 120


def chosen_sample(name):
    """The largest of the first few, since the very first is often empty or a scalar."""
    samples = samples_of(name)[:8]
    return max(samples, key=lambda x: min(sum(t.numel() for t in as_model(name, x)[1]), 1000))


def outcome_of(name, target):
    if target == "cuda":
        standin.library()
    try:
        check_samples(name, [chosen_sample(name)], target=target)
    except torchkiln.KilnError as error:
        return "refused", " ".join(str(error).split())[:200]
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:200]
    except Exception as error:
        return "crashed", repr(error)[:200]
    return "agrees", ""


def sweep(names, target):
    worker = Worker(TIME_LIMIT)
    for name in names:
        try:
            yield name, *worker.call(outcome_of, name, target)
        except Lost as lost:
            yield name, str(lost), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="cpu", help="cuda runs on the stand-in")
    options = parser.parse_args()
    names = options.names or [
        name
        for name, op in OPS.items()
        if op.supports_dtype(torch.float32, "cpu") and not NONDETERMINISTIC.search(name)
    ]
    counts, faults = collections.Counter(), 0
    for name, outcome, detail in sweep(names, options.target):
        aside = bool(SET_ASIDE.search(name))
        counts["set aside" if aside else outcome] += 1
        faults += outcome not in ("agrees", "refused")
        print(f"{outcome:8} {name}{' (set aside)' if aside else ''} {detail}", flush=True)
    counted = counts.total() - counts["set aside"]
    print(f"{counts['agrees']} of {counted} agree; {dict(counts)}; {faults} faults in all")
    return int(faults > 0 or counts["agrees"] < 0.97 * counted)


if __name__ == "__main__":
    sys.exit(main())
