"""Tree hyperparameters, resolved to counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, log2, sqrt
from numbers import Integral
from typing import Any

from numpy.typing import ArrayLike

from mltrainers.sklearn_private import CRITERION_NAMES
from mltrainers.tree.bootstrap import MAX_ROWS

#: A name, or an instance of a custom subclass of scikit-learn's ``Criterion``, which has no stubs.
type CriterionLike = str | Any

MAX_FEATURES = 2**30 - 1
CLASSIFICATION_CRITERIA = ("gini", "entropy")
REGRESSION_CRITERIA = ("squared_error", "poisson", "absolute_error")


@dataclass(frozen=True, eq=False)
class TreeParams:
    """The parameters of scikit-learn's trees, with fractions and names resolved to counts."""

    criterion: CriterionLike
    max_depth: int | None
    min_samples_split: int
    min_samples_leaf: int
    min_weight_fraction_leaf: float
    max_features: int
    max_leaf_nodes: int | None
    min_impurity_decrease: float
    ccp_alpha: float
    monotonic_cst: ArrayLike | None


def resolve_tree_params(params: Mapping[str, Any], n_rows: int, n_features: int) -> TreeParams:
    """Resolve a forest's validated ``params`` for training data of the given shape."""
    if n_features > MAX_FEATURES:
        raise ValueError(f"A forest takes at most {MAX_FEATURES:,} features; got {n_features:,}.")

    def resolve_count(name: str) -> int:
        value = params[name]
        return min(int(value), MAX_ROWS) if isinstance(value, Integral) else ceil(value * n_rows)

    min_samples_leaf = resolve_count("min_samples_leaf")
    return TreeParams(
        criterion=_resolve_criterion(params["criterion"]),
        max_depth=params["max_depth"] and resolve_count("max_depth"),
        min_samples_split=max(resolve_count("min_samples_split"), 2 * min_samples_leaf),
        min_samples_leaf=min_samples_leaf,
        min_weight_fraction_leaf=float(params["min_weight_fraction_leaf"]),
        max_features=resolve_max_features(params["max_features"], n_features),
        max_leaf_nodes=params["max_leaf_nodes"] and resolve_count("max_leaf_nodes"),
        min_impurity_decrease=float(params["min_impurity_decrease"]),
        ccp_alpha=float(params["ccp_alpha"]),
        monotonic_cst=params["monotonic_cst"],
    )


def _resolve_criterion(criterion: CriterionLike) -> CriterionLike:
    """Replace an instance of one of scikit-learn's own criteria by its name.

    An instance has buffers of a fixed size, which scikit-learn overruns on larger data.
    """
    if isinstance(criterion, str):
        return "entropy" if criterion == "log_loss" else str(criterion)
    return CRITERION_NAMES.get(type(criterion), criterion)


def resolve_max_features(max_features: float | str | None, n_features: int) -> int:
    """Return the number of features that each split considers."""
    if max_features is None:
        return n_features
    if isinstance(max_features, Integral):
        return min(int(max_features), n_features)
    if isinstance(max_features, str):
        return max(1, int(sqrt(n_features) if max_features == "sqrt" else log2(n_features)))
    return max(1, int(max_features * n_features))
