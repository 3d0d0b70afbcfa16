"""Generates GEMM, convolution and attention, where that is faster than torch's libraries."""

from thunder_compiler.executors.llvm.library.linalg.lowering import lower
from thunder_compiler.executors.llvm.library.linalg.rules import is_product, why_not

__all__ = ["is_product", "lower", "why_not"]
