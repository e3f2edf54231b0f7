"""Saved kernels run in IREE's own Python runtime, at other sizes than they were compiled for."""

import math

import pytest
import stock_runtime
import torch
from operator_cases import F16, full
from sample_kernels import attention, gemm
from tensors import assert_equal

import lorawave as lw
from lorawave import ops, reference

targets = pytest.mark.parametrize("target", [full("cpu"), "sm_80", "sm_90a"])


def results(kernel, calls, target, folder):
    """The kernel is compiled for the first call."""
    driver, path = stock_runtime.driver_of(target), folder / "kernel.vmfb"
    lw.compile(kernel, *calls[0], target=target).save(path)
    return stock_runtime.run(path, kernel.__name__, calls, driver)


@targets
def test_gemm(target, tmp_path):
    """Rows of 70 elements are not aligned, so they take the file's general variant."""

    def call(m, n, k):
        a, b = (torch.randint(-3, 4, (rows, k)).to(F16) for rows in (m, n))
        return a, b, torch.full((m, n), math.nan), 0.5

    calls = [call(256, 256, 128), call(300, 136, 200), call(129, 67, 70), call(1, 1, 1)]
    found = results(gemm, calls, target, tmp_path)
    assert_equal(found, [[a.float() @ b.float().T * 0.5] for a, b, *_ in calls])


@targets
def test_attention_with_a_relative_bias(target, tmp_path):
    def call(length):
        q, k, v = torch.randn(3, 2, length, 64).to(F16)
        return q, k, v, torch.randn(2, 32), torch.full_like(v, math.nan)

    def twin(q, k, v, table):
        return reference.attention(q[None], k[None], v[None], ops.RelativeBias(table), causal=True)

    calls = [call(length) for length in (256, 1000, 129, 1)]
    for (*given, _), (found,) in zip(calls, results(attention, calls, target, tmp_path)):
        exact = twin(*(x.double() for x in given))[0]
        allowed = 2 * (twin(*given)[0] - exact).abs().max() + 2**-11 * exact.abs().max()
        assert (found - exact).abs().max() <= allowed
