"""Swaps the kernels on every step's path, which cost 2 ms to 1 s each in Triton's interpreter."""

import warnings
from typing import Any

import vllm.v1.worker.cpu.shm  # noqa: F401  (stubs CUDA's streams and events; must come first)
from triton.runtime.interpreter import InterpreterOptions, interpreter_builder
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker import mamba_utils

from treepass.cpu import batch_kernels, sampling_kernels
from treepass.cpu.experts import replace_expert_ops
from treepass.cpu.recurrent import replace_recurrent_ops
from treepass.patches import patch

_RUNNER = "vllm.v1.worker.gpu"
KERNELS: dict[str, Any] = {
    f"{_RUNNER}.{name}": replacement
    for name, replacement in {
        "buffer_utils._apply_write_kernel": batch_kernels.apply_write,
        "block_table._gather_block_tables_kernel": batch_kernels.gather_block_tables,
        "block_table._compute_slot_mappings_kernel": batch_kernels.compute_slot_mappings,
        "input_batch._prepare_prefill_inputs_kernel": batch_kernels.prepare_prefill_inputs,
        "input_batch._prepare_pos_seq_lens_kernel": batch_kernels.prepare_pos_seq_lens,
        "input_batch._combine_sampled_and_draft_tokens_kernel": (
            batch_kernels.combine_sampled_and_draft_tokens
        ),
        "input_batch._get_num_sampled_and_rejected_kernel": (
            batch_kernels.get_num_sampled_and_rejected
        ),
        "input_batch._expand_idx_mapping_kernel": batch_kernels.expand_idx_mapping,
        "input_batch._post_update_kernel": batch_kernels.post_update,
        "sample.gumbel._temperature_kernel": sampling_kernels.temperature,
        "sample.min_p._min_p_kernel": sampling_kernels.min_p,
        "sample.penalties._penalties_kernel": sampling_kernels.penalties,
        "sample.logprob._topk_log_softmax_kernel": sampling_kernels.token_logprobs,
        "sample.logprob._ranks_kernel": sampling_kernels.ranks,
        "sample.logprob._fill_logprob_token_ids_kernel": sampling_kernels.fill_logprob_token_ids,
        "structured_outputs._apply_grammar_bitmask_kernel": sampling_kernels.grammar_bitmask,
    }.items()
}


def replace_kernels() -> None:
    from vllm.v1.worker.gpu.sample import sampler

    # It looks at every module's globals, of which deprecated ones warn.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        register_kernels(KERNELS)
    replace_recurrent_ops()
    replace_expert_ops()
    # This launches several kernels, so the launcher is replaced whole.
    patch(sampler, "gumbel_sample", sampling_kernels.gumbel_sample)
    # The rest stay in the interpreter, which runs one tile after another.
    patch(mamba_utils, "_TEMPORAL_TILES", 1)
    patch(interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False))
