"""Measure how much one forest fit increases the peak memory of a new process. Linux only."""

import ctypes
import multiprocessing
import re
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import mltrainers
from benchmarks.forest_cases import Case, iter_real_cases, iter_synthetic_cases
from benchmarks.forest_peers import make_forest
from benchmarks.report import print_header, print_row
from benchmarks.timing import make_parser

PEERS = ("sklearnex", "scikit-learn")


def measure_added_megabytes(case: Case, contender: str) -> float:
    mltrainers.set_config(strict=True)
    dataset = case.load_dataset()
    params = {**case.params, "n_jobs": 2, "random_state": 0}
    make_forest(contender, dataset, params).fit(dataset.X[:300], dataset.y[:300])  # Load libraries.
    ctypes.CDLL(None).malloc_trim(0)  # Reuse of freed memory would hide allocations.
    Path("/proc/self/clear_refs").write_text("5")  # Reset the peak resident set size.
    baseline = read_peak_megabytes()
    make_forest(contender, dataset, params).fit(dataset.X, dataset.y)
    return max(read_peak_megabytes() - baseline, 0.1)  # A ratio needs a positive value.


def read_peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="directory of CSV files, target last")
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    args = parser.parse_args()
    contenders, ratios = ["auto", *args.peers], []
    print_header("Added peak memory, MB", *contenders, "auto / smallest peer")
    for case in (*iter_real_cases(args.data, args.scale), *iter_synthetic_cases(args.scale)):
        if args.only in case.name:
            with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
                megabytes = pool.map(partial(measure_added_megabytes, case), contenders, 1)
            ratios.append(megabytes[0] / min(megabytes[1:]))
            print_row(case.name, *(f"{size:.0f}" for size in megabytes), f"{ratios[-1]:.2f}")
    print_header("Added peak memory", "Mean", "Worst")
    title = f"`auto` / smallest of {', '.join(args.peers)}"
    print_row(title, f"{geometric_mean(ratios):.2f}×", f"{max(ratios):.2f}×")


if __name__ == "__main__":
    main()
