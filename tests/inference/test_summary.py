import sys

import numpy as np
import pandas as pd
import pytest

from mltrainers import LogisticRegression, OLSRegressor
from tests.inference.logistic_data import make_table


def test_long_summary_shows_notes_first_and_abbreviates_categories():
    X, y, _ = make_table()
    X.insert(1, "zip", pd.Categorical([f"z{index % 60:02}" for index in range(500)]))
    summary = OLSRegressor(alpha=1).fit(X, y).summary()
    for text in (summary.as_text(), summary.as_html()):
        assert text.index("Ridge") < text.index("Observations") < text.index("zip[z04]")
        assert text.index("zip[... 55 more]") < text.index("cut[Very Good]")
        assert "zip[z05]" not in text
    assert "zip[z59]" in summary.as_text(abbreviate=False)
    assert "zip[z59]" in summary.as_html(abbreviate=False)
    assert len(summary.to_frame()) == 67


def test_short_summary_shows_notes_last():
    X, y, _ = make_table()
    text = str(OLSRegressor(alpha=1).fit(X, y).summary())
    assert text.index("Ridge") > text.index("carat weight")


def test_logistic_summary_has_odds_ratios_and_escapes_text():
    X, _, y = make_table()
    model = LogisticRegression(alpha=0).fit(X.rename(columns={"a": "<i>"}), y + "<b>")
    row = next(line for line in str(model.summary()).splitlines() if line.startswith("<i>"))
    expected = np.exp([model.coef_[0, 0], *model.conf_int()[1]])
    assert list(map(float, row.split()[-3:])) == pytest.approx(expected, rel=1e-4)
    html = model.summary().as_html()
    assert "yes&lt;b&gt; against no&lt;b&gt;" in html
    assert "<i>" not in html


def test_only_frames_need_pandas(monkeypatch):
    model = OLSRegressor().fit(np.arange(9.0)[:, None], np.arange(9) % 2)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "x0" in str(model.summary())
    with pytest.raises(ImportError, match="Install pandas"):
        model.summary().to_frame()
