"""The API reference lists every public name, and the examples and links of the docs are valid."""

import inspect
import os
import re
from pathlib import Path
from unittest.mock import patch

import matplotlib.pyplot as plt
import pytest

import mltrainers
from tests.frames import ESTIMATORS, make_frame, make_target

DOCS = Path(__file__).parents[1] / "docs"
PAGES = sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")])
REFERENCE = (DOCS / "api.md").read_text(encoding="utf-8")
# scikit-learn's conventions, which the reference does not repeat.
INHERITED = re.compile(r"[gs]et_(params|metadata_routing|\w+_request)|estimator(_params)?")


def is_described(name):
    return re.search(rf"`{name}[`(=.]", REFERENCE)


def test_every_public_name_is_described():
    assert [name for name in mltrainers.__all__ if not is_described(name)] == []


@pytest.mark.parametrize("name", [*ESTIMATORS, "RandomForestQuantileRegressor"])
def test_every_parameter_default_method_and_attribute_is_described(name):
    X, y = make_frame(100)
    model = getattr(mltrainers, name)().fit(X, make_target(name, y))
    parameters = inspect.signature(type(model)).parameters.values()
    defaults = [f"`{p.name}={p.default!r}`".replace("'", '"') for p in parameters]
    assert [default for default in defaults if default not in REFERENCE] == []
    public = [n for n in dir(model) if not n.startswith("_") and not INHERITED.fullmatch(n)]
    assert [member for member in public if not is_described(member)] == []


def read_examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))


@pytest.mark.parametrize("page", list(filter(read_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    with patch.dict(os.environ), mltrainers.config_context():
        exec(compile(read_examples(page), page, "exec"), {"__name__": "__main__"})
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
