"""TreeSHAP: one depth-first pass over the edges for each block of rows.

``tree.shap`` has the method. The lanes of a vector are quadrature points, so a row's arithmetic
does not depend on the other rows. The divisions are done once for each edge and block, into a
table that each row indexes by its state.

No index is checked here; ``NumbaShapIntegrator`` builds the edges and allocates every buffer.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import (
    LANES,
    Vector,
    get_lane,
    load,
    make_vector,
    multiply_add,
    select,
    splat,
    store,
)
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer

#: The bits of an edge's ``flags``: which values pass its test.
PASSES_LOW, PASSES_HIGH, PASSES_MISSING = 1, 2, 4
#: The fields of a segment: edges with the same output and quadrature rule.
START, STOP, OUTPUT, N_POINTS, RULE_OFFSET = range(5)
SEGMENT_SIZE = 5

# A row's state at an edge: it fails an earlier test of the player, fails this test, or passes.
_EXCLUDED, _FAILED, _PASSED = range(3)
# A level's table has a ratio for each state, then a gain for each state, then 1 / f.
_GAINS, _INVERSES = 3, 6
TABLE_SIZE = 7
# The kinds of edge: without descendants, with exactly one, and with more and a delta of zero or
# not. The first two store no products, and a pair is finished in one loop.
_TERMINAL, _TERMINAL_PAIR, _ZERO_DELTA, _NONZERO_DELTA = range(4)


@dataclass
class EdgeArrays(Struct):
    """The fields of ``Edges``, with each segment in preorder."""

    segments: Span[np.int64]
    #: For each rule, its points and then its weights.
    rules: Span[np.float64]
    column_players: Span[np.int32]
    n_players: int
    n_outputs: int
    #: This has an extra last item of 1, like the first edge of a segment.
    levels: Span[np.int32]
    #: 0 if no ancestor tests the same player.
    previous_levels: Span[np.int32]
    columns: Span[np.int32]
    thresholds: Span[np.float32]
    flags: Span[np.uint8]
    fractions: Span[np.float64]
    deltas: Span[np.float64]


@dataclass
class ShapWorkspace(Struct):
    """One task's input, output and stacks. Level 0 of a stack belongs to the roots."""

    #: Shape (n_columns, n_rows).
    X: Span[np.float32]
    #: This and ``block_rows`` are multiples of ``LANES``.
    n_rows: int
    #: Shape (n_rows, n_players, n_outputs).
    values: Span[np.float64]
    block_rows: int
    #: For each level, the edge on the current path, and the product of its player's fractions.
    path: Span[np.int64]
    covers: Span[np.float64]
    #: Shape (n_levels, block_rows): the state times the number of points.
    states: Span[np.int32]
    #: Shape (n_levels, block_rows, n_points).
    products: Span[np.float64]
    #: Shape (n_levels, TABLE_SIZE, n_points).
    tables: Span[np.float64]
    #: Like ``products``, with an item for each edge on the path that has a finished child.
    subtree_sums: Span[np.float64]
    #: Shape (n_players, block_rows). Zero between segments.
    integrals: Span[np.float64]


@kernel
def add_shap_values(edges: EdgeArrays, workspace: ShapWorkspace) -> None:
    """Add the Shapley values of all segments to ``workspace.values``."""
    for offset in range(0, edges.segments.size, SEGMENT_SIZE):
        segment = offset_pointer(edges.segments, offset)
        for first_row in range(0, workspace.n_rows, workspace.block_rows):
            n_rows = min(workspace.block_rows, workspace.n_rows - first_row)
            _initialize_roots(edges, workspace, segment, n_rows)
            # A compile-time constant removes the innermost loops.
            if segment[N_POINTS] == LANES:
                _traverse_segment(edges, workspace, segment, first_row, n_rows, LANES)
            elif segment[N_POINTS] == 2 * LANES:
                _traverse_segment(edges, workspace, segment, first_row, n_rows, 2 * LANES)
            else:
                _traverse_segment(edges, workspace, segment, first_row, n_rows, segment[N_POINTS])
            _flush_integrals(edges, workspace, segment[OUTPUT], first_row, n_rows)


