"""A drafter's round on a rank: decode passes that wait neither for a scheduler nor for the device.

A small model's pass takes less time than vLLM needs to schedule and prepare one.
"""

import time
from typing import Any, cast

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.input_batch import InputBatch

from treepass.messages.rollout import Pass, Rollout, RolloutResult
from treepass.worker.draft_sampler import DraftSampler
from treepass.worker.pass_inputs import PassInputs
from treepass.worker.runner import TreeRunner


class Decoder:
    def __init__(self, runner: TreeRunner) -> None:
        assert runner.cudagraph_manager
        self._runner, self._graphs = runner, runner.cudagraph_manager
        self._inputs = PassInputs(runner)

    @torch.inference_mode()
    def roll_out(self, rollout: Rollout) -> RolloutResult:
        runner = self._runner
        if zeros := rollout.block_work.zeros:
            assert runner.kv_block_zeroer
            runner.kv_block_zeroer.zero_block_ids(zeros)
        runner.copy_blocks(rollout.block_work.copies)
        self._inputs.begin(rollout.tables)
        for pass_ in rollout.catching_up:
            self._forward(pass_, None)

        started, size = time.perf_counter(), len(rollout.samplings)
        sampler = tokens = None
        for pass_ in rollout.sampled:
            states = self._forward(pass_, tokens)[:size]
            logits = runner.model.compute_logits(states)  # type: ignore[operator]
            logits = logits[:, : rollout.vocab_size].contiguous()
            # Made only now, while the device is busy.
            sampler = sampler or DraftSampler(rollout, logits)
            tokens = sampler.sample(logits, runner.input_buffers.positions[:size])
            if sampler.is_hopeless:
                break
        assert sampler
        candidates, logprobs = sampler.collect()
        pass_s = (time.perf_counter() - started) / logprobs.shape[1]
        return RolloutResult(candidates, logprobs, pass_s)

    def _forward(self, pass_: Pass, sampled: torch.Tensor | None) -> torch.Tensor:
        runner, layout = self._runner, self._inputs.get_layout(len(pass_.branches))
        metadata = self._inputs.write(pass_, layout)
        if sampled is not None:
            layout.batch.input_ids[: len(sampled)] = sampled
        model_inputs = self._make_model_inputs(layout.batch)
        if layout.shape.cg_mode == CUDAGraphMode.FULL:
            return cast(torch.Tensor, self._graphs.run_fullgraph(layout.shape))
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=layout.shape.num_tokens,
            slot_mapping=build_slot_mappings_by_layer(layout.slots, runner.kv_cache_config),
        ):
            return cast(torch.Tensor, runner.model(**model_inputs))

    def _make_model_inputs(self, batch: InputBatch) -> dict[str, Any]:
        runner, state = self._runner, self._runner.model_state
        input_ids: torch.Tensor | None = batch.input_ids
        positions, embeddings = batch.positions, None
        if rope := getattr(state, "rope_state", None):
            # In text, all of a position's axes are equal.
            positions = rope.get_positions(len(positions)).copy_(positions)
        if runner.uses_inputs_embeds:
            embeddings = state.dummy_inputs_embeds(len(batch.input_ids), input_ids)
            input_ids = input_ids if requires_raw_input_tokens(runner.model) else None
        return {
            "input_ids": input_ids,
            "positions": positions,
            "inputs_embeds": embeddings,
            "intermediate_tensors": None,
        }
