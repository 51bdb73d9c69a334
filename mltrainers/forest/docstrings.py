"""The numpydoc sections that the forest classes share."""

from inspect import cleandoc

_PARAMETERS = """\
n_estimators : int, default=100
    The number of trees.
max_depth : int, default=None
    The maximum depth of a tree.
min_samples_split : int or float, default=2
    The minimum number of samples in a node that is split; a float is a fraction.
min_weight_fraction_leaf : float, default=0.0
    The minimum fraction of the total sample weight in a leaf.
max_leaf_nodes : int, default=None
    The maximum number of leaves. If set, trees grow best-first.
min_impurity_decrease : float, default=0.0
    The minimum weighted impurity decrease of a split.
bootstrap : bool, default=True
    Whether each tree is grown on rows drawn with replacement.
oob_score : bool or callable, default=False
    Whether to score out-of-bag predictions; or the metric, ``metric(y_true, y_pred)``.
n_jobs : int, default=None
    The number of threads; ``None`` means all usable cores. It never changes a result.
random_state : int, RandomState instance or None, default=None
    With a given backend, a seed gives one forest.
verbose : int, default=0
    Whether to show a progress bar during the fit.
warm_start : bool, default=False
    Whether ``fit`` adds trees to the fitted ones.
ccp_alpha : float, default=0.0
    The parameter of minimal cost-complexity pruning.
max_samples : int or float, default=None
    The size of each bootstrap sample; a float is a fraction of the total sample weight.
monotonic_cst : array-like of shape (n_features,), default=None
    -1, 0 or 1 for each feature: decreasing, unconstrained or increasing.
categorical_features : array-like of bool, int or str, or "from_dtype", default=None
    Further columns to treat as nominal, as a mask, indices or names. Text and unordered
    categories always are. Nominal columns are encoded by target statistics.
handle_unknown : {"warn", "error", "ignore"}, default="warn"
    What to do about a category that was not seen in training. Unless this is ``"error"``, it
    is treated as a missing value.
backend : {"sklearn", "onedal", "numba", "auto"}, default=None
    Overrides :func:`mltrainers.set_config` and ``MLNET_BACKEND``."""
_ATTRIBUTES = """\
estimators_ : list of scikit-learn trees
    Built on first access and not saved. Editing the list changes the forest.
estimators_samples_ : list of ndarray
    The row indices that each tree drew.
feature_importances_ : ndarray of shape (n_features,)
    Each input column's fraction of the total impurity decrease.
oob_score_ : float
    With ``oob_score``, the score on the samples that are out of bag for at least one tree.
n_features_in_, feature_names_in_, n_outputs_
    As in scikit-learn.
encoded_names_, categories_
    The encoded columns, and the categories of each categorical column.
backend_ : {"sklearn", "onedal", "numba"}
    The backend that grew the trees.
fallback_reason_ : str or None
    Why the requested backend was not used."""


def add_forest_docs[C: type](cls: C) -> C:
    """Fill in ``%(parameters)s`` and ``%(attributes)s`` in a class's docstring."""
    if cls.__doc__:  # ``python -OO`` removes it.
        sections = {"parameters": _PARAMETERS, "attributes": _ATTRIBUTES}
        cls.__doc__ = cleandoc(cls.__doc__) % sections
    return cls
