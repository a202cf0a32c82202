from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from vllm import RequestOutput, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.utils import random_uuid
from vllm.v1.engine.async_llm import AsyncLLM

from speculative import Draft, DraftRequest, Sampling
from speculative.proposal import count_logprobs, fit_vocabulary, propose
from tokentree import TokenTree
from tokentree.tasks import map_concurrently
from treepass.frontend.engine import Engine
from treepass.frontend.scorers import TreeScorer
from treepass.payload import Rollout, TreePayload

_Sampled: TypeAlias = tuple[list[int], list[dict[int, float]]]
"""Tokens, and for each the log-probabilities of its step."""

_FILTERS: list[dict[str, Any]] = [{"top_k": 2}, {"top_p": 0.5}, {"top_k": 2, "top_p": 0.5}]


@dataclass(frozen=True)
class Drafter:
    """Drafts with an engine whose log-probabilities are those that it samples by.

    It keeps nothing between rounds. The prefix cache holds each text up to its last full block.
    """

    llm: AsyncLLM
    can_roll_out: bool

    @classmethod
    async def start(cls, engine: Engine) -> Self:
        model = engine.llm.model_config
        takes_embeddings = model.is_multimodal_model or model.enable_prompt_embeds
        drafter = cls(engine.llm, isinstance(engine.scorer, TreeScorer) and not takes_embeddings)
        # Compiles the sampler's kernels now, rather than under a target's deadline.
        for filters in _FILTERS:
            sampling = Sampling(0, temperature=0.5, min_p=0.1, **filters)
            await drafter._draft(DraftRequest("", np.zeros(1, np.int32), sampling, 2, 1, paths=2))
        return drafter

    async def draft_all(self, requests: list[DraftRequest]) -> dict[str, Draft]:
        drafts = await map_concurrently(self._draft, requests, len(requests))
        return {request.sequence_id: draft for request, draft in zip(requests, drafts, strict=True)}

    async def _draft(self, request: DraftRequest) -> Draft:
        model = self.llm.model_config
        if (room := model.max_model_len - len(request.text)) <= 0:
            return Draft.of([()])
        vocab_size = model.get_vocab_size()
        text = fit_vocabulary(request.text, vocab_size).tolist()
        num_logprobs = min(count_logprobs(request), vocab_size)
        sample = self._roll_out if self.can_roll_out else self._generate
        fitted = replace(request, depth=min(request.depth, room))
        return propose(request, *await sample(fitted, text, num_logprobs))

    async def _roll_out(
        self, request: DraftRequest, text: list[int], num_logprobs: int
    ) -> _Sampled:
        # As placeholders, copies of the last token add nothing to a repetition penalty.
        chain = text[-1:] * request.depth
        payload = TreePayload(TokenTree.pack([tuple(chain)])[0], Rollout(num_logprobs))
        output = await self._run(
            request, text[:-1] + chain, max_tokens=1, extra_args=payload.to_extra_args()
        )
        results = np.asarray(output.prompt_token_id_logprobs)
        tokens = results[:, 0].astype(int).tolist()
        if not num_logprobs:
            return tokens, []
        ids, logprobs = np.hsplit(results, 2)
        rows = zip(ids.astype(int).tolist(), logprobs.tolist(), strict=True)
        return tokens, [dict(zip(*row, strict=True)) for row in rows]

    async def _generate(
        self, request: DraftRequest, text: list[int], num_logprobs: int
    ) -> _Sampled:
        """An engine step for each token, which any model can do."""
        output = await self._run(
            request, text, max_tokens=request.depth, logprobs=num_logprobs or None
        )
        [completion] = output.outputs
        steps = [{t: e.logprob for t, e in step.items()} for step in completion.logprobs or ()]
        return list(completion.token_ids), steps

    async def _run(self, request: DraftRequest, prompt: list[int], **options: Any) -> RequestOutput:
        sampling, vocab_size = request.sampling, self.llm.model_config.get_vocab_size()
        params = SamplingParams(
            ignore_eos=True,
            seed=sampling.seed,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias={t: b for t, b in (sampling.logit_bias or {}).items() if t < vocab_size},
            detokenize=False,
            skip_clone=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **options,
        )
        inputs = tokens_input(prompt, cache_salt=request.cache_salt)
        [output] = [output async for output in self.llm.generate(inputs, params, random_uuid())]
        return output
