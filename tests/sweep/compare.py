"""One architecture, patched beside unpatched. What the unpatched model cannot do is left out."""

import contextlib
import copy
import inspect
import warnings
from unittest import mock

import peft
import torch
import transformers
from peft.tuners.lora import LoraLayer
from torch import nn

import lorawave as lw

from . import inputs as guessing
from . import tiny

TOLERANCE = 1e-4


class Unbuildable(Exception):
    """No guess at a config and inputs ran unpatched."""


class Inaccurate(AssertionError):
    """The patched model's results are not the unpatched one's."""


@contextlib.contextmanager
def _quiet_and_offline():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    try:
        with offline, warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def prepared(kind, seed=0):
    """A model and a batch that it takes."""
    if not (classes := tiny.classes(kind)):
        raise Unbuildable("no model class: it is a part of another architecture")
    errors = []
    for make_config in tiny.configs(kind):
        for cls in classes:
            try:
                model = tiny.built(cls, make_config(), seed)
                guesses = [*guessing.guesses(model)]
            except Exception as error:
                errors.append(f"cannot be built: {error!r}")
                continue
            failures = []
            for guess in guesses:
                try:
                    _step(model, inputs := guess())
                    return model, inputs
                except Exception as error:
                    failures.append(repr(error))
            errors.append("cannot be run: " + (failures[-1] if failures else "no inputs are known"))
    raise Unbuildable(next((e for e in errors if "be run" in e), errors[0])[:200])


def compare(kind):
    """Asserts that the two agree, and that the report is true. Gives what was compared.

    Rounding can flip a ReLU or a choice of the top k. A fault, unlike that, shows with any weights.
    """
    try:
        return _compare(kind, seed=0)
    except Inaccurate as error:
        return _compare(kind, seed=1) | {"first try": str(error)}


def _compare(kind, seed):
    with _quiet_and_offline(), lw.emulate("interpreter"):
        plain, inputs = prepared(kind, seed)
        _add_adapters(plain, inputs)
        patched = _copy(plain)
        report = lw.patch(patched)
        adapters = [n for n, m in plain.named_modules() if isinstance(m, LoraLayer)]
        ran, compared = set(), []
        for name in report.calls:
            plain.get_submodule(name).register_forward_hook(lambda *_, name=name: ran.add(name))
        for name, run, given in _cases(plain, inputs):
            reached = set(ran)
            try:
                expected = run(plain, given)
            except Exception:
                ran.intersection_update(reached)
                continue
            found = run(patched, given)
            if max(_errors(found, expected).values()) > TOLERANCE:
                _assert_as_accurate(found, expected, _exact(run, plain, given), name)
            compared.append(name)
            if not any(calls for name, calls in report.calls.items() if name not in adapters):
                break  # No attention is fused, and LoRA knows nothing of padding or caches.
    assert "unpadded" in compared
    idle = [name for name in report.fused if name in ran and not report.calls[name]]
    assert not idle, f"These are reported as fused, but ran their own code: {idle}"
    return {
        "compared": compared,
        "inputs": sorted(inputs),
        "fused": sum(name in ran and name not in adapters for name in report.fused),
        "unreached": sum(name not in ran and name not in adapters for name in report.fused),
        "reasons": sorted(set(report.unfused.values())),
        "experts": {
            "calls": sum(report.experts.calls.values()),
            "reasons": sorted(set(report.experts.unfused.values())),
        },
    }


def _copy(model):
    """Some models keep results of their last call. LeViT drops them when told to train."""
    model.train().eval()
    held = [x for module in model.modules() for x in _floats(vars(module)) if not x.is_leaf]
    return copy.deepcopy(model, {id(x): x.detach() for x in held})


def _add_adapters(model, inputs):
    """To the first linear layer, unless the model then fails by itself."""
    linears = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    targets = linears[:1]
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    trial = _copy(model)
    with contextlib.suppress(Exception):
        _step(peft.inject_adapter_in_model(settings, trial).eval(), inputs)
        peft.inject_adapter_in_model(settings, model).eval()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())


def _cases(model, inputs):
    yield "unpadded", _step, inputs
    right, left = (guessing.padded(inputs, side) for side in ("right", "left"))
    if right:
        yield "padded", _step, right
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        yield "last logits", _last_logits, inputs
    if model.can_generate():
        yield "generation", _generate, inputs
        if left:
            yield "padded generation", _generate, left
            yield "static cache", _generate_statically, left


def _step(model, inputs):
    """The loss is a random probe of the first output, so that every position counts."""
    model.zero_grad()
    torch.manual_seed(0)
    outputs = model(**copy.deepcopy(inputs))
    first = next(_floats(outputs))
    probe = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    first = first.nan_to_num(nan=torch.nan, neginf=0.0).clamp(min=-1e4)  # Forbidden tokens.
    loss = (first * probe).mean()
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    if not all(x.isfinite().all() for x in (first, *found.values())):
        raise FloatingPointError("Its results are not finite.")
    return {"output": first.detach(), **found}


def _floats(value):
    if isinstance(value, torch.Tensor):
        if value.requires_grad and value.dim():
            yield value
    elif isinstance(value, (dict, tuple, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _floats(part)


@torch.no_grad()
def _last_logits(model, inputs):
    torch.manual_seed(0)
    return {"output": model(**copy.deepcopy(inputs), logits_to_keep=4).logits.clamp(min=-1e4)}


def _generate(model, inputs, **options):
    torch.manual_seed(0)
    prompt = {name: x.clone() for name, x in inputs.items() if name != "decoder_input_ids"}
    options |= dict(max_new_tokens=2, min_new_tokens=2, do_sample=False, num_beams=1)
    options |= dict(return_dict_in_generate=True, output_logits=True, disable_compile=True)
    if "decoder_input_ids" in inputs:
        options["decoder_start_token_id"] = 2
    logits = torch.stack(model.generate(**prompt, **options, use_cache=True).logits)
    if logits.isnan().any():
        raise FloatingPointError("Its results are not finite.")
    return {"output": logits.clamp(min=-1e4)}


def _generate_statically(model, inputs):
    return _generate(model, inputs, cache_implementation="static")


def _errors(found, expected):
    """Each tensor's, relative to its size, or for a small gradient to 1% of the largest."""
    assert found.keys() == expected.keys()
    sizes = {name: x.norm().item() for name, x in expected.items()}
    floor = 1e-2 * max([size for name, size in sizes.items() if name != "output"], default=0)
    sizes = {name: max(x, 1e-30 if name == "output" else floor) for name, x in sizes.items()}
    errors = {name: (found[name] - expected[name]).norm() / sizes[name] for name in sizes}
    return {name: error.nan_to_num(nan=torch.inf).item() for name, error in errors.items()}


def _exact(run, model, inputs):
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    with contextlib.suppress(RuntimeError):  # Not every model runs in float64.
        return run(_copy(model).double(), wide)


def _assert_as_accurate(found, expected, exact, case):
    """Where rounding is amplified, the error against float64 is at most twice the unpatched one."""
    ours, theirs = (_errors(results, exact or expected) for results in (found, expected))
    name, allowed = max(ours, key=ours.get), max(TOLERANCE, 2 * max(theirs.values()))
    if ours[name] > allowed:
        raise Inaccurate(f"{case}: {name} is off by {ours[name]:.1e}, not {allowed:.1e}")
