"""The tables of operator traits agree with the installed torch."""

import pytest
import torch

from thunder_compiler.torch_private import traits

OVERLOADS = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def bare(overload):
    return overload.removeprefix("aten::").partition(".")[0]


def test_every_backward_that_can_reach_a_trace_is_listed():
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key
    found = {
        bare(overload)
        for overload in OVERLOADS
        if bare(overload).endswith("_backward")
        if not is_composite(overload, "CompositeImplicitAutograd")
    }
    assert len(found) > 50
    assert found - traits.BACKWARDS == set()


@pytest.mark.parametrize("table", ["ALLOCATING", "AS_STRIDED", "ASSERTING", "FILLS", "MAY_ALIAS"])
def test_a_table_names_only_real_operators(table):
    assert getattr(traits, table) - set(map(bare, OVERLOADS)) == set()
