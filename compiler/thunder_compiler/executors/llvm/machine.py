"""The processor, and the way from LLVM IR to a function in this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from thunder_compiler.executors.llvm import cache
from thunder_compiler.torch_private import native

_lock = threading.RLock()
_numbers = itertools.count()
_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str  # as in `+avx2,-avx512f`

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    def object_code(self, ir: str) -> bytes:
        with _parsed(ir, self) as module:
            return _target_machine(self).emit_object(module)

    def assembly(self, ir: str) -> str:
        with _parsed(ir, self) as module:
            return _target_machine(self).emit_assembly(module)


@functools.cache
def host() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # the system does not tell; the processor's name implies them
        features = ""
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def cache_bytes() -> int:
    """The size of the last level of cache, or a guess."""
    with contextlib.suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(size.read_text().strip().removesuffix("K")) for size in sizes) << 10
    return 32 << 20


class Library:
    """Machine code, which stays in memory for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name in imports:
            builder.import_symbol(name, _address(name))
        self._tracker = builder.link(_linker(), f"thunder{next(_numbers)}")

    def __getitem__(self, name: str) -> int:
        """The address of an exported function."""
        return self._tracker[name]


def load(
    ir: str, exports: Iterable[str], imports: Iterable[str] = (), machine: Machine | None = None
) -> Library:
    """Compile a module, or fetch it from memory or from the disk.

    It can call the C library, and the `imports`: `torch_parallel_for` and Python's C functions.
    """
    machine = machine or host()
    key = cache.key(llvmlite.__version__, str(llvm.llvm_version_info), repr(machine), ir)
    with _lock:
        library = _loaded.get(key)
        if library is None:
            code = cache.read(key)
            if code is None:
                code = machine.object_code(ir)
                cache.write(key, code)
            library = _loaded[key] = Library(code, exports, imports)
    return library


def _address(name: str) -> Any:
    function = native.parallel_for() if name == "torch_parallel_for" else ctypes.pythonapi[name]
    return ctypes.cast(function, ctypes.c_void_p).value


@contextlib.contextmanager
def _parsed(ir: str, machine: Machine) -> Iterator[Any]:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.triple = machine.triple
        module.data_layout = str(_target_machine(machine).target_data)
        module.verify()  # an error here is an exception; later it would end the process
        yield module


@functools.cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if machine.triple != host().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
