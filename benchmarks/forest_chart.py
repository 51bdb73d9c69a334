"""Plot each case's speed relative to sklearnex, from the file of ``benchmarks.forest --json``."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

# Each contender's label, marker and color.
STYLES = {
    "auto": ("mltrainers, auto", "o", "#0072b2"),
    "onedal": ("mltrainers, onedal", "s", "#56b4e9"),
    "scikit-learn": ("scikit-learn", "v", "#e69f00"),
    "ydf": ("YDF", "^", "#009e73"),
    "onnxruntime": ("onnxruntime", "x", "#cc79a7"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    figure = Figure(figsize=(11, 1.5 + 0.26 * len(results)), layout="constrained")
    handles = {}
    for axes, task in zip(figure.subplots(1, 2, sharey=True), ("fit", "predict"), strict=True):
        timings = [result[task] for result in results.values()]
        for name, (label, marker, color) in STYLES.items():
            if name in timings[0]:
                speedups = [seconds["sklearnex"] / seconds[name] for seconds in timings]
                handles[label] = axes.scatter(speedups, list(results), marker=marker, color=color)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", title=task, xlabel="Speedup over sklearnex")
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xticks([0.1, 0.2, 0.5, 1, 2, 4, 8])
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles))
    figure.savefig(args.image, dpi=90)


if __name__ == "__main__":
    main()