@inline
def _initialize_roots(
    edges: EdgeArrays, workspace: ShapWorkspace, segment: Span[np.int64], n_rows: int
) -> None:
    n_points = segment[N_POINTS]
    weights = offset_pointer(edges.rules, segment[RULE_OFFSET] + n_points)
    workspace.covers[0] = 1.0
    for row in range(n_rows):
        workspace.states[row] = _PASSED * n_points
    for point in range(0, n_points, LANES):
        store(workspace.tables, _INVERSES * n_points + point, splat(1.0))
        for row in range(n_rows):
            store(workspace.products, row * n_points + point, load(weights, point))


@inline
def _traverse_segment(
    edges: EdgeArrays,
    workspace: ShapWorkspace,
    segment: Span[np.int64],
    first_row: int,
    n_rows: int,
    n_points: int,
) -> None:
    levels, path, stride = edges.levels, workspace.path, workspace.block_rows * n_points
    points = offset_pointer(edges.rules, segment[RULE_OFFSET])
    n_sums = 0
    for edge in range(segment[START], segment[STOP]):
        level, next_level = levels[edge], levels[edge + 1]
        path[level] = edge
        _compute_states(edges, workspace, edge, first_row, n_rows, n_points)
        _compute_table(edges, workspace, edge, points, n_points)
        if next_level > level:
            if levels[edge + 2] > level:  # Otherwise it is a _TERMINAL_PAIR.
                _descend_edge(workspace, level, n_rows, n_points)
            continue
        # The edge has no children. Finish it, and the ancestors whose last descendant it is.
        kind = _TERMINAL
        if next_level < level and path[level - 1] == edge - 1:
            kind, level = _TERMINAL_PAIR, level - 1
        for finished in range(level, next_level - 1, -1):
            if finished < level:
                kind = _NONZERO_DELTA if edges.deltas[path[finished]] else _ZERO_DELTA
                n_sums -= 1
            child_sums = offset_pointer(workspace.subtree_sums, n_sums * stride)
            is_first = finished == 1 or path[finished] == path[finished - 1] + 1
            sums = offset_pointer(child_sums, 0 if is_first else -stride)
            n_sums += is_first and finished > 1
            arguments = edges, workspace, finished, child_sums, sums, n_rows, n_points
            if is_first:
                _ascend_specialized(kind, True, arguments)
            else:
                _ascend_specialized(kind, False, arguments)


@inline
def _ascend_specialized(kind: int, is_first: bool, arguments: tuple[Any, ...]) -> None:
    """Make ``kind`` a compile-time constant, as the caller does with ``is_first``."""
    if kind == _TERMINAL:
        _ascend_edge(_TERMINAL, is_first, *arguments)
    elif kind == _TERMINAL_PAIR:
        _ascend_edge(_TERMINAL_PAIR, is_first, *arguments)
    elif kind == _ZERO_DELTA:
        _ascend_edge(_ZERO_DELTA, is_first, *arguments)
    else:
        _ascend_edge(_NONZERO_DELTA, is_first, *arguments)


@inline
def _compute_states(
    edges: EdgeArrays,
    workspace: ShapWorkspace,
    edge: int,
    first_row: int,
    n_rows: int,
    n_points: int,
) -> None:
    values = offset_pointer(workspace.X, edges.columns[edge] * workspace.n_rows + first_row)
    states = offset_pointer(workspace.states, edges.levels[edge] * workspace.block_rows)
    previous = offset_pointer(workspace.states, edges.previous_levels[edge] * workspace.block_rows)
    threshold, flags, passed = edges.thresholds[edge], edges.flags[edge], _PASSED * n_points
    low = np.int32(passed if flags & PASSES_LOW else _FAILED * n_points)
    high = np.int32(passed if flags & PASSES_HIGH else _FAILED * n_points)
    missing = np.int32(passed if flags & PASSES_MISSING else _FAILED * n_points)
    for row in range(n_rows):
        state = select(
            values[row] <= threshold, low, select(values[row] > threshold, high, missing)
        )
        states[row] = select(
            np.int32(previous[row]) == np.int32(passed), state, np.int32(_EXCLUDED)
        )


