# RUN: %python %s | filecheck %s
"""Each GPU target's instructions, in any order. codegen/test_gpu_targets.py checks the numbers."""

import torch
from sample_kernels import gemm

import lorawave as lw


def show(target, dtype=lw.bf16, depth=200):
    """Prints each different instruction once, sorted, so that no check depends on the schedule."""
    a, b = (torch.empty(rows, depth, dtype=dtype, device="meta") for rows in (150, 72))
    kernel = lw.compile(gemm, a, b, torch.empty(150, 72, device="meta"), 1.0, target=target)
    words = {word.strip(";,{") for word in kernel.stages["asm"].split()}
    names = sorted(word for word in words if word[:1].isalpha() and {".", "_"} & set(word))
    print(f"== {target} {dtype} {depth}", *names, sep="\n")


# A producer feeds wgmma by TMA, with descriptors that are built on the device.
# CHECK-LABEL: == sm_90a torch.bfloat16 200
# CHECK: cp.async.bulk.tensor.2d.shared::cluster.global
# CHECK: mbarrier.try_wait.parity
# CHECK-NOT: mma.sync
# CHECK: tensormap.replace
# CHECK: wgmma.mma_async.sync.aligned.m64n{{[0-9]+}}k16.f32.bf16.bf16
show("sm_90a")

# TMA cannot address rows of 70 elements. They take plain loads, and still reach wgmma.
# CHECK-LABEL: == sm_90a torch.float16 70
# CHECK-NOT: cp.async.bulk.tensor.2d.shared
# CHECK: ld.global
# CHECK: wgmma.mma_async.sync.aligned.m64n{{[0-9]+}}k16.f32.f16.f16
show("sm_90a", lw.f16, 70)

# CHECK-LABEL: == sm_80 torch.bfloat16 200
# CHECK-NOT: cp.async.bulk
# CHECK: cp.async.cg.shared.global
# CHECK: ldmatrix.sync.aligned
# CHECK: mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
# CHECK-NOT: wgmma
show("sm_80")

# CHECK-LABEL: == gfx942 torch.bfloat16 200
# CHECK: buffer_load_dwordx4
# CHECK: ds_{{read|load}}
# CHECK: v_mfma_f32_32x32x8_bf16
show("gfx942")

# CHECK-LABEL: == gfx950 torch.bfloat16 200
# CHECK: buffer_load_dwordx4
# CHECK: ds_{{read|load}}
# CHECK: v_mfma_f32_32x32x16_bf16
show("gfx950")

# CHECK-LABEL: == gfx1100 torch.bfloat16 200
# CHECK: buffer_load_b128
# CHECK: ds_load
# CHECK: v_wmma_f32_16x16x16_bf16
show("gfx1100")

# CHECK-LABEL: == gfx1201 torch.bfloat16 200
# CHECK: buffer_load_b128
# CHECK: ds_load
# CHECK: v_wmma_f32_16x16x16_bf16
show("gfx1201")
