"""The settings under which our estimators are benchmarked."""

from sklearn.base import BaseEstimator

SETTINGS = ("auto", "numba", "onedal", "sklearn")


def check_backend(model: BaseEstimator, setting: str) -> None:
    """Raise unless ``model`` was trained on the backend that ``setting`` should select."""
    expected = "numba" if setting == "auto" else setting
    if model.backend_ != expected:
        raise RuntimeError(
            f"backend={setting!r} trained on {model.backend_}, expected {expected}: "
            f"{model.fallback_reason_}"
        )
