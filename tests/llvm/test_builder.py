"""The builder's loops, branches and masks, with sizes that are known only at run time."""

import ctypes

import pytest
import torch

from thunder_compiler.executors.llvm.builder import Function, Module, broadcast
from thunder_compiler.executors.llvm.jit import libraries


def run(write, element, x, size):
    """Calls `f(x, size)`, whose body `write` builds."""
    module = Module()
    code = Function(module, "f", f"{element}* i64")
    write(code, *code.arguments)
    code.finish()
    library = libraries.load(str(module), ["f"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["f"])(x.data_ptr(), size)
    return x


@pytest.mark.parametrize("size", [0, 1, 8, 13])
@pytest.mark.parametrize(
    ("element", "dtype"), [("float", torch.float32), ("double", torch.float64), ("i8", torch.int8)]
)
def test_a_masked_loop_touches_only_its_elements(element, dtype, size):
    def write(code, x, size):
        with code.loop(0, size, 8) as i:
            mask = i.lane_mask(size, 8)
            (x + i).store((x + i).load(8, mask) * 2, mask)

    expected = torch.arange(1, 17, dtype=dtype)
    expected[:size] *= 2
    assert torch.equal(run(write, element, torch.arange(1, 17, dtype=dtype), size), expected)


def test_a_masked_load_gives_zero_in_the_other_lanes():
    def write(code, x, size):
        x.store(x.load(4, code.index(-1).lane_mask(size, 4)))

    assert run(write, "i32", torch.ones(4, dtype=torch.int32), 2).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("size", [-3, 0, 1, 6])
@pytest.mark.parametrize("at_least_once", [False, True])
def test_values_are_carried_through_loops_and_branches(size, at_least_once):
    def write(code, x, size):
        carried = [code.constant("i64", 3, 7), code.index(0)]
        with code.loop(0, size, 1, carried, at_least_once) as i:
            carried[1] += 1
            with code.when((i % 2).equals(1), carried):
                carried[0] += broadcast(i, 3)
        x.store(carried[0])
        (x + 3).write(carried[1])

    trips = max(size, at_least_once)
    found = run(write, "i64", torch.full((4,), -1), size)
    assert found.tolist() == [7 + sum(range(1, trips, 2))] * 3 + [trips]
