"""Runs a scenario with and without the compiler, and compares all that it yields."""

import copy
import functools

import torch

import thunder_magic as thunder
from support import assert_same


def _frozen(seen):
    if isinstance(seen, torch.Tensor):
        return seen.detach().clone().requires_grad_(seen.requires_grad)
    if type(seen) in (tuple, list):
        return type(seen)(map(_frozen, seen))
    if type(seen) is dict:
        return {key: _frozen(item) for key, item in seen.items()}
    return copy.deepcopy(seen)


def scenario(*, hits=None, misses=None, falls_back=None, after=None, **tolerances):
    """Makes a test of a generator that takes `jit`.

    What it jits must never fall back and must serve some call, unless `falls_back` gives a piece
    of the expected reason. `hits` and `misses` are the exact numbers in all. `after` is given the
    list of jitted functions.
    """

    def decorate(generate):
        def test():
            made = []

            def jit(fn, **options):
                made.append(thunder.jit(fn, **options))
                return made[-1]

            runs = []
            for compiler in (jit, lambda fn, **options: fn):
                torch.manual_seed(0)
                runs.append([_frozen(seen) for seen in generate(compiler)])
            assert runs[1]
            assert_same(*runs, **tolerances)
            report = "\n".join(map(thunder.explain, made))
            if falls_back is None:
                assert "Ran eagerly" not in report, report
                assert all(map(thunder.cache_hits, made)), report
            else:
                assert falls_back in report, report
            assert hits in (None, sum(map(thunder.cache_hits, made))), report
            assert misses in (None, sum(map(thunder.cache_misses, made))), report
            if after:
                after(made)

        functools.update_wrapper(test, generate)
        del test.__wrapped__  # pytest would take `jit` for a fixture
        return test

    return decorate


def outcome(fn, *args, **kwargs):
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)


def outcome_by_type(fn, *args, **kwargs):
    """Like `outcome`, without the message, which may name a node of autograd's graph."""
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
