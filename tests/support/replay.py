"""The contract's definition of a field's probabilities, computed from a trace alone."""

import numpy as np
import pytest


def replay(trace, next_logprobs):
    """`trace` is one field's, as JSON. `next_logprobs(tokens)` covers the whole vocabulary."""
    probabilities = {}

    def descend(keys, depth, probability):
        if len(keys) == 1:
            probabilities[keys[0]] = probability
            return
        tokens = sorted({trace["paths"][key][depth] for key in keys})
        weights = np.ones(1)
        if len(tokens) > 1:
            so_far = trace["prompt_token_ids"] + trace["paths"][keys[0]][:depth]
            weights = np.exp(next_logprobs(so_far)[tokens])
        for token, weight in zip(tokens, weights / weights.sum(), strict=True):
            rest = [key for key in keys if trace["paths"][key][depth] == token]
            descend(rest, depth + 1, probability * weight)

    descend(list(trace["paths"]), 0, 1.0)
    return probabilities


def assert_replays(response, next_logprobs, tolerance=1e-4):
    """`response` is JSON, of a request with `trace` whose fields are all trees."""
    assert response["results"]
    for result in response["results"]:
        for name, field in result["fields"].items():
            expected = replay(result["trace"][name], next_logprobs)
            assert field["probabilities"] == pytest.approx(expected, abs=tolerance), name
