"""Guesses at a model's inputs from its signature and config. The first that runs is used."""

import inspect

import torch

from .tiny import WORDS

LENGTH, PADS = 13, 3


def guesses(model):
    """Functions that each make one unpadded batch of two, those with the most media first."""
    names = set(inspect.signature(model.forward).parameters)
    media = [*_images(model.config, names), *_sounds(model.config, names)]
    if "input_ids" in names:
        yield from (lambda m=m: _with_placeholders(model, _text(model, names), m) for m in media)
        yield from (lambda m=m: _text(model, names) | m for m in media)
        yield lambda: _text(model, names)
        yield lambda: _text(model, names, "bbox", "token_type_ids")
    yield from (lambda m=m: m | _decoder(model, names) for m in media)
    if "past_values" in names:
        length = _setting(model.config, "context_length", 32)
        channels = _setting(model.config, "num_input_channels", 1)
        yield lambda: {"past_values": torch.randn(2, length, channels)}
        yield lambda: {"past_values": torch.randn(2, length)}
    if "inputs_embeds" in names and "input_ids" not in names and not media:
        yield lambda: {"inputs_embeds": torch.randn(2, LENGTH, model.config.hidden_size)}


def padded(inputs, side):
    """The second sequence loses some tokens. None if there is no such mask."""
    if "attention_mask" not in inputs:
        return None
    mask = inputs["attention_mask"].clone()
    mask[1, slice(PADS) if side == "left" else slice(-PADS, None)] = 0
    return inputs | {"attention_mask": mask}


def _setting(config, name, default, *parts):
    holders = [getattr(config, part, None) for part in parts] + [config]
    found = [getattr(holder, name, None) for holder in holders]
    return next((value for value in found if value is not None), default)


def _words(model, length):
    count = _setting(model.config, "vocab_size", WORDS, "text_config")
    return torch.randint(3, min(count, WORDS), (2, length))


def _text(model, names, *extras):
    inputs = {"input_ids": _words(model, LENGTH)} | _decoder(model, names)
    shapes = {"bbox": (2, LENGTH, 4), "token_type_ids": (2, LENGTH)}
    inputs |= {n: torch.zeros(shapes[n], dtype=torch.long) for n in extras if n in names}
    if "attention_mask" in names:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs


def _decoder(model, names):
    return {"decoder_input_ids": _words(model, 7)} if "decoder_input_ids" in names else {}


def _images(config, names):
    def setting(name, default):
        return _setting(config, name, default, "vision_config", "backbone_config")

    size, channels = setting("image_size", 64), setting("num_channels", 3)
    size = (size, size) if isinstance(size, int) else tuple(size)[:2]
    if grids := names & {"image_grid_thw", "grid_thw"}:
        patch, frames = setting("patch_size", 14), setting("temporal_patch_size", 1)
        grid = {grids.pop(): torch.tensor([[1, 4, 4]] * 2)}
        name = "pixel_values" if "pixel_values" in names else "hidden_states"
        if isinstance(patch, int):
            yield grid | {name: torch.randn(32, 3 * frames * patch * patch)}
            yield grid | {name: torch.randn(32, 3, patch, patch)}
    elif "pixel_values" in names and size[0] * size[1] <= 512 * 512:
        sizes = {"image_sizes": torch.tensor([size] * 2)} if "image_sizes" in names else {}
        yield sizes | {"pixel_values": torch.randn(2, channels, *size)}
        yield sizes | {"pixel_values": torch.randn(2, setting("num_frames", 2), channels, *size)}
    elif "pixel_values_videos" in names:
        yield {"pixel_values_videos": torch.randn(2, setting("num_frames", 2), channels, *size)}


def _sounds(config, names):
    def setting(name, default):
        return _setting(config, name, default, "audio_config", "encoder_config")

    if "input_features" in names:
        bins = setting("num_mel_bins", None) or setting("input_dim", None)
        bins = bins or setting("feature_projection_input_dim", 80)
        frames = 2 * min(setting("max_source_positions", 16), 1500)
        masks = [
            name for name in ("feature_attention_mask", "input_features_mask") if name in names
        ]
        for shape in ((2, bins, frames), (2, frames, bins)):
            features = {"input_features": torch.randn(shape)}
            yield features
            if masks:
                yield features | {masks[0]: torch.ones(2, frames, dtype=torch.long)}
    if "input_values" in names:
        yield {"input_values": torch.randn(2, 4000)}
        yield {"input_values": torch.randn(2, 1, 4000)}
        if hasattr(config, "num_mel_bins"):
            yield {"input_values": torch.randn(2, setting("max_length", 32), config.num_mel_bins)}


def _with_placeholders(model, text, media):
    """Puts one special token for each of the medium's features into the middle of the text."""
    sort = "audio" if any(name.startswith("input_") for name in media) else "image"
    with torch.no_grad():
        features = getattr(model.base_model, f"get_{sort}_features")(**media)
    features = getattr(features, "pooler_output", features)
    parts = [features] if isinstance(features, torch.Tensor) else features
    count = sum(part.numel() // part.shape[-1] for part in parts) // 2
    if count > 300:
        raise MemoryError("It has too many features.")
    slots = torch.full((2, count), getattr(model.config, f"{sort}_token_id"))
    ids = torch.cat([text["input_ids"][:, :5], slots, text["input_ids"][:, 5:]], dim=1)
    inputs = text | media | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters and sort == "image":
        inputs["mm_token_type_ids"] = (ids == slots[0, 0]).int()
    return inputs
