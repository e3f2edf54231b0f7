"""A dynamic cache that grows in place must behave as one that is copied for each token."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from patch_models import (
    assert_same_generation,
    base_model,
    batch,
    generated,
    pair,
    transformers,
    with_lora,
)

import lorawave as lw
from lorawave.dispatch.plan import Plan
from lorawave.dsl.errors import ArgumentError
from lorawave.ops import layer as operators

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("error:lorawave left")


@pytest.fixture
def models():
    with lw.emulate("interpreter"), torch.no_grad():
        yield pair(with_lora(base_model("llama", num_hidden_layers=1)))[:2]


def feed(model, cache, *tokens):
    """The logits of these tokens, given one by one."""
    ids = torch.tensor([tokens, tokens[::-1]])
    return torch.cat([model(x, past_key_values=cache).logits for x in ids.split(1, 1)], 1)


def started(model):
    feed(model, cache := transformers.DynamicCache(), 3, 4, 5)
    return cache


def forked(cache, tensor=lambda x: x):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in other.layers:
        layer.keys, layer.values = tensor(layer.keys), tensor(layer.values)
    return other


def cropped(cache):
    (other := forked(cache)).crop(-1)
    return other


def edited(cache):
    other = forked(cache, copy.copy)
    other.layers[0].values.data = 2 * cache.layers[0].values
    return other


def assert_alike(scenario, models):
    expected, found = map(scenario, models)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_new_length_needs_no_plan_and_no_copy(models, monkeypatch, mode):
    with mode():
        cache = started(patched := models[1])
        address = cache.layers[0].keys.data_ptr()
        monkeypatch.delattr(Plan, "__init__")
        feed(patched, cache, 6, 7, 8)
    assert cache.layers[0].keys.data_ptr() == address and cache.get_seq_length() == 6


@pytest.mark.parametrize(
    "branch",
    [
        forked,
        cropped,
        pytest.param(functools.partial(forked, tensor=copy.copy), marks=full),
        pytest.param(edited, marks=full),
        pytest.param(copy.deepcopy, marks=full),
        pytest.param(lambda cache: pickle.loads(pickle.dumps(cache)), marks=full),
    ],
)
def test_caches_that_share_their_start_do_not_disturb_each_other(models, branch):
    def scenario(model):
        other = branch(cache := started(model))
        turns = [(other, 6), (cache, 7), (other, 8), (cache, 9)]
        return [feed(model, *turn) for turn in turns], [x.layers[0].keys for x in (cache, other)]

    assert_alike(scenario, models)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x[:, :, 1:], torch.Tensor.detach])
def test_keys_that_were_kept_are_apart_from_later_ones(models, kept, mode):
    def scenario(model):
        layer = (cache := started(model)).layers[0]
        keys, values = kept(layer.keys), kept(layer.values)
        feed(model, cache, 6)
        keys.neg_()
        layer.values.mul_(2)
        return feed(model, cache, 7), keys, values

    with mode():
        assert_alike(scenario, models)


def test_a_refused_step_leaves_the_cache_to_the_layers_own_code(models, monkeypatch):
    def refuse(*_, **__):
        raise ArgumentError("It is refused.")

    def scenario(model):
        cache = started(model)
        with monkeypatch.context() as patch:
            patch.setattr(operators, "decoding_half", refuse)
            found = feed(model, cache, 6)
        return found, feed(model, cache, 7), cache.layers[0].keys

    with pytest.warns(UserWarning, match="It is refused"):
        assert_alike(scenario, models)


@full
@pytest.mark.parametrize("owner", ["cache", "layer"])
def test_a_replaced_update_is_called(models, owner):
    def scenario(model):
        cache = started(model)
        holder = cache if owner == "cache" else cache.layers[0]
        own = holder.update
        holder.update = functools.wraps(own)(lambda k, v, *rest, **_: own(k, -v, *rest))
        return feed(model, cache, 6, 7)

    assert_alike(scenario, models)


@full
def test_gradients_pass_through_later_tokens(models):
    def scenario(model):
        cache, learning = started(model), [x for x in model.parameters() if x.requires_grad]
        with torch.enable_grad():
            loss = feed(model, cache, 6, 7).square().mean()
        return feed(model, cache, 8), torch.autograd.grad(loss, learning)

    assert_alike(scenario, models)


@full
@pytest.mark.parametrize("side", ["left", None])
@pytest.mark.parametrize("kind", ["llama", "mistral", "t5"])
def test_generation_outgrows_its_room_and_its_window(place, kind, side):
    settings = dict(sliding_window=36) if kind == "mistral" else {}
    plain, patched, _ = pair(with_lora(base_model(kind, **settings)).to(place.device))
    assert_same_generation(plain, patched, inputs := batch(plain, side), tokens=36)
    assert_same_generation(plain, patched, inputs, num_beams=2)
    found, expected = (generated(model, inputs).past_key_values for model in (patched, plain))
    assert found.get_seq_length() == expected.get_seq_length()


@full
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_assisted_generation_takes_tokens_back(place, kind):
    device = place.device
    settings = dict(sliding_window=16) if kind == "mistral" else {}
    plain, patched, _ = pair(with_lora(base_model(kind, **settings)).to(device))
    lw.patch(assistant := base_model(kind, num_hidden_layers=1, **settings).to(device).eval())
    prompt = torch.tensor([[3, 4, 5, 3, 4]], device=device)
    options = dict(input_ids=prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)
    expected = plain.eval().generate(**options)
    for help_ in (dict(assistant_model=assistant), dict(prompt_lookup_num_tokens=2)):
        assert patched.eval().generate(**options, **help_).equal(expected)
