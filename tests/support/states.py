"""Hidden states from a real engine, against `transformers`."""

import asyncio

import numpy as np
import torch

from tests.support.engines import assert_exact, random_query
from tokentree.query import Tap, TreeQuery


def with_taps(query, *layers, has_forks=True):
    taps = [Tap(fork.path, layer) for fork in query.forks[:4] for layer in layers]
    return TreeQuery(query.forks if has_forks else (), taps)


@torch.no_grad()
def find_state(module, tokens, layer):
    outputs = []
    [layers, *_] = [own for name, own in module.named_modules() if _is_text_layers(name)]
    with layers[layer - 1].register_forward_hook(lambda *call: outputs.append(call[-1])):
        module(torch.tensor([tokens], device=module.device), use_cache=False)
    [output] = outputs
    state = (output[0] if isinstance(output, tuple) else output)[0, -1].float().cpu().numpy()
    return state / np.sqrt(np.mean(state**2))


def assert_states_exact(scores, model, context, query, tolerance=1e-4):
    expected = [find_state(model.module, [*context, *tap.path], tap.layer) for tap in query.taps]
    np.testing.assert_allclose(scores.states, expected, rtol=1e-3, atol=tolerance)
    if query.forks:
        assert_exact(scores, model, context, query, tolerance)
    else:
        assert not len(scores.logprobs)


async def assert_reads_states(engine, model, context, tolerance):
    """Alone and so stopping early, beside the scores, and in one step with each other."""
    query = random_query(len(context), 6, 5)
    shallow, whole = with_taps(query, 1, has_forks=False), with_taps(query, 1, 2)
    for queries in ([shallow], [whole], [shallow, whole]):
        batch = await asyncio.gather(*(engine.scorer.score(context, own) for own in queries))
        for scores, own in zip(batch, queries, strict=True):
            assert_states_exact(scores, model, context, own, tolerance)


def _is_text_layers(name):
    return name.endswith(".layers") and "vis" not in name
