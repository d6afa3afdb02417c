"""A slice of the benchmark of random designs."""

import pytest

from benchmarks.adapters.random_designs import STEPS, check


@pytest.mark.parametrize("seed", range(10))
def test_a_design_behaves_as_itself_or_its_conversion_is_refused(seed):
    result = check(seed)
    assert result.steps == STEPS
    assert result.adapter == "same"
    assert result.conversion != "DIFFERENT"
