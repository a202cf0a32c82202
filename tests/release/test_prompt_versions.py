"""Profiles and stored scores rest on these tokens."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.scorer import list_scored_tokens

CASES = {
    f"{path.stem}: {case['name']}": case
    for path in sorted(Path(__file__).parent.glob("*/prompt-v*.jsonl"))
    for case in map(json.loads, path.read_text().splitlines())
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_a_version_scores_the_tokens_that_it_did(tokenizer, case):
    tokenizer.chat_template = case["chat_template"]
    assert await list_scored_tokens(tokenizer, case["request"]) == case["passes"]
