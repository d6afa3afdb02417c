import json
from fractions import Fraction

import numpy as np
import pytest

from drmpc._shared.text import columns, json_record, percent, percent_down


@pytest.mark.parametrize(
    ("share", "up", "down"),
    [
        (0.0504, "5.04%", "5.04%"),
        (0.050001, "5.01%", "5%"),
        (1 - 0.95, "5%", "5%"),
        (1 - 0.9, "10%", "10%"),
        (1 / 3, "33.4%", "33.3%"),
        (0.99999, "100%", "99.9%"),
        (1.0, "100%", "100%"),
        (0.0, "0%", "0%"),
        (-1e-17, "0%", "0%"),
        (1.234e-9, "1.24e-07%", "1.23e-07%"),
    ],
)
def test_percentages_have_three_digits(share, up, down):
    assert percent(share) == up
    assert percent_down(share) == down


def test_printed_percentages_enclose_the_share_closely():
    for share in 10.0 ** np.random.default_rng(0).uniform(-12, 0, 500):
        exact = 100 * Fraction(share)
        up = Fraction(percent(share).removesuffix("%"))
        down = Fraction(percent_down(share).removesuffix("%"))
        assert 0.99 * exact <= down <= exact <= up <= 1.01 * exact


def test_labels_are_flush_left_and_figures_flush_right():
    rows = [("name", "kind", "risk", ""), ("a", "b", "1%", "too high")]
    assert columns(rows) == ["name  kind  risk", "a        b    1%  too high"]
    assert columns(rows, labels=2) == ["name  kind  risk", "a     b       1%  too high"]


def test_a_record_is_strict_json():
    record = {"a": np.array([[1.5, np.inf]]), "b": (np.int64(2), np.True_), "c": {"d": np.nan, "e": "f"}}
    text = json.dumps(json_record(record), allow_nan=False)
    assert text == '{"a": [[1.5, null]], "b": [2, true], "c": {"d": null, "e": "f"}}'
    with pytest.raises(TypeError, match="cannot hold a complex"):
        json_record({"a": 1j})
