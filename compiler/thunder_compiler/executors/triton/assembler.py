"""Compiles a kernel with Triton, to a cubin that the installed driver loads.

A driver loads the cubins of its own major release of CUDA and of earlier ones. Triton picks its
`ptxas` by the GPU alone: CUDA 13's from sm_100 on in Triton 3.7, and from sm_90 on in Triton 3.9.
Where that is too new for the driver, an older `ptxas` assembles the kernel again.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PACKAGED = {"triton": "backends/nvidia/bin/ptxas", "nvidia": "cuda_nvcc/bin/ptxas"}


def compile_for(source: Any, capability: int, options: dict[str, Any], driver: int | None) -> Any:
    """Calls `triton.compile`. `driver` is what `cuDriverGetVersion` gives, or None for any."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version

    target, usual = GPUTarget("cuda", capability, 32), get_ptxas(capability)
    if driver is None or _major(usual) <= driver // 1000:
        return triton.compile(source, target=target, options=options)
    older = _older_ptxas(driver // 1000, usual.version)
    options = options | {"ptx_version": ptx_get_version(older.version)}
    compiled = triton.compile(source, target=target, options=options)
    compiled.asm["cubin"] = compiled.kernel = _assemble(older, compiled, capability)
    return compiled


def _major(ptxas: Any) -> int:
    return int(ptxas.version.partition(".")[0])


@functools.cache
def _older_ptxas(major: int, too_new: str) -> Any:
    from triton.knobs import NvidiaTool

    for path in _places():
        ptxas = NvidiaTool.from_path(path)
        if ptxas and _major(ptxas) <= major:
            return ptxas
    raise RuntimeError(
        f"Triton assembles with the ptxas of CUDA {too_new}, but the NVIDIA driver is for CUDA "
        f"{major}. Update the driver, or run: pip install nvidia-cuda-nvcc-cu{major}"
    )


def _places() -> Iterator[str]:
    for package, within in _PACKAGED.items():
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            yield os.path.join(folder, within)
    if found := shutil.which("ptxas"):
        yield found


def _assemble(ptxas: Any, compiled: Any, capability: int) -> bytes:
    from triton.backends.nvidia.compiler import sm_arch_from_capability

    command = [ptxas.path, f"--gpu-name={sm_arch_from_capability(capability)}", "-lineinfo"]
    if not compiled.metadata.enable_fp_fusion:
        command.append("--fmad=false")
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        ptx.write_text(compiled.asm["ptx"], encoding="utf-8")
        done = subprocess.run([*command, ptx, "-o", cubin], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                f"the NVIDIA driver needs an older ptxas than Triton's, and that of CUDA "
                f"{ptxas.version} failed: {done.stderr.strip()}. Update the driver."
            )
        return cubin.read_bytes()
