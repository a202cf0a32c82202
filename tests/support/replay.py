"""The manual's definition of a field's probabilities, computed from a trace alone."""

import json
import math
from collections import defaultdict

import numpy as np
import pytest


def replay(trace, next_logprobs, scoring="forks"):
    """`trace` is one question's, as JSON. `next_logprobs(tokens)` covers the whole vocabulary."""
    paths, weights = trace["paths"], {}

    def descend(keys, depth, probability):
        if len(keys) == 1 and (scoring == "forks" or depth == len(paths[keys[0]])):
            weights[keys[0]] = probability * math.exp((trace.get("bias") or {}).get(keys[0], 0))
            return
        tokens = sorted({paths[key][depth] for key in keys})
        chances = np.ones(1)
        if len(tokens) > 1 or scoring == "whole":
            so_far = trace["prompt_token_ids"] + paths[keys[0]][:depth]
            chances = np.exp(next_logprobs(so_far)[tokens])
        for token, chance in zip(
            tokens, chances / (1 if scoring == "whole" else chances.sum()), strict=True
        ):
            descend(
                [key for key in keys if paths[key][depth] == token], depth + 1, probability * chance
            )

    descend(list(paths), 0, 1.0)
    return {key: weight / sum(weights.values()) for key, weight in weights.items()}


def replay_result(result, next_logprobs, scoring="forks"):
    """Each field's probabilities. No name or value of a dependent field may hold `|` or `=`."""
    replies = {id_: replay(own, next_logprobs, scoring) for id_, own in result["trace"].items()}
    fields = {name: defaultdict(float) for name in result["fields"]}
    for id_, own in replies.items():
        head, *conditions = id_.split("|")
        name, _, label = head.partition("[")
        reach, given = 1.0, ""
        for condition in conditions:
            parent, _, text = condition.partition("=")
            reach *= replies[parent + given][as_key(text)]
            given += f"|{condition}"
        if label:
            chance = _join(label[:-1], own["true"], replies.get(name + given))
            fields[name][as_key(label[:-1])] += reach * chance
        elif "[]" not in own:
            for key, chance in own.items():
                fields[name][key] += reach * chance
    for name, field in result["fields"].items():
        if "null" in field["probabilities"] and not isinstance(field["value"], list):
            fields[name]["null"] += 1 - sum(fields[name].values())
    return fields


def as_key(text):
    return json.loads(text) if text.startswith('"') else text


def assert_replays(response, next_logprobs, tolerance=1e-4):
    """`response` is JSON, of a request with `trace` whose fields are all trees."""
    assert response["results"]
    for result in response["results"]:
        expected = replay_result(result, next_logprobs, response["scoring"])
        for name, field in result["fields"].items():
            assert field["probabilities"] == pytest.approx(expected[name], abs=tolerance), name


def _join(label, applies, openings):
    if openings is None:
        return applies
    others = sum(p for key, p in openings.items() if key.endswith(",") and key != f"[{label},")
    return openings[f"[{label}]"] + openings[f"[{label},"] + others * applies
