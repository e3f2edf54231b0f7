"""One token after a cache must get what the last token of the whole sequence gets."""

import pytest
import torch
from operator_cases import F32
from test_layer import Parts

from lorawave.dsl.errors import ArgumentError, DerivativeError
from lorawave.ops import layer
from lorawave.reference import layer as twins


def case(device, **settings):
    """The arguments of `decoding_half`, and the result, keys and values that it should give."""
    parts = Parts(F32, (3, 6), 40).attention(**settings).normed()
    given = {name: x.to(device) for name, x in parts.inputs.items()}
    x, heads, output = given["x"], parts.heads(given), parts.output(given)
    y = twins.attention_half(x, heads, output, causal=True)[:, -1:]
    cache = twins.project_heads(x, heads)[1:]
    rooms = [torch.nn.functional.pad(each[:, :, :-1], (0, 0, 0, 4)) for each in cache]
    if heads.cos is not None:
        heads = heads._replace(cos=heads.cos[:, -1:], sin=heads.sin[:, -1:])
    expected = [y, *(torch.nn.functional.pad(each, (0, 0, 0, 3)) for each in cache)]
    return (x[:, -1:], heads, output, *rooms), expected


@pytest.mark.parametrize(
    "settings",
    [
        dict(counts=(6, 2), size=24, turned=10, batch=3),
        pytest.param(dict(counts=(2, 2)), marks=pytest.mark.full),
        pytest.param(dict(turned=0), marks=pytest.mark.full),
    ],
)
def test_a_token_is_turned_stored_and_attends(place, settings):
    arguments, expected = case(place.device, **settings)
    position = torch.tensor(5, device=place.device)
    with torch.no_grad():
        y = layer.decoding_half(*arguments, causal=True, query_offset=position)
    torch.testing.assert_close([y, *arguments[3:]], expected, rtol=1e-4, atol=1e-4)


def test_wrong_calls_are_refused():
    (*rest, values), _ = case("cpu")
    with pytest.raises(DerivativeError, match="no gradient"):
        layer.decoding_half(*rest, values, query_offset=torch.tensor(5))
    with torch.no_grad(), pytest.raises(ArgumentError, match="'values'"):
        layer.decoding_half(*rest, values[:, :, 1:], query_offset=torch.tensor(5))
