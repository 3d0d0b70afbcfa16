"""Splits `_foreach_` operators into one operation for each tensor, which can be fused."""

from typing import Any

import torch

from thunder_compiler.ir import Op, Value
from thunder_compiler.torch_private.operators import bind

aten = torch.ops.aten
_SYNONYMS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def split(op: Op) -> list[Op]:
    """The operations that stand for this one: itself, unless it is a known foreach operator."""
    if not op.is_aten or op.target.namespace != "aten" or not op.name.startswith("_foreach_"):
        return [op]
    arguments = bind(op.target, op.args, op.kwargs)
    count = max(len(x) for x in arguments.values() if isinstance(x, list | tuple))
    pieces = []
    for i in range(count):
        row = {key: x[i] if isinstance(x, list | tuple) else x for key, x in arguments.items()}
        call = _single(op.name.removeprefix("_foreach_"), row)
        if call is None:
            return [op]
        pieces.append(Op(*call, op.outputs[i] if op.outputs else None, op.origin))
    return pieces


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Value) and x.is_tensor


def _single(name: str, row: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    stem, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    packet = getattr(aten, _SYNONYMS.get(stem, stem) + suffix, None)
    args = tuple(row.values())
    if "out" in row or packet is None:
        return None
    if stem == "norm":
        return aten.linalg_vector_norm.default, args[:2], {"dtype": row.get("dtype")}
    if len(args) == 1 or stem == "copy":
        return packet.default, args, {}
    if stem in ("add", "sub", "mul", "div"):
        return packet.Tensor, args[:2], {"alpha": row["alpha"]} if "alpha" in row else {}
    if stem in ("addcmul", "addcdiv") and not _is_tensor(args[3]):
        return packet.default, args[:3], {"value": args[3]}
    if stem in ("clamp_min", "clamp_max", *_SYNONYMS):
        return packet.Tensor if _is_tensor(args[1]) else packet.default, args, {}
    if stem == "lerp" or name == "pow_":
        return packet.Tensor if _is_tensor(args[-1]) else packet.Scalar, args, {}
    if stem == "pow" and not _is_tensor(args[0]):
        return packet.Scalar, args, {}
    if stem == "pow":
        return packet.Tensor_Tensor if _is_tensor(args[1]) else packet.Tensor_Scalar, args, {}
    return None
