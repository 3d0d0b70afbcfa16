"""A scenario is a generator that takes `jit`. All that it yields must be what eager gives."""

import torch
from torch.utils._pytree import tree_flatten

from thunder_compiler.runtime.jit import jit, record_of


def _snapshot(x):
    return (x.detach().clone(), x.requires_grad) if isinstance(x, torch.Tensor) else (x, None)


def _observe(scenario, jit):
    torch.manual_seed(0)
    return [[_snapshot(x) for x in tree_flatten(step)[0]] for step in scenario(jit)]


def compare(scenario, falls_back=None, tolerance=None):
    """Compiled code must have run, unless a fall back with `falls_back` in its reason is expected."""
    jitted = []

    def tracked(fn, **options):
        jitted.append(jit(fn, **options))
        return jitted[-1]

    expected = _observe(scenario, lambda fn, **_: fn)
    found = _observe(scenario, tracked)
    assert expected and len(found) == len(expected)
    for step, rows in enumerate(zip(found, expected, strict=True)):
        for (ours, needs), (theirs, eager_needs) in zip(*rows, strict=True):
            assert (type(ours), needs) == (type(theirs), eager_needs), f"yield {step}"
            if isinstance(theirs, torch.Tensor | float):
                limit = tolerance or 1e-5
                torch.testing.assert_close(
                    ours,
                    theirs,
                    rtol=limit,
                    atol=limit,
                    equal_nan=True,
                    msg=f"yield {step}: {{}}".format,
                )
            else:
                assert ours == theirs, f"yield {step}"
    records = [record_of(fn) for fn in jitted]
    fallbacks = [f.reason + f.details for record in records for f in record.fallbacks]
    if falls_back:
        assert any(falls_back in reason for reason in fallbacks), fallbacks
    else:
        assert not fallbacks, fallbacks
        assert all(record.hits for record in records), [c.cause for c in records[0].compilations]
    return records


def like_eager(scenario=None, **options):
    """Makes a test of a scenario."""
    if scenario is None:
        return lambda scenario: like_eager(scenario, **options)

    def test():
        compare(scenario, **options)

    return test


def outcome(fn, *args, **kwargs):
    """The result, or the name of the exception's type."""
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)
