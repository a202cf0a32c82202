"""Profiles and stored scores rest on these tokens."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.scorer import list_scored_tokens

CASES = (Path(__file__).parent / "79aa80d/prompt-v1.jsonl").read_text().splitlines()


@pytest.mark.parametrize("case", [*map(json.loads, CASES)], ids=lambda case: case["name"])
async def test_version_1_scores_the_tokens_that_it_did(case):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = case["chat_template"]
    assert await list_scored_tokens(tokenizer, case["request"]) == case["passes"]
