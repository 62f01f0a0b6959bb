"""Draw the chart in docs/performance.md from `python -m benchmarks models untuned --json FILE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.__main__ import lead


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    leads = sorted((best[0], name) for name, row in results.items() if (best := lead(row)))
    figure = Figure((7, 1 + 0.22 * len(leads)), layout="constrained")
    axes = figure.subplots()
    ratios, names = zip(*leads)
    axes.bar_label(axes.barh(names, ratios), fmt="%.2f", fontsize=8, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.set_xlabel("The fastest peer's time over torchkiln's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
