"""The values that a saved model must reproduce, beyond its predictions."""

import copy

import numpy as np

_FITTED_ATTRIBUTES = (
    *("coef_", "intercept_", "standard_errors_", "t_values_", "p_values_", "r_squared_"),
    *("adjusted_r_squared_", "f_value_", "f_p_value_", "residual_std_", "log_likelihood_"),
    *("aic_", "bic_", "df_model_", "df_resid_", "rank_", "n_samples_seen_", "n_iter_"),
    *("feature_importances_", "oob_score_", "oob_prediction_", "oob_decision_function_"),
    *("within_r_squared_", "n_clusters_", "max_lags_", "pseudo_r_squared_", "llr_"),
    *("estimators_samples_", "n_shares_", "n_outputs_", "n_features_in_"),
)
_TEXT_ATTRIBUTES = ("backend_", "classes_", "feature_names_in_", "encoded_names_")
_NODE_FIELDS = (
    *("children_left", "children_right", "feature", "threshold", "missing_go_to_left"),
    *("impurity", "n_node_samples", "weighted_n_node_samples", "value"),
)


def collect_attributes(model, X):
    """Return the model's public state as a dict of arrays, which `np.savez` can store."""
    values = {name: getattr(model, name, None) for name in _FITTED_ATTRIBUTES}
    values |= {
        name: np.asarray(getattr(model, name), str)
        for name in _TEXT_ATTRIBUTES
        if hasattr(model, name)
    }
    values["categories_"] = repr(model.categories_)
    if hasattr(model, "apply"):
        forest = model.to_sklearn()
        trees = [tree.tree_ for tree in getattr(forest, "steps", [("", forest)])[-1][1].estimators_]
        values |= {
            field: np.concatenate([getattr(tree, field) for tree in trees])
            for field in _NODE_FIELDS
        }
        values["apply"] = model.apply(X)
    if hasattr(model, "fixed_effects_"):
        effects = model.fixed_effects_.values()
        values["fixed_effects_"] = [value for column in effects for value in column.values()]
        values["conf_int"] = model.conf_int()
    elif hasattr(model, "predict_interval"):
        values["conf_int"] = model.conf_int()
        values["predict_interval"] = model.predict_interval(X)
        can_continue = getattr(model, "cov_type", None) not in ("cluster", "HAC")
        if can_continue and model.coef_.shape[-1] < model.n_samples_seen_:
            values["partial_fit"] = copy.deepcopy(model).partial_fit(X, model.predict(X) + 1).coef_
    return {name: np.asarray(value) for name, value in values.items() if value is not None}
