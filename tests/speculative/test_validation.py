import math

import numpy as np
import pytest
from pydantic import ValidationError

from speculative.generation import Generation
from speculative.options import SpeculationOptions
from speculative.request import VerifyRequest
from speculative.validation import validate_draft
from treeserve_client.wire.errors import InvalidRequestError

ROW = [0.0, 1.0, 2.0, 3.0]


def check(**keys):
    request = VerifyRequest(**{"prompt_token_ids": [1], "paths": [[2, 3]]} | keys)
    return validate_draft(request, request.draft_logits, vocab_size=4, max_tokens=2000)


def sparse(token_ids, logits):
    return {"draft_logits": {"token_ids": token_ids, "logits": logits}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt_token_ids": [4]}, "prompt_token_ids: the token id 4"),
        ({"paths": [[], [0, -1]]}, r"paths\[1\]: the token id -1"),
        ({"paths": [[2**70]]}, "the token id"),
        ({"prompt_token_ids": [1] * 1999}, "2,001 tokens; the limit is 2,000"),
        ({"paths": [[1] * 600] * 2}, "1,200 tokens; the limit is 1,024"),
        ({"paths": [[1], [2]], "draft_logits": [ROW]}, "one path only"),
        ({"draft_logits": [ROW]}, "1 rows for 2 draft tokens"),
        ({"draft_logits": [ROW[:3]] * 2}, "3 wide, and the vocabulary 4"),
        ({"draft_logits": [ROW, ROW[:3]]}, "all of one width"),
        ({"draft_logits": [["0"] * 4] * 2}, "rows of numbers"),
        ({"draft_logits": np.ones((2, 4), bool)}, "not bool"),
        ({"draft_logits": "logits"}, "rows of numbers"),
        ({"draft_logits": np.broadcast_to(0.0, (2, 2**24))}, "the limit is 16,777,216"),
        ({"draft_logits": [ROW, [0, math.nan, 0, 0]]}, "row 1 has NaN"),
        ({"draft_logits": [[0, 0, -math.inf, 0], ROW]}, "row 0 gives its own token 2 no"),
        (sparse([[2], [1]], [[0], [0]]), "row 1 gives its own token 3 no"),
        (sparse([[2], [4]], [[0], [0]]), "token_ids: the token id 4"),
        (sparse([[2.0], [3.0]], [[0], [0]]), "rows of integers"),
        (sparse([[2], [3]], [[0, 0], [0, 0]]), "2 wide, and token_ids 1"),
        ({"draft_logits": {"logits": [ROW] * 2}}, "exactly token_ids and logits"),
    ],
)
def test_a_bad_draft_is_named(keys, message):
    with pytest.raises((InvalidRequestError, ValidationError), match=message):
        check(**keys)


def test_logits_become_probabilities():
    distribution = check(**sparse([[2, 0], [1, 3]], [[900, 900], [-math.inf, 5]]))
    assert distribution.probabilities.tolist() == [[0.5, 0.5], [0, 1]]


def test_an_empty_path_takes_empty_logits():
    assert check(paths=[[]], draft_logits=[]) is None


def test_rejection_sampling_with_a_tree_is_a_config_error():
    with pytest.raises(ValidationError, match="set paths to 1"):
        SpeculationOptions(verification="rejection", paths=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"vllm_xargs": {"a": 1}, "kv_transfer_params": {}}, "vllm_xargs, kv_transfer_params"),
        ({"speculation": "yes"}, "speculation"),
        ({"prediction": {"content": "text"}}, "prediction.type"),
        ({"prompt": ["a"] * 9, "n": 128}, "1,152 sequences"),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, "only text content"),
    ],
)
def test_a_bad_generation_is_named(body, message):
    with pytest.raises(ValidationError, match=message):
        Generation.from_data(body, is_chat=True)
