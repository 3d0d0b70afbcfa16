"""Generated programs against eager. THUNDER_MAGIC_EXAMPLES=5000 gives a long run."""

import os

import pytest
from hypothesis import HealthCheck, given, settings

from programs import check, programs

EXAMPLES = int(os.environ.get("THUNDER_MAGIC_EXAMPLES", "100"))


@pytest.mark.parametrize("executor", ["torch", "llvm"])
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(program=programs())
def test_agrees_with_eager(executor, program):
    check(program, [executor])
