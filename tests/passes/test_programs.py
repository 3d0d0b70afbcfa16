"""Generated programs against eager."""

import pytest
from hypothesis import given

from programs import check, programs, seeded


@pytest.mark.parametrize("executor", ["torch", "llvm"])
@seeded(100)
@given(program=programs())
def test_agrees_with_eager(executor, program):
    check(program, [executor])
