"""The two ways to score a tree on vLLM."""

from dataclasses import dataclass

import numpy as np
from vllm import RequestOutput, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.utils import random_uuid
from vllm.v1.engine.async_llm import AsyncLLM

from tokentree import Fork, Scores, TreeQuery
from tokentree.tasks import map_concurrently
from treepass.payload import branch_args, tree_params

_MAX_REQUESTS_PER_CONTEXT = 32


@dataclass(frozen=True)
class _EngineScorer:
    llm: AsyncLLM

    @property
    def max_tokens(self) -> int:
        # vLLM wants room for the one token that it samples.
        return self.llm.model_config.max_model_len - 1

    async def prefill(
        self, prompt: list[int], params: SamplingParams, cache_salt: str | None
    ) -> RequestOutput:
        inputs = tokens_input(prompt, cache_salt=cache_salt)
        return [output async for output in self.llm.generate(inputs, params, random_uuid())][-1]


@dataclass(frozen=True)
class TreeScorer(_EngineScorer):
    """One request for a context and its whole tree, or a few if the tree is too large."""

    # Every row scans the rows before it, so past this many beside the longest path, several
    # passes are cheaper than one.
    max_rows: int = 2048

    async def score(
        self,
        context: list[int],
        query: TreeQuery,
        cache_salt: str | None = None,
        prefix_len: int = 0,
    ) -> Scores:
        async def score_part(part: TreeQuery) -> RequestOutput:
            prompt = context + part.tree.tokens.tolist()
            return await self.prefill(prompt, tree_params(part, prefix_len), cache_salt)

        parts = query.split(min(query.depth + self.max_rows, self.max_tokens - len(context)))
        outputs = await map_concurrently(score_part, parts, _MAX_REQUESTS_PER_CONTEXT)
        return Scores(
            logprobs=np.concatenate([output.prompt_token_id_logprobs for output in outputs]),
            num_cached_tokens=outputs[0].num_cached_tokens or 0,
            num_rows=sum(len(part.tree) for part in parts),
        )


@dataclass(frozen=True)
class BranchScorer(_EngineScorer):
    """One plain request for each fork. Slower, and exact for any model that vLLM runs."""

    async def score(
        self,
        context: list[int],
        query: TreeQuery,
        cache_salt: str | None = None,
        prefix_len: int = 0,
    ) -> Scores:
        match_unit = self.llm.vllm_config.cache_config.prefix_match_unit

        async def ask(prompt: list[int], choices: tuple[int, ...]) -> RequestOutput:
            params = SamplingParams(
                max_tokens=1,
                temperature=0,
                detokenize=False,
                skip_clone=True,
                logprob_token_ids=list(choices),
                extra_args=branch_args(len(context)) if match_unit else None,
            )
            return await self.prefill(prompt, params, cache_salt)

        async def score_fork(fork: Fork) -> RequestOutput:
            return await ask([*context, *fork.path], fork.choices)

        forks = [
            Fork(fork.path, fork.choices[first : first + MAX_LOGPROB_TOKEN_IDS])
            for fork in query.forks
            for first in range(0, len(fork.choices), MAX_LOGPROB_TOKEN_IDS)
        ]
        # One request goes alone, so that the others find the context in the prefix cache.
        if match_unit and len(forks) > 1:
            # A recurrent state is kept only at the last match unit before a prompt's last token.
            shared = context[: len(context) // match_unit * match_unit]
            first, outputs = await ask([*shared, 0], (0,)), []
        else:
            outputs = [first := await score_fork(forks[0])]
        rest = forks[len(outputs) :]
        outputs += await map_concurrently(score_fork, rest, _MAX_REQUESTS_PER_CONTEXT)
        logprobs = [
            _first_step_logprobs(output, fork) for fork, output in zip(forks, outputs, strict=True)
        ]
        return Scores(
            logprobs=np.concatenate(logprobs, dtype=np.float32),
            num_cached_tokens=min(first.num_cached_tokens or 0, len(context)),
            num_rows=sum(len(fork.path) for fork in forks),
        )


def _first_step_logprobs(output: RequestOutput, fork: Fork) -> list[float]:
    steps = output.outputs[0].logprobs
    assert steps is not None
    first_step = steps[0]
    return [first_step[token].logprob for token in fork.choices]
