"""The shortcut for columns of words agrees with parsing each label."""

import warnings
from unittest.mock import patch

from hypothesis import example, given, settings
from hypothesis import strategies as st

from mltrainers.encoding import type_inference
from mltrainers.encoding.column_statistics import ColumnStatistics, EncodingOptions
from mltrainers.encoding.readers import CATEGORY, ORDERED, TEXT

FRAGMENTS = ["a", "B", "é", "e\u0301", " ", "\n", "1", ".0", "May", " 3, 2024", "inf", "True", "NA"]
labels = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map("".join)


def infer(counts, kind):
    statistics = ColumnStatistics(kind, sum(counts.values()), 0, dict(counts))
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = type_inference.infer_encoding(["x"], [statistics], EncodingOptions())
        except ValueError as error:
            result = str(error)
    return repr(result), [str(warning.message) for warning in caught]


@settings(max_examples=400)
@example({f"id{index}": 1 for index in range(200)}, TEXT)
@example({f"id{index}": 1 for index in range(200)}, CATEGORY)
@example({f"May {index}": 9 for index in range(30)}, TEXT)
@given(
    st.dictionaries(labels, st.integers(1, 3), min_size=1, max_size=3),
    st.sampled_from([TEXT, CATEGORY, ORDERED]),
)
def test_shortcut_gives_the_same_encoding(counts, kind):
    with patch.object(type_inference, "_are_words", return_value=False):
        expected = infer(counts, kind)
    assert infer(counts, kind) == expected


def test_shortcut_applies_to_names_and_codes():
    assert type_inference._are_words(["k17183", "São Paulo", "marketing", "Nancy"])
