"""Tensors for tests whose results are exact."""

import math

import torch


def poisoned(shape, dtype, place):
    """An output that shows every element a kernel fails to write."""
    fill = math.nan if dtype.is_floating_point else 0x55
    shape = (shape,) if isinstance(shape, int) else shape
    return torch.full(shape, fill, dtype=dtype, device=place.device)


def whole(shape, dtype, place, limit=3):
    """Small whole numbers, whose sums and products are exact in any order."""
    shape = (shape,) if isinstance(shape, int) else shape
    return torch.randint(-limit, limit + 1, shape).to(place.device, dtype)


def assert_equal(found, expected, rtol=0.0, atol=0.0):
    """For tensors, or lists or dicts of them, on any device. NaN equals NaN."""
    torch.testing.assert_close(
        found, expected, rtol=rtol, atol=atol, equal_nan=True, check_device=False
    )
