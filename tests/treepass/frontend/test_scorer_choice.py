from types import SimpleNamespace

import pytest
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from tests.support.engines import call_worker, running
from tests.support.tokenizers import byte_level
from treepass.frontend.scorer_choice import choose_scorer
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.worker.obstacles import find_unknown_options


@pytest.mark.parametrize(
    ("options", "unknown"),
    [
        ({"logits_soft_cap": 5.0, "use_alibi_sqrt": False, "chunk_lookback": -1}, []),
        ({"use_alibi_sqrt": True}, ["use_alibi_sqrt"]),
        ({"chunk_lookback": 0}, ["chunk_lookback"]),
        ({"attn_type": "encoder_only"}, ["attn_type"]),
    ],
)
def test_an_attention_option_that_the_trees_mask_lacks_is_found(options, unknown):
    impl = TritonAttentionImpl(2, 32, 1.0, 2, [0.5, 0.25], 24, "auto", **options)
    layer = SimpleNamespace(impl=impl, attn_type=impl.attn_type)
    assert list(find_unknown_options(layer)) == unknown


def test_so_is_an_option_that_the_backend_keeps_under_another_name():
    class Backend(TritonAttentionImpl):
        def __init__(self, dilation=1):
            self._dilation = dilation

    layer = SimpleNamespace(impl=Backend(dilation=2), attn_type="decoder")
    assert list(find_unknown_options(layer)) == ["dilation"]


@pytest.mark.parametrize("args", [{}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}], ids=str)
async def test_a_tree_pass_that_is_wrong_for_no_known_reason_is_not_used(tiny_model, caplog, args):
    async with running(tiny_model("qwen3"), **args) as engine:
        assert isinstance(engine.scorer, TreeScorer)
        await call_worker(engine, "misplace_trees")
        assert isinstance(await choose_scorer(engine.inputs, "auto", byte_level()), BranchScorer)
        assert "not exact with this model, whose trial scores are" in caplog.text
        with pytest.raises(ValueError, match="scorer: the tree pass is not exact with this model"):
            await choose_scorer(engine.inputs, "tree", byte_level())
