"""Our kernel after each version of FlashAttention, with a whole step in one call."""

import pytest
import torch

from tests.support.attention import Step
from tests.support.chunks import LARGE, SMALL, SPANS
from tests.support.engines import random_query
from treepass.worker.layers.attention import attend_older_keys
from treepass.worker.layers.settings import AttentionSettings
from treepass.worker.layers.tiles import count_hidden_keys

HUGE = random_query(2, 40, 30).tree
STEPS = {
    "mixed": [*SPANS, (LARGE, 900, 0, len(LARGE), 40)],
    # With the tree's length hidden, most rows have no key.
    "short contexts": [(HUGE, 20, 0, 130, 20), *7 * [(HUGE, 20, 0, 280, 20)]],
    # For one row a request, version 2 packs heads as rows. For long texts, it also splits the keys.
    "last rows": [(SMALL, n, len(SMALL) - 1, len(SMALL), 0) for n in (1, 30, 60)],
    "last rows of long texts": [(SMALL, n, len(SMALL) - 1, len(SMALL), 0) for n in (9, 700, 1500)],
}


def attend(step, version):
    from vllm.v1.attention.backends import flash_attn

    def ints(numbers):
        return torch.tensor(numbers, dtype=torch.int32, device="cuda")

    keys, values = step.cache.entries.transpose(1, 2).chunk(2, -1)
    starts = ints([0, *(chunk.batch_end for chunk in step.chunks)])
    lengths = [chunk.request.context_len + chunk.stop for chunk in step.chunks]
    options = {
        "q": step.query,
        "out": step.output,
        "cu_seqlens_q": starts,
        "max_seqlen_q": int(starts.diff().max()),
        "seqused_k": ints(lengths),
        "max_seqlen_k": max(lengths),
        "block_table": step.cache.block_table,
        "softcap": step.settings.soft_cap or 0.0,
        "s_aux": step.settings.sinks,
        "fa_version": version,
    }
    return attend_older_keys(
        lambda: flash_attn.flash_attn_varlen_func(k=keys, v=values, causal=True, **options),
        ints([count_hidden_keys(chunk, may_hide_all=version == 3) for chunk in step.chunks]),
    )


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_latest_keys_are_added_to_flash_attentions(version):
    from vllm.v1.attention.backends.fa_utils import is_fa_version_supported

    if not is_fa_version_supported(version):
        pytest.skip(f"this card has no FlashAttention {version}")
    cases = [(name, {}) for name in STEPS] + [("mixed", {"soft_cap": 2.0})]
    if version > 2:
        cases.append(("mixed", {"sinks": torch.linspace(0, 3, 32).to("cuda", torch.bfloat16)}))
    for name, features in cases:
        print(name, list(features))
        shape = {"num_heads": 32, "num_kv_heads": 8, "head_size": 64, "is_token_major": True}
        settings = AttentionSettings(1.0, **features)
        step = Step(torch.bfloat16, **shape, settings=settings, spans=STEPS[name], gap=0)
        log_sums = attend(step, version)
        assert version == 3 or log_sums.isfinite().all()
        step.assert_kernel_is_exact(log_sums, may_hide_all=version == 3)
