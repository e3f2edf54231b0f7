"""Compares a function and its gradients with torch's in float64. Each script here ends with this.

python playground/derived/softmax.py           # on the GPU if there is one
python playground/derived/softmax.py gfx942    # on an emulated target
"""

import contextlib
import sys

import torch

import lorawave as lw


def results(function, inputs, dtype, rounded):
    """The output, then each float's gradient. All see the same values, whatever their dtype."""
    floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in inputs]
    inputs = [x.to(rounded).to(dtype).requires_grad_() if f else x for x, f in zip(inputs, floats)]
    out = function(*inputs)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(rounded).to(out)
    return [out, *torch.autograd.grad(out, [x for x, f in zip(inputs, floats) if f], grad)]


def compare(function, twin, inputs, dtype, device):
    """Each error may be twice that of torch at the same precision, plus a last rounding."""
    inputs = [x.detach().to(device) if isinstance(x, torch.Tensor) else x for x in inputs]
    found, plain = (
        results(f, [x.clone() if torch.is_tensor(x) else x for x in inputs], dtype, dtype)
        for f in (function, twin)
    )
    floor = 2.0**-20 if dtype == lw.f32 else torch.finfo(dtype).eps / 2
    for n, exact in enumerate(results(twin, inputs, torch.float64, dtype)):
        error, usual = ((x[n] - exact).abs().max() for x in (found, plain))
        assert error <= 2 * usual + floor * exact.abs().max(), (n, error.item(), usual.item())


def check(function, twin, inputs):
    target = sys.argv[1] if len(sys.argv) > 1 else None
    device, dtype = (
        ("cuda", lw.bf16) if torch.cuda.is_available() and not target else ("cpu", lw.f32)
    )
    with lw.emulate(target) if target else contextlib.nullcontext():
        compare(function, twin, inputs, dtype, device)
    print(f"{function.__name__} and its gradients match torch on {target or device}")
