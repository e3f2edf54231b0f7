"""A layer is read once for many tokens, and must still follow every change between two of them."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from patch_models import base_model, feed, pair, transformers, with_lora
from torch import nn

import lorawave as lw
from lorawave.integrations import layer_memo, transformers_layers


@pytest.fixture
def models():
    with lw.emulate("interpreter"), torch.no_grad():
        yield pair(with_lora(base_model("llama", num_hidden_layers=1)).eval(), strict=False)[:2]


def assert_alike(scenario, models):
    expected, found = map(scenario, models)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def layer_of(model):
    return model.get_decoder().layers[0]


def doubled(module):
    module.weight = nn.Parameter(2 * module.weight)


def hooked(module):
    module._forward_hooks = type(module._forward_hooks)()
    module.register_forward_hook(lambda _, __, y: -y)


def negated(module):
    members = {"forward": lambda self, x: -nn.Linear.forward(self, x)}
    module.__class__ = type("Negated", (nn.Linear,), members)


CHANGES = {
    "scaled": lambda x: x.mlp.up_proj.scale_layer(3.0),
    "merged": lambda x: x.mlp.up_proj.merge(),
    "disabled": lambda x: x.mlp.up_proj.enable_adapters(False),
    "deactivated": lambda x: x.mlp.up_proj.active_adapters.clear(),
    "weight": lambda x: doubled(x.mlp.up_proj.lora_A.default),
    "data": lambda x: setattr(w := x.input_layernorm.weight, "data", 2 * w),
    "epsilon": lambda x: setattr(x.input_layernorm, "variance_epsilon", 1.0),
    "module": lambda x: setattr(x.mlp, "act_fn", nn.ReLU()),
    "swapped": lambda x: setattr(x, "input_layernorm", type(x.input_layernorm)(x.hidden_size, 1)),
    "hook": lambda x: x.mlp.up_proj.lora_B.default.register_forward_hook(lambda _, __, y: -y),
    "new hooks": lambda x: hooked(x.mlp.up_proj.base_layer),
    "class": lambda x: negated(x.mlp.up_proj.base_layer),
}


@pytest.mark.filterwarnings("ignore:lorawave left")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens(models, change):
    def scenario(model):
        feed(model, cache := transformers.DynamicCache(), 2, 3)
        CHANGES[change](layer_of(model))
        return feed(model, cache, 4)

    assert_alike(scenario, models)


def test_a_tensor_that_is_made_from_weights_is_made_again(models):
    def scenario(model):
        scaling = layer_of(model).mlp.up_proj.scaling["default"] = torch.tensor(1.0)
        feed(model, cache := transformers.DynamicCache(), 3)
        scaling.fill_(5.0)
        return feed(model, cache, 4)

    assert_alike(scenario, models)


def test_an_unchanged_layer_is_not_read_again(models, monkeypatch):
    feed(models[1], cache := transformers.DynamicCache(), 3, 4)
    monkeypatch.delattr(transformers_layers, "Reading")
    feed(models[1], cache, 5)
    assert cache.get_seq_length() == 3


def test_a_layer_that_keeps_changing_is_no_longer_watched(models, monkeypatch):
    def scenario(model):
        cache, found = transformers.DynamicCache(), []
        for token in range(3):
            doubled(layer_of(model).mlp.up_proj.base_layer)
            found += feed(model, cache, token)
            if model is models[1]:
                monkeypatch.setattr(layer_memo, "_Memo", None)
        return found

    assert_alike(scenario, models)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_with_its_own_weights(models, copied):
    def scenario(model):
        feed(model, cache := transformers.DynamicCache(), 3)
        layer_of(other := copied(model)).input_layernorm.weight.mul_(2)
        return feed(other, cache, 4)

    assert_alike(scenario, models)


@pytest.mark.parametrize("gone", ["cache", "model"])
def test_weights_are_kept_only_while_both_model_and_cache_are(gone):
    lw.patch(model := base_model("llama", num_hidden_layers=1))
    with lw.emulate("interpreter"), torch.no_grad():
        feed(model, cache := transformers.DynamicCache(), 3, 4)
    gc.collect()
    weight = weakref.ref(layer_of(model).mlp.up_proj.weight)
    if gone == "cache":
        doubled(layer_of(model).mlp.up_proj)
        del cache
    else:
        del model
    assert weight() is None
