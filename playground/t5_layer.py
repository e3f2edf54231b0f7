"""A decoder self-attention layer of t5-small, with LoRA on its projections, through `ops`.

The weights, the bias table and the layer's input are the real model's. This needs transformers
and PEFT, and downloads 240 MB the first time.
"""

import peft
import torch
import transformers

from lorawave import ops

MODEL = "google-t5/t5-small"
SOURCE = "translate English to German: The house is wonderful, and the garden behind it is larger."
SENTENCE = "Das Haus ist wunderbar, und der Garten dahinter ist noch viel größer als wir dachten."


def project(layer, x):
    """One of PEFT's LoRA layers."""
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return ops.lora_linear(x, layer.base_layer.weight, a, b, scaling=layer.scaling["default"])


def self_attention(layer, x):
    q, k, v = (
        project(part, x).unflatten(-1, (layer.n_heads, -1)).transpose(1, 2)
        for part in (layer.q, layer.k, layer.v)
    )
    bias = ops.T5Bias(layer.relative_attention_bias.weight, layer.relative_attention_max_distance)
    heads = ops.attention(q, k, v, bias, causal=True, scale=1.0)  # T5 does not scale its scores.
    return project(layer.o, heads.transpose(1, 2).flatten(2))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.T5ForConditionalGeneration.from_pretrained(MODEL)
    # Random adapters: new ones are zero, and would prove nothing.
    adapters = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=["q", "k", "v", "o"], init_lora_weights=False
    )
    model = peft.inject_adapter_in_model(adapters, model).to(device).eval()
    layer, seen = model.decoder.block[0].layer[0].SelfAttention, []
    layer.register_forward_hook(lambda _, inputs, outputs: seen.extend([inputs[0], outputs[0]]))

    with torch.no_grad():
        model(**tokenizer(SOURCE, text_target=SENTENCE, return_tensors="pt").to(device))
        x, expected = seen
        found = self_attention(layer, x)

    error = (found - expected).abs().max() / expected.abs().max()
    assert torch.allclose(found, expected, atol=1e-4 * expected.abs().max().item())
    print(f"{x.shape[1]} tokens match transformers on {device}, to a relative error of {error:.1e}")
