"""Linear restrictions ``matrix @ parameters == values``, from arrays or from text."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from mltrainers.array_types import FloatArray

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_DEPENDENCE_RTOL = 1e-12


class Restrictions(NamedTuple):
    matrix: FloatArray  # (n_restrictions, n_parameters)
    values: FloatArray  # (n_restrictions,)


def make_restrictions(
    hypothesis: str | ArrayLike,
    values: ArrayLike | None,
    names: Sequence[str],
    classes: Sequence[str] = (),
) -> Restrictions:
    """Validate a hypothesis about the parameters ``names``, of which each of ``classes`` has a set.

    A restriction that does not distinguish the classes is repeated for each.
    """
    lines = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if isinstance(lines, list | tuple) and lines and all(isinstance(line, str) for line in lines):
        if values is not None:
            raise ValueError("values applies only to a matrix. In text, write 'name = value'.")
        parsed = [_parse_for_classes(str(line), names, classes) for line in lines]
        hypothesis, values = (np.concatenate(arrays) for arrays in zip(*parsed, strict=True))
    n_sets = max(len(classes), 1)
    restrictions = _validate_arrays(hypothesis, values, sorted({len(names), n_sets * len(names)}))
    return _repeat_for_classes(restrictions, n_sets * len(names) // restrictions.matrix.shape[1])


def _repeat_for_classes(restrictions: Restrictions, n_classes: int) -> Restrictions:
    matrix, values = restrictions
    return Restrictions(linalg.block_diag(*[matrix] * n_classes), np.tile(values, n_classes))


def _parse_for_classes(text: str, names: Sequence[str], classes: Sequence[str]) -> Restrictions:
    qualified = [f"{label}:{name}" for label in classes for name in names]
    matrix, values = _parse_text(text, [*names, *qualified])
    shared, specific = np.hsplit(matrix, [len(names)])
    is_specific = specific.any(axis=1)
    if shared[is_specific].any():
        raise ValueError(f"A restriction of {text!r} mixes names with and without a class.")
    repeated = _repeat_for_classes(
        Restrictions(shared[~is_specific], values[~is_specific]), max(len(classes), 1)
    )
    if not classes:
        return repeated
    return Restrictions(
        np.vstack([repeated.matrix, specific[is_specific]]),
        np.concatenate([repeated.values, values[is_specific]]),
    )


def _validate_arrays(
    hypothesis: object, values: ArrayLike | None, widths: list[int]
) -> Restrictions:
    try:
        matrix = np.atleast_2d(np.asarray(hypothesis, np.float64))
    except (TypeError, ValueError) as error:
        raise ValueError(f"hypothesis must be text or a numeric matrix: {error}") from error
    if matrix.ndim != 2 or not len(matrix) or matrix.shape[1] not in widths:
        raise ValueError(
            f"hypothesis has shape {matrix.shape}; expected a row for each restriction and "
            f"{' or '.join(map(str, widths))} columns, in the order of parameter_names_."
        )
    vector = np.asarray(0.0 if values is None else values, np.float64)
    if vector.shape not in ((), (len(matrix),)):
        raise ValueError(f"values has shape {vector.shape}; expected ({len(matrix)},).")
    if not (np.isfinite(matrix).all() and np.isfinite(vector).all()):
        raise ValueError("The hypothesis contains NaN or infinity.")
    if not matrix.any(axis=1).all():
        raise ValueError("A restriction of the hypothesis involves no parameter.")
    return Restrictions(matrix, np.broadcast_to(vector, len(matrix)))


def drop_redundant(restrictions: Restrictions) -> Restrictions:
    """Return linearly independent restrictions. Contradictory ones raise ``ValueError``."""
    scales = np.abs(restrictions.matrix).max(axis=1)
    matrix, values = restrictions.matrix / scales[:, None], restrictions.values / scales
    upper, order = linalg.qr(matrix[:, matrix.any(axis=0)].T, mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(upper.diagonal()) > _DEPENDENCE_RTOL)
    kept, redundant = order[:rank], order[rank:]
    combinations = linalg.solve_triangular(upper[:rank, :rank], upper[:rank, rank:])
    if np.any(np.abs(values[kept] @ combinations - values[redundant]) > 1e-9 * abs(values).max()):
        raise ValueError("The restrictions of the hypothesis contradict each other.")
    return Restrictions(matrix[kept], values[kept])


def _parse_text(text: str, names: Sequence[str]) -> Restrictions:
    """patsy parses the arithmetic, without evaluating any code."""
    import patsy

    formula, indices = _replace_names(text, names)
    if not indices:
        raise ValueError(f"Cannot parse the hypothesis {text!r}: it names no parameter.")
    variables = [f"v{index}_" for index in indices]
    try:
        with np.errstate(all="ignore"):
            parsed = patsy.DesignInfo(variables).linear_constraint(formula)
    except patsy.PatsyError as error:
        raise ValueError(f"Cannot parse the hypothesis {text!r}: {error.message}.") from None
    matrix = np.zeros((len(parsed.coefs), len(names)))
    matrix[:, indices] = parsed.coefs
    return Restrictions(matrix, parsed.constants.ravel())


def _replace_names(text: str, names: Sequence[str]) -> tuple[str, list[int]]:
    """Replace each name by an identifier, since names may contain any character.

    The longest name matches. A name that is also a number needs backticks.
    """
    present = sorted({name for name in names if name and name in text}, key=len, reverse=True)
    quoted = "|".join(map(re.escape, present)) or "(?!)"
    bare = "|".join(re.escape(name) for name in present if not re.fullmatch(f"-?{_NUMBER}", name))
    pattern = (
        rf"`(?P<quoted>{quoted})`|(?P<bare>{bare or '(?!)'})(?![\w\[])"
        rf"|(?P<number>{_NUMBER})(?!\w)|(?P<unknown>`[^`]*`|\w[\w.:]*(?:\[[^\]]*\])?)"
    )
    indices: set[int] = set()

    def replace(match: re.Match[str]) -> str:
        if match["number"]:
            return match[0] + "0" * match[0].endswith(".")
        if unknown := match["unknown"]:
            similar = get_close_matches(unknown.strip("`"), names)
            advice = f" Similar names: {similar}." if similar else ""
            raise ValueError(f"{unknown!r} in the hypothesis is not in parameter_names_.{advice}")
        if names.count(name := match["quoted"] or match["bare"]) > 1:
            raise ValueError(f"Several parameters are named {name!r}. Pass a matrix instead.")
        indices.add(index := names.index(name))
        return f" v{index}_ "

    return re.sub(pattern, replace, text), sorted(indices)
