"""The reduction of a failing sequence of steps."""

from hypothesis import given, settings
from hypothesis import strategies as st

from verify.contract.model import Step
from verify.trials.explore.shrinking import shrink_steps

STEP_COUNT = 40


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(required_indexes=st.sets(st.integers(0, STEP_COUNT - 1), min_size=1, max_size=3))
def test_shrink_steps_keeps_exactly_required_steps(required_indexes):
    steps = [Step(f"POST /{index}") for index in range(STEP_COUNT)]
    expected = [steps[index] for index in sorted(required_indexes)]
    assert shrink_steps(steps, lambda candidate: all(step in candidate for step in expected)) == expected
