"""Embeds a Parquet dataset's column of texts on a Dask cluster.

    kiln compile hf:sentence-transformers/all-MiniLM-L6-v2 --task embed -o minilm.vmfb
    python examples/embed_parquet.py minilm.vmfb texts/ embedded/ [--scheduler tcp://HOST:8786]

Several machines must share the two folders. Compile with `--cpu` levels for all, and on each start
`dask worker tcp://HOST:8786 --nthreads 1 --nworkers N`, where N is its cores over `--cores`.
"""

import argparse
import os
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from distributed import Client

import torchkiln


def embed_part(part: Any, path: str, schema: Any, module: torchkiln.Module, column: str) -> None:
    """A text that is missing gets no embedding."""
    table = part.to_table(schema=schema)
    rows = iter(module.embed(table[column].drop_null().to_pylist()))
    found = [next(rows) if text.is_valid else None for text in table[column]]
    pq.write_table(table.append_column("embedding", pa.array(found, pa.list_(pa.float32()))), path)


def embed(client: Client, module: torchkiln.Module, source: str, output: str, column: str) -> None:
    dataset = ds.dataset(os.path.abspath(source), partitioning="hive")
    parts = [group for file in dataset.get_fragments() for group in file.split_by_row_group()]
    os.makedirs(output)
    paths = [os.path.abspath(f"{output}/{number:06}.parquet") for number in range(len(parts))]
    # Each worker gets the weights once, and tasks only refer to them.
    shared = client.scatter(module, broadcast=True, hash=False)
    common = {"schema": dataset.schema, "module": shared, "column": column}
    client.gather(client.map(embed_part, parts, paths, **common, pure=False))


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
