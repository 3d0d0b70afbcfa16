"""The `_foreach_` operators, which apply another operator's rule across lists of tensors."""

from collections.abc import Callable
from typing import Any

from thunder_compiler.decompositions import (  # noqa: F401 (their rules are reused)
    activations,
    arithmetic,
    creation,
    functions,
    logic,
    reductions,
)
from thunder_compiler.decompositions.table import RULES, Call, expect, rule
from thunder_compiler.ir.builder import Term

_SAME_NAME = """
    abs add ceil clamp_max clamp_min copy cos div erf exp expm1 floor frac lerp log
    log10 log1p log2 mul neg pow reciprocal rsqrt sigmoid sign sin sqrt sub tan
    tanh trunc zero
"""


def _across(single: Callable[..., Term]) -> Callable[..., list[Term]]:
    def apply(b: Call, *arguments: Any) -> list[Term]:
        results = []
        for i, b.out in enumerate(b.outs):
            row = [x[i] if isinstance(x, list | tuple) else x for x in arguments]
            expect(all(x.numel for x in row if isinstance(x, Term)), "a tensor is empty")
            results.append(single(b, *row))
        return results

    return apply


for _name in _SAME_NAME.split():
    rule(f"_foreach_{_name}")(_across(RULES[_name].fn))

rule("_foreach_maximum")(_across(lambda b, x, low: logic.clamp(b, x, low, None)))
rule("_foreach_minimum")(_across(lambda b, x, high: logic.clamp(b, x, None, high)))
rule("_foreach_addcmul.Scalar", "_foreach_addcmul.ScalarList")(_across(arithmetic.addcmul))
rule("_foreach_addcdiv.Scalar", "_foreach_addcdiv.ScalarList")(_across(arithmetic.addcdiv))
rule("_foreach_norm")(_across(lambda b, x, order, *_: reductions.vector_norm(b, x, order, None)))