@inline
def _compute_table(
    edges: EdgeArrays, workspace: ShapWorkspace, edge: int, points: Span[np.float64], n_points: int
) -> None:
    """Store, for each state, the edge's factor of the product and its change of o / f."""
    level, previous_level = edges.levels[edge], edges.previous_levels[edge]
    table = offset_pointer(workspace.tables, level * TABLE_SIZE * n_points)
    previous_table = offset_pointer(workspace.tables, previous_level * TABLE_SIZE * n_points)
    fraction = edges.fractions[edge]
    workspace.covers[level] = cover = workspace.covers[previous_level] * fraction
    for point in range(0, n_points, LANES):
        t = load(points, point)
        failed = splat(cover) * (splat(1.0) - t)
        inverse = splat(1.0) / (failed + t)
        previous_inverse = load(previous_table, _INVERSES * n_points + point)
        store(table, _EXCLUDED * n_points + point, splat(fraction))
        store(table, _FAILED * n_points + point, failed * previous_inverse)
        store(table, _PASSED * n_points + point, (failed + t) * previous_inverse)
        store(table, (_GAINS + _EXCLUDED) * n_points + point, splat(0.0))
        store(table, (_GAINS + _FAILED) * n_points + point, splat(0.0) - previous_inverse)
        store(table, (_GAINS + _PASSED) * n_points + point, inverse - previous_inverse)
        store(table, _INVERSES * n_points + point, inverse)


@inline
def _descend_edge(workspace: ShapWorkspace, level: int, n_rows: int, n_points: int) -> None:
    stride = workspace.block_rows * n_points
    states = offset_pointer(workspace.states, level * workspace.block_rows)
    table = offset_pointer(workspace.tables, level * TABLE_SIZE * n_points)
    parent_products = offset_pointer(workspace.products, (level - 1) * stride)
    products = offset_pointer(parent_products, stride)
    for first_row in range(0, n_rows, LANES):
        for lane in range(LANES):
            ratios = offset_pointer(table, states[first_row + lane])
            for point in range(0, n_points, LANES):
                index = (first_row + lane) * n_points + point
                store(products, index, load(parent_products, index) * load(ratios, point))


@inline
def _ascend_edge(
    kind: int,
    is_first: bool,
    edges: EdgeArrays,
    workspace: ShapWorkspace,
    level: int,
    child_sums: Span[np.float64],
    sums: Span[np.float64],
    n_rows: int,
    n_points: int,
) -> None:
    """Add an edge's term to its player's integral, and its subtree's sum to its parent's.

    The sum of a first child starts its parent's ``sums``, overwriting its own ``child_sums``.
    """
    edge, block_rows = workspace.path[level], workspace.block_rows
    delta, integrals = splat(edges.deltas[edge]), _get_integrals(edges, workspace, edge)
    child_integrals = _get_integrals(edges, workspace, edge + (kind == _TERMINAL_PAIR))
    states = offset_pointer(workspace.states, level * block_rows)
    child_states = offset_pointer(states, block_rows)
    table = offset_pointer(workspace.tables, level * TABLE_SIZE * n_points)
    is_terminal = kind <= _TERMINAL_PAIR
    products = offset_pointer(workspace.products, (level - is_terminal) * block_rows * n_points)
    if is_terminal:  # Include the last edge's delta in its ratios.
        ratios = offset_pointer(table, (kind == _TERMINAL_PAIR) * TABLE_SIZE * n_points)
        last_delta = splat(edges.deltas[edge + (kind == _TERMINAL_PAIR)])
        for point in range(0, _GAINS * n_points, LANES):
            store(ratios, point, last_delta * load(ratios, point))
    arguments = (
        states,
        child_states,
        table,
        products,
        child_sums,
        sums,
        delta,
        n_points,
        kind,
        is_first,
    )
    for row in range(0, n_rows, LANES):
        a, b = _ascend_row(row, *arguments), _ascend_row(row + 1, *arguments)
        c, d = _ascend_row(row + 2, *arguments), _ascend_row(row + 3, *arguments)
        store(integrals, row, load(integrals, row) + _sum_lanes(a[0], b[0], c[0], d[0]))
        if kind == _TERMINAL_PAIR:
            terms = _sum_lanes(a[1], b[1], c[1], d[1])
            store(child_integrals, row, load(child_integrals, row) + terms)


