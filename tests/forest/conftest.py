_OTHER_ESTIMATORS = ("ExtraTrees", "RandomTreesEmbedding")


def pytest_collection_modifyitems(config, items):
    """Deselect the cases of scikit-learn's forest suite that run none of our estimators."""
    selected, deselected = [], []
    for item in items:
        is_foreign = any(name in item.name for name in _OTHER_ESTIMATORS)
        is_in_suite = item.nodeid.partition("::")[0].endswith("forest/test_sklearn_suite.py")
        (deselected if is_in_suite and is_foreign else selected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected
