"""Markdown tables. Summary rows have the columns of docs/performance.md."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple


class SummaryRow(NamedTuple):
    task: str
    backend: str
    peer: str
    #: For each case, the peer's time divided by ours.
    speedups: Sequence[float]
    accuracy: str = ""


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_summary(rows: Iterable[SummaryRow]) -> None:
    print_header("Task", "Backend", "Peer", "Mean", "Worst", "Accuracy")
    for task, backend, peer, speedups, accuracy in rows:
        mean, worst = geometric_mean(speedups), min(speedups)
        print_row(task, f"`{backend}`", peer, f"{mean:.2f}×", f"{worst:.2f}×", accuracy)


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"
