"""The kernels of one region: their source, and the call that allocates and launches."""

import functools
import hashlib
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thunder_compiler.executors.triton import driver, source
from thunder_compiler.executors.triton.operations import TYPES
from thunder_compiler.executors.triton.stages import device_of, plan
from thunder_compiler.executors.triton.tiling import tile
from thunder_compiler.fusion.nests import Nest
from thunder_compiler.fusion.regions import Region
from thunder_compiler.ir import TensorType
from thunder_compiler.torch_private.cuda import current_stream

_ALIGNMENT = 16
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

    source: str
    signature: tuple[str, ...]
    programs: int
    warps: int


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
        self._nests, temporaries = plan(region, gpu.processors)
        made = [*region.outputs, *temporaries]
        self.allocations = [value.tensor for value in made]
        slots = {value: slot for slot, value in enumerate([*region.inputs, *made])}
        self.launches = [
            Launch(_spec(nest, gpu), tuple(slots[value] for value in nest.operands))
            for nest in self._nests
        ]

    def code(self) -> str:
        """A module whose `run` does the same through Triton's own launcher."""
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
        kernels = [
            spec.source[spec.source.rindex("@triton.jit") :].replace("kernel(", f"{name}(", 1)
            for spec, name in names.items()
        ]
        start = f"import torch\n{source.preamble(self._nests)}\nexact = {_OPTIONS}\n"
        return "\n\n".join([start, *kernels, "\n    ".join(lines) + "\n"])

    def allocate(self) -> list[torch.Tensor]:
        empty, device = torch.empty_strided, self.device
        return [empty(t.shape, t.strides, dtype=t.dtype, device=device) for t in self.allocations]


class OnGpu:
    """Runs a program. Wide loads need aligned addresses, so an odd one gets kernels of its own."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._index = program.device.index
        self._context = driver.context(self._index)
        self._tensors = [k for k, value in enumerate(program.inputs) if value.is_tensor]
        self._variants: dict[tuple[int, ...], list[tuple[driver.Function, tuple[int, ...]]]] = {}
        self._load(())

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        words = list(args)
        odd: tuple[int, ...] = ()
        for slot in self._tensors:
            address = words[slot] = args[slot].data_ptr()
            if address % _ALIGNMENT:
                odd += (slot,)
        launches = self._variants.get(odd) or self._load(odd)
        made = self._program.allocate()
        words += [tensor.data_ptr() for tensor in made]
        stream = current_stream(self._index)
        with self._context:
            for function, slots in launches:
                function(stream, *[words[slot] for slot in slots])
        return tuple(made[: self._program.output_count])

    def _load(self, odd: tuple[int, ...]) -> list[tuple[driver.Function, tuple[int, ...]]]:
        launches = []
        for launch in self._program.launches:
            unaligned = tuple(k for k, slot in enumerate(launch.slots) if slot in odd)
            function = _load(launch.kernel, unaligned, self._program.gpu.capability, self._index)
            launches.append((function, launch.slots))
        self._variants[odd] = launches
        return launches


def interpreted(program: Program) -> Callable[..., tuple[torch.Tensor, ...]]:
    from thunder_compiler.executors.triton import interpreter

    kernels = []
    for launch in program.launches:
        namespace = _module(launch.kernel.source)
        interpreter.complete(namespace)
        kernels.append(namespace["kernel"])

    def run(*args: Any) -> tuple[torch.Tensor, ...]:
        made = program.allocate()
        operands = [*args, *made]
        for kernel, launch in zip(kernels, program.launches, strict=True):
            interpreter.launch(kernel, launch.kernel.programs, [operands[k] for k in launch.slots])
        return tuple(made[: program.output_count])

    return run


@functools.lru_cache(maxsize=64)
def compile_kernel(spec: KernelSpec, unaligned: tuple[int, ...], capability: int) -> Any:
    """Triton's compiled kernel. This needs neither a GPU nor a driver."""
    import triton
    from triton.backends.compiler import GPUTarget

    function = _module(spec.source)["kernel"]
    hints = {
        (k,): [["tt.divisibility", _ALIGNMENT]]
        for k, kind in enumerate(spec.signature)
        if kind.startswith("*") and k not in unaligned
    }
    signature = dict(zip(function.arg_names, spec.signature, strict=True))
    return triton.compile(
        triton.compiler.ASTSource(function, signature, attrs=hints),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": spec.warps, "num_stages": 1, **_OPTIONS},
    )


@functools.cache
def _load(
    spec: KernelSpec, unaligned: tuple[int, ...], capability: int, index: int
) -> driver.Function:
    compiled = compile_kernel(spec, unaligned, capability)
    facts = compiled.metadata
    if any(getattr(facts, f"{kind}_scratch_size", 0) for kind in ("global", "profile")):
        raise RuntimeError("Triton wants scratch memory for this kernel, as it does for profiling")
    layout = "".join({"fp64": "d", "i64": "q"}.get(kind, "Q") for kind in spec.signature)
    binary, threads = compiled.asm["cubin"], 32 * facts.num_warps
    return driver.Function(index, binary, facts.name, layout, spec.programs, threads, facts.shared)


def _spec(nest: Nest, gpu: Gpu) -> KernelSpec:
    tiling = tile(nest, gpu.processors)
    signature = tuple(
        f"*{TYPES[value.type.dtype][1]}"
        if isinstance(value.type, TensorType)
        else TYPES[source.parameter_type(value)][1]
        for value in nest.operands
    )
    text = f"{source.preamble([nest])}\n\n{source.kernel_source('kernel', nest, tiling)}"
    return KernelSpec(text, signature, tiling.programs, tiling.warps)


@functools.cache
def _module(text: str) -> dict[str, Any]:
    """Triton reads a kernel's source back through `linecache`."""
    file = f"<triton {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "thunder_kernel"}
    exec(compile(text, file, "exec"), namespace)
    return namespace
