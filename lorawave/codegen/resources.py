"""Reads a GPU kernel's registers and spills from its assembler."""

from __future__ import annotations

import os
import re
import shutil

from lorawave.codegen import jobs
from lorawave.dsl.errors import CompilerError


def reported(assembly: str) -> dict[str, int]:
    """What AMD assembly says in its metadata. Other assembly says nothing."""
    found = {name: int(n) for name, n in re.findall(r"^\s+\.(\w+):\s+(\d+)$", assembly, re.M)}
    if "vgpr_count" not in found:
        return {}
    # LLVM may reserve a stack for scalar registers that it then keeps in a vector register's lanes.
    stack = found["private_segment_fixed_size"] if found["vgpr_spill_count"] else 0
    return {"registers": found["vgpr_count"], "spill_bytes": stack}


def find_ptxas() -> str | None:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("ptxas") or shutil.which("ptxas", path=f"{home}/bin")


def ptxas_log(ptx: bytes, arch: str) -> str | None:
    """What `ptxas -v` says of the code, or None where the CUDA toolkit is not installed."""
    if (ptxas := find_ptxas()) is None:
        return None
    command = [os.path.abspath(ptxas), "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
    failed, log, _ = jobs.run([command], {"kernel.ptx": ptx}, ())
    if failed is not None:
        raise CompilerError(f"{' '.join(command)} failed:\n{log[:2000]}")
    return log


def assembled(ptx: bytes, arch: str) -> dict[str, int]:
    """PTX has no registers until it is assembled, so this needs `ptxas`."""
    log = ptxas_log(ptx, arch) or ""
    patterns = {"registers": r"Used (\d+) registers", "spill_bytes": r"(\d+) bytes spill stores"}
    return {name: int(m[1]) for name, pattern in patterns.items() if (m := re.search(pattern, log))}
