"""The structure of fixed effects, as a graph whose nodes are groups and whose edges are rows."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import IndexArray
from mltrainers.parallel import parallel_map, raise_if_cancelled
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.primitives import get_group_primitives


class SingletonBatch(NamedTuple):
    """Rows that are each alone in their group of one effect, once earlier batches are removed."""

    effect: int
    rows: IndexArray


def find_singletons(groupings: Sequence[Grouping]) -> list[SingletonBatch]:
    """Remove the only row of a group until there is none. The total cost is linear in the rows."""
    candidates = [np.flatnonzero(grouping.counts == 1) for grouping in groupings]
    if not any(map(len, candidates)):
        return []
    counts = [grouping.counts.copy() for grouping in groupings]
    # Once a group has one row left, the sum of its row indices identifies that row.
    index_sums, all_rows = (
        [np.zeros_like(own) for own in counts],
        np.arange(len(groupings[0].codes)),
    )
    for grouping, sums in zip(groupings, index_sums, strict=True):
        np.add.at(sums, grouping.codes, all_rows)
    batches = []
    while any(map(len, candidates)):
        raise_if_cancelled()
        for effect in range(len(groupings)):
            groups, candidates[effect] = np.unique(candidates[effect]), np.empty(0, np.intp)
            if not len(rows := index_sums[effect][groups[counts[effect][groups] == 1]]):
                continue
            batches.append(SingletonBatch(effect, rows))
            for other, grouping in enumerate(groupings):
                codes = grouping.codes[rows]
                np.subtract.at(counts[other], codes, 1)
                np.subtract.at(index_sums[other], codes, rows)
                candidates[other] = np.append(candidates[other], codes[counts[other][codes] == 1])
    return batches


class Components(NamedTuple):
    """The connected components of two effects. A constant can move between them in each one."""

    effects: tuple[int, int]
    #: For each of the two effects, an identifier of each group's component.
    labels: tuple[IndexArray, IndexArray]
    n_components: int


def find_components(
    groupings: Sequence[Grouping], backend: str, n_threads: int
) -> list[Components]:
    """Return the components of each pair of effects. Empty groups are not counted."""
    primitives = get_group_primitives(backend)

    def label_pair(effects: tuple[int, int]) -> Components:
        first, second = groupings[effects[0]], groupings[effects[1]]
        shape = first.n_groups, second.n_groups
        labels = primitives.label_components(first.codes, second.codes, shape)
        # A component's label is its first node, which is a group of the first effect.
        is_root = (labels[: shape[0]] == np.arange(shape[0])) & (first.counts > 0)
        return Components(effects, (labels[: shape[0]], labels[shape[0] :]), int(is_root.sum()))

    return parallel_map(label_pair, list(combinations(range(len(groupings)), 2)), n_threads)


def count_redundant_effects(components: Sequence[Components]) -> int:
    """Return the rank deficiency of the indicators; for more than two effects, a lower bound."""
    redundant: dict[int, int] = {}
    for (_, second), _, n_components in components:
        redundant[second] = max(redundant.get(second, 0), n_components)
    return sum(redundant.values())
