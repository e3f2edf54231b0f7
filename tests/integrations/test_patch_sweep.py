"""Every architecture of transformers is equal when patched, or reported as not fused.

`python -m tests.sweep RESULTS` runs the same, keeps what it finds, and prints the totals.
"""

import pytest
import torch

pytest.importorskip("peft")

from operator_cases import full
from sweep.compare import Unbuildable, compare
from sweep.tiny import KINDS

from lorawave import ops
from lorawave.ops import layer

# With the comparison or the input that each is here for.
SAMPLE = {
    "gemma4_text": "last logits",  # Shared keys and values let it drop queries.
    "minimax_m3_vl_text": "padded",  # A sparse mask, by the implementation's name.
    "granite_speech": "input_features",  # A query that broadcasts over the batch.
    "vit": "pixel_values",
}


@pytest.mark.parametrize("kind", [kind for kind in SAMPLE if kind in KINDS])
def test_sample(kind):
    result = compare(kind)
    assert result["fused"] and not result["unreached"]
    assert SAMPLE[kind] in result["compared"] + result["inputs"]


@pytest.mark.full
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in SAMPLE])
def test_architecture(kind):
    try:
        compare(kind)
    except Unbuildable as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("owner", "name", "forgotten", "case"),
    [
        (ops, "attention", dict(window=None), "unpadded"),
        full(ops, "attention", dict(key_mask=None), "padded"),
        full(ops, "attention", dict(query_offset=0), "static cache"),
        full(layer, "decoding_half", dict(query_offset=torch.tensor(0)), "generation"),
    ],
)
def test_the_sweep_can_fail(owner, name, forgotten, case, monkeypatch):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: right(*args, **options | forgotten))
    with pytest.raises(AssertionError, match=f"^{case}"):
        compare("llama")