@inline
def _get_integrals(edges: EdgeArrays, workspace: ShapWorkspace, edge: int) -> Span[np.float64]:
    player = edges.column_players[edges.columns[edge]]
    return offset_pointer(workspace.integrals, player * workspace.block_rows)


@inline
def _ascend_row(
    row: int,
    states: Span[np.int32],
    child_states: Span[np.int32],
    table: Span[np.float64],
    products: Span[np.float64],
    child_sums: Span[np.float64],
    sums: Span[np.float64],
    delta: Vector,
    n_points: int,
    kind: int,
    is_first: bool,
) -> tuple[Vector, Vector]:
    """Update the row's ``sums``. Return the terms of its integral, and those of a pair's child."""
    row_table = child_table = offset_pointer(table, states[row])
    if kind == _TERMINAL_PAIR:
        child_table = offset_pointer(table, TABLE_SIZE * n_points + child_states[row])
    terms = child_terms = splat(-0.0)  # Unlike 0.0, the compiler may omit adding it.
    for point in range(0, n_points, LANES):
        index, gain_index = row * n_points + point, _GAINS * n_points + point
        if kind == _TERMINAL:
            total = load(products, index) * load(row_table, point)
        elif kind == _TERMINAL_PAIR:
            product = load(products, index) * load(row_table, point)
            total = product * load(child_table, point)
            child_terms = multiply_add(total, load(child_table, gain_index), child_terms)
            total = multiply_add(delta, product, total)
        elif kind == _ZERO_DELTA:
            total = load(child_sums, index)
        else:
            total = multiply_add(delta, load(products, index), load(child_sums, index))
        terms = multiply_add(total, load(row_table, gain_index), terms)
        if not is_first:
            store(sums, index, total + load(sums, index))
        elif kind != _ZERO_DELTA:
            store(sums, index, total)
    return terms, child_terms


@inline
def _sum_lanes(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    """Return the sums of four vectors as one vector."""
    ab, cd = _sum_lane_pairs(a, b), _sum_lane_pairs(c, d)
    near = make_vector(get_lane(ab, 0), get_lane(ab, 1), get_lane(cd, 2), get_lane(cd, 3))
    far = make_vector(get_lane(ab, 2), get_lane(ab, 3), get_lane(cd, 0), get_lane(cd, 1))
    return near + far


@inline
def _sum_lane_pairs(a: Vector, b: Vector) -> Vector:
    near = make_vector(get_lane(a, 0), get_lane(b, 1), get_lane(a, 2), get_lane(b, 3))
    far = make_vector(get_lane(a, 1), get_lane(b, 0), get_lane(a, 3), get_lane(b, 2))
    return near + far


@inline
def _flush_integrals(
    edges: EdgeArrays, workspace: ShapWorkspace, output: int, first_row: int, n_rows: int
) -> None:
    row_size = edges.n_players * edges.n_outputs
    for player in range(edges.n_players):
        integrals = offset_pointer(workspace.integrals, player * workspace.block_rows)
        offset = first_row * row_size + player * edges.n_outputs + output
        values = offset_pointer(workspace.values, offset)
        for row in range(n_rows):
            values[row * row_size] += integrals[row]
            integrals[row] = 0.0
