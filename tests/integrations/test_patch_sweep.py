"""Every architecture of transformers is equal when patched, or reported as not fused.

`python -m tests.sweep RESULTS` runs the same, keeps what it finds, and prints the totals.
"""

import pytest

pytest.importorskip("peft")

from sweep.compare import Unbuildable, compare
from sweep.tiny import KINDS

from lorawave import ops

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
    ("forgotten", "case"),
    [
        ("window", "unpadded"),
        pytest.param("key_mask", "padded", marks=pytest.mark.full),
        pytest.param("query_offset", "generation", marks=pytest.mark.full),
    ],
)
def test_the_sweep_can_fail(forgotten, case, monkeypatch):
    def forgetful(*args, attention=ops.attention, **options):
        return attention(*args, **options | {forgotten: 0 if forgotten == "query_offset" else None})

    monkeypatch.setattr(ops, "attention", forgetful)
    with pytest.raises(AssertionError, match=f"^{case}"):
        compare("llama")
