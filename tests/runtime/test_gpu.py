"""What only a real GPU shows: streams, threads, and patched models on its matrix instructions.

Numeric tests of other files take the GPU through `place`.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operator_cases import BF16, gradients, layer, needs_gpu
from tensors import assert_equal

from lorawave import ops

pytestmark = needs_gpu
DEVICE = "cuda"


def inputs():
    return {name: x.to(DEVICE) for name, x in layer(128, 200, 136, 16, BF16).items()}


def step(x, **frozen):
    x = x.detach().requires_grad_()
    y = ops.lora_linear(x, **frozen, scaling=2.0, dropout_p=0.1, seed=7)
    return [y.detach(), *gradients(y, {"x": x})]


def test_kernels_wait_their_turn_on_the_current_stream():
    """On any other stream they would read x while this one still sleeps, before it is filled."""
    given, side = inputs(), torch.cuda.Stream()
    expected, x = step(**given), torch.zeros_like(given["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(**given | {"x": x})  # A stream's first allocations may wait for the whole device.
        side.synchronize()
        torch.cuda._sleep(200_000_000)
        x.copy_(given["x"])
        found = step(**given | {"x": x})
    side.synchronize()
    assert_equal(found, expected)


def test_a_kernel_that_starts_early_sees_all_that_the_last_one_wrote():
    """The GPU is held back until the whole chain is queued. Each link reuses freed memory."""
    given = {name: x.to(DEVICE) for name, x in layer(9000, 512, 512, 16, BF16).items()}

    def chain(between):
        x = given["x"]
        for _ in range(40):
            x = ops.lora_linear(**given | {"x": x}, scaling=0.1)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(50_000_000)
    assert_equal(chain(lambda: None), expected)


def test_a_thread_that_has_not_used_the_gpu_can_launch():
    given = inputs()
    expected = step(**given)
    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(step, **given).result(), expected)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_patched_model_in_bfloat16(kind):
    """Heads of 64 and several tiles of tokens, against the same model in float64."""
    from patch_models import base_model, batch, distance, pair, step, with_lora

    sizes = {"d_model": 128, "d_kv": 64, "d_ff": 256}
    if kind == "llama":
        sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256}
        sizes["initializer_range"] = 0.05
    model = with_lora(base_model(kind, **sizes).bfloat16(), r=16)
    plain, patched, report = pair(model.to(DEVICE))
    given = batch(plain, length=200)
    exact = step(copy.deepcopy(plain).double(), given)
    assert distance(step(patched, given), exact) <= 2 * distance(step(plain, given), exact)
    assert all(report.calls.values())
