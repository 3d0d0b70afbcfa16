"""The kernels of one region: their source, their compilation, and the order of their launches."""

import functools
import hashlib
import linecache
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_compiler.executors.triton import assembler, driver, multi_tensor, source
from thunder_compiler.executors.triton.operations import TYPES
from thunder_compiler.executors.triton.packing import Pack, pack
from thunder_compiler.executors.triton.stages import device_of, plan
from thunder_compiler.fusion.regions import Region
from thunder_compiler.ir import TensorType, effects

ALIGNMENT = 16
# Eager rounds each product, and keeps subnormal numbers.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
# `debug` keeps `tl.device_assert`. It would also assert on integers that wrap, as eager's do.
_OPTIONS |= {"debug": True, "sanitize_overflow": False}


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    processors: int


@dataclass(frozen=True)
class KernelSpec:
    """All that tells one kernel from another. Equal ones are compiled once."""

    preamble: str
    functions: str  # the last is `kernel`
    signature: tuple[str, ...]
    programs: int
    warps: int

    @property
    def source(self) -> str:
        return f"{self.preamble}\n\n{self.functions}"


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    slots: tuple[int, ...]  # where its arguments are among the inputs, outputs and temporaries


class Program:
    def __init__(self, region: Region, describe: Callable[[torch.device], Gpu]) -> None:
        self.device = device_of(region)
        self.gpu = gpu = describe(self.device)
        self.inputs = region.inputs
        self.output_count = len(region.outputs)
        nests, temporaries = plan(region, gpu.processors)
        made = [*region.outputs, *temporaries]
        self.allocations = [value.tensor for value in made]
        slots = {value: slot for slot, value in enumerate([*region.inputs, *made])}
        overwritten = {region.memory(x) for op in region.ops for x in effects.written(op)}
        self._packs = list(pack(nests, gpu.processors, region.memory, overwritten))
        self.launches = [
            Launch(_spec(each), tuple(slots[value] for value in each.operands))
            for each in self._packs
        ]

    def code(self) -> str:
        """Returns a module whose `run` does the same through Triton's own launcher."""
        names = {spec: f"kernel{k}" for k, spec in enumerate({x.kernel: 0 for x in self.launches})}
        variables = [f"in{k}" for k in range(len(self.inputs))]
        lines = [f"def run({', '.join(variables)}):"]
        for k, type in enumerate(self.allocations):
            variables.append(f"out{k}" if k < self.output_count else f"scratch{k}")
            layout = f"{list(type.shape)}, {list(type.strides)}, dtype={type.dtype}"
            lines.append(f'{variables[-1]} = torch.empty_strided({layout}, device="{self.device}")')
        for launch in self.launches:
            spec, args = launch.kernel, ", ".join(variables[slot] for slot in launch.slots)
            lines.append(
                f"{names[spec]}[({spec.programs},)]({args}, num_warps={spec.warps}, **exact)"
            )
        lines.append(f"return [{', '.join(f'out{k}' for k in range(self.output_count))}]")
        kernels = [re.sub(r"\bkernel(?=\(|_part)", name, x.functions) for x, name in names.items()]
        start = f"import torch\n{_preamble(self._packs)}\nexact = {_OPTIONS}\n"
        return "\n\n".join([start, *kernels, "\n    ".join(lines) + "\n"])


def interpreted(program: Program) -> Callable[..., tuple[torch.Tensor, ...]]:
    from thunder_compiler.executors.triton import interpreter

    kernels = []
    for launch in program.launches:
        namespace = _module(launch.kernel.source)
        interpreter.complete(namespace)
        kernels.append(namespace["kernel"])

    def run(*args: Any) -> tuple[torch.Tensor, ...]:
        made = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=program.device)
            for x in program.allocations
        ]
        operands = [*args, *made]
        for kernel, launch in zip(kernels, program.launches, strict=True):
            interpreter.launch(kernel, launch.kernel.programs, [operands[k] for k in launch.slots])
        return tuple(made[: program.output_count])

    return run


@functools.lru_cache(maxsize=64)
def compile_kernel(
    spec: KernelSpec, unaligned: tuple[int, ...], capability: int, driver_version: int | None = None
) -> Any:
    """Compiles a kernel with Triton. This needs neither a GPU nor a driver."""
    import triton

    function = _module(spec.source)["kernel"]
    hints = {
        (k,): [["tt.divisibility", ALIGNMENT]]
        for k, kind in enumerate(spec.signature)
        if kind.startswith("*") and k not in unaligned
    }
    signature = dict(zip(function.arg_names, spec.signature, strict=True))
    given = triton.compiler.ASTSource(function, signature, attrs=hints)
    options = {"num_warps": spec.warps, "num_stages": 1, **_OPTIONS}
    return assembler.compile_for(given, capability, options, driver_version)


@functools.cache
def load(
    spec: KernelSpec, unaligned: tuple[int, ...], capability: int, index: int
) -> Callable[..., None]:
    """Returns the function that launches the kernel on one device."""
    compiled = compile_kernel(spec, unaligned, capability, driver.version())
    facts = compiled.metadata
    if any(getattr(facts, f"{kind}_scratch_size", 0) for kind in ("global", "profile")):
        raise RuntimeError("Triton wants scratch memory for this kernel, as it does for profiling")
    layout = "".join({"fp64": "d", "i64": "q"}.get(kind, "Q") for kind in spec.signature)
    binary, threads = compiled.asm["cubin"], 32 * facts.num_warps
    return driver.load(index, binary, facts.name, layout, spec.programs, threads, facts.shared)


def _spec(pack: Pack) -> KernelSpec:
    signature = tuple(
        f"*{TYPES[value.type.dtype][1]}"
        if isinstance(value.type, TensorType)
        else TYPES[source.parameter_type(value)][1]
        for value in pack.operands
    )
    first, *others = pack.members
    if others:
        text = multi_tensor.kernel_source("kernel", pack.members, list(pack.operands))
    else:
        text = source.kernel_source("kernel", first.nest, first.tiling)
    return KernelSpec(_preamble([pack]), text, signature, pack.programs, pack.warps)


def _preamble(packs: Sequence[Pack]) -> str:
    text = source.preamble([member.nest for each in packs for member in each.members])
    return f"{text}\n{multi_tensor.HELPER}" if any(x.shares_bodies for x in packs) else text


@functools.cache
def _module(text: str) -> dict[str, Any]:
    """Executes the source, and puts it into `linecache`, from which Triton reads it back."""
    file = f"<triton {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "thunder_kernel"}
    exec(compile(text, file, "exec"), namespace)
    return namespace
