"""Interrupts, threads, nesting and memory."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import thunder_magic as thunder
from support import agree, assert_same
from thunder_compiler.capture.inspection import watched


def _thread_state():
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return modes, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), sys.getprofile()


class _Interrupter:
    """Raises KeyboardInterrupt when the nth function of the compiler starts."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, arg):
        if "thunder_compiler" in frame.f_code.co_filename:
            self.left -= 1
            if not self.left:
                raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_leaves_things_usable():
    weight, before = torch.randn(3, requires_grad=True), _thread_state()

    def f(x):
        return (x * weight.detach()).sin().sum()

    agree(f, lambda: torch.randn(3))
    count, interrupted = 1, True
    while interrupted:
        jitted, interrupter, tracer = thunder.jit(f), _Interrupter(count), sys.gettrace()
        try:
            sys.settrace(interrupter)
            for x in torch.randn(3, 3):
                jitted(x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert _thread_state() == before, count
        hits = thunder.cache_hits(jitted)
        for x in torch.randn(3, 3):
            assert_same(jitted(x), f(x))
        assert thunder.cache_hits(jitted) > hits, count
        count, interrupted = count + 1 + count // 40, not interrupter.left
    assert count > 100


def test_calls_from_several_threads():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    f, barrier = thunder.jit(model), threading.Barrier(4)

    def work(rows):
        barrier.wait()
        with torch.no_grad():
            for i in range(30):
                x = torch.randn(rows + i % 2, 8)
                assert_same(f(x), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 1, 2, 3]))
    assert thunder.cache_hits(f) > 80


def test_jitted_calls_jitted_and_itself():
    inner = thunder.jit(nn.Linear(3, 3).requires_grad_(False))

    @thunder.jit
    def repeat(x, times):
        return x if times == 0 else repeat(inner(x).tanh(), times - 1)

    for x in torch.randn(3, 3):
        assert_same(repeat(x, 2), inner.forward(inner.forward(x).tanh()).tanh())
    assert thunder.cache_hits(repeat) == 2 and thunder.cache_misses(inner) == 0


def test_no_tensor_outlives_its_call():
    seen = []

    def f(x, holder):
        return (x * holder["weight"]).sum()

    jitted = thunder.jit(f)
    gc.disable()
    try:
        for _ in range(3):
            x, weight = torch.randn(3), torch.randn(3, requires_grad=True)
            y = jitted(x, {"weight": weight})
            seen += map(weakref.ref, (x, weight, y))
            del x, weight, y
            assert not any(reference() is not None for reference in seen)
    finally:
        gc.enable()
    assert thunder.cache_hits(jitted) == 2


def test_a_dropped_function_is_freed_with_its_module():
    model = nn.Linear(3, 3)
    f = thunder.jit(model)
    for x in torch.randn(3, 3):
        f(x).sum().backward()
    references = [weakref.ref(thing) for thing in (model, model.weight, thunder.last_traces(f)[-1])]
    del f, model
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_collection_during_a_c_function_is_not_taken_for_its_callback():
    session, rows = mock.Mock(), [()] * (10 * gc.get_threshold()[0])
    gc.callbacks.append(callback := lambda phase, info: None)
    try:
        assert len(watched(session, list, [map(list, rows)], {})) == len(rows)
    finally:
        gc.callbacks.remove(callback)
    assert not session.give_up.called and gc.isenabled()
    watched(session, list, [map(lambda row: row, rows[:1])], {})
    assert session.give_up.called
