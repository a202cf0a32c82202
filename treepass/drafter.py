from dataclasses import dataclass

import numpy as np
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.utils import random_uuid
from vllm.v1.engine.async_llm import AsyncLLM

from speculative import Ask, Draft, Sampling
from speculative.proposal import count_logprobs, fit_vocabulary, propose
from tokentree.tasks import map_concurrently


@dataclass(frozen=True)
class Drafter:
    """Drafts with an engine whose log-probabilities are those that it samples by.

    It keeps nothing between rounds. The prefix cache holds each text up to its last full block.
    """

    llm: AsyncLLM

    async def warm_up(self) -> None:
        """Compiles the sampler's kernels now, rather than under a target's deadline."""
        for sampling in (Sampling(0, temperature=0), Sampling(0, 0.5, top_k=2, top_p=0.5)):
            await self._draft(Ask("", np.zeros(1, np.int32), sampling, 2, 1, paths=2))

    async def draft_all(self, asks: list[Ask]) -> dict[str, Draft]:
        drafts = await map_concurrently(self._draft, asks, len(asks))
        return {ask.sequence_id: draft for ask, draft in zip(asks, drafts, strict=True)}

    async def _draft(self, ask: Ask) -> Draft:
        model, sampling = self.llm.model_config, ask.sampling
        if len(ask.text) >= model.max_model_len:
            return Draft.of([()])
        vocab_size = model.get_vocab_size()
        num_logprobs = count_logprobs(ask)
        params = SamplingParams(
            max_tokens=ask.depth,
            ignore_eos=True,
            seed=sampling.seed,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias={t: b for t, b in (sampling.logit_bias or {}).items() if t < vocab_size},
            logprobs=num_logprobs and min(num_logprobs, vocab_size),
            detokenize=False,
            skip_clone=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        text = fit_vocabulary(ask.text, vocab_size).tolist()
        inputs = tokens_input(text, cache_salt=ask.cache_salt)
        [output] = [output async for output in self.llm.generate(inputs, params, random_uuid())]
        [completion] = output.outputs
        steps = [{t: e.logprob for t, e in step.items()} for step in completion.logprobs or ()]
        return propose(ask, completion.token_ids, steps)
