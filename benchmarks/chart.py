"""Draw the chart in docs/performance.md from `python -m benchmarks models --json FILE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    figure = Figure((8, 3.2), layout="constrained")
    axes = figure.subplots()
    for position, (peer, label) in enumerate(PEERS.items()):
        ratios = [row[peer]["ms"] / row["kiln"]["ms"] for row in results.values()]
        places = [i + 0.4 * position - 0.2 for i in range(len(ratios))]
        axes.bar_label(axes.bar(places, ratios, 0.38, label=label), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), fontsize=9)
    axes.set_ylabel("The peer's time over torchkiln's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
