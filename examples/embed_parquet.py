"""Embeds a Parquet dataset's column of texts on a Dask cluster.

    kiln compile hf:sentence-transformers/all-MiniLM-L6-v2 --task embed -o minilm.vmfb
    python examples/embed_parquet.py minilm.vmfb texts/ embedded/ [--scheduler tcp://HOST:8786]

For several machines, compile with `--cpu` levels that cover them all, and on each start
`dask worker tcp://HOST:8786 --nthreads 1 --nworkers N`, where N is its cores over `--cores`.
"""

import argparse
import os

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from dask.distributed import Client

import torchkiln


def with_embeddings(part: pd.DataFrame, module: torchkiln.Module, column: str) -> pd.DataFrame:
    """A text that is missing gets no embedding."""
    texts = part[column].reset_index(drop=True).dropna()
    rows = pd.Series(list(module.embed(texts)), texts.index, object)
    return part.assign(embedding=[rows.get(number) for number in range(len(part))])


def embed(client: Client, module: torchkiln.Module, source: str, output: str, column: str) -> None:
    # Each worker gets the weights once, and tasks only refer to them.
    shared = client.scatter(module, broadcast=True, hash=False)
    texts = dd.read_parquet(source)
    empty = texts._meta.assign(embedding=pd.Series(dtype=object))
    embedded = texts.map_partitions(with_embeddings, shared, column, meta=empty)
    embedded.to_parquet(output, schema={"embedding": pa.list_(pa.float32())})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("module", "source", "output"):
        parser.add_argument(name)
    parser.add_argument("--column", default="text")
    parser.add_argument("--cores", type=int, default=4, help="for each worker")
    parser.add_argument("--scheduler", help="without one, the workers run on this machine")
    options = parser.parse_args()
    if os.path.exists(options.output):
        parser.error(f"{options.output} exists. Name a new folder.")
    machine = os.cpu_count() or 1
    cores = options.cores if options.scheduler else min(options.cores, machine)
    module = torchkiln.load(options.module, threads=cores)
    local = {"n_workers": machine // cores, "threads_per_worker": 1, "dashboard_address": None}
    with Client(options.scheduler) if options.scheduler else Client(**local) as client:
        embed(client, module, options.source, options.output, options.column)


if __name__ == "__main__":
    main()
