"""The two ways to score a tree on vLLM."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import numpy as np
from vllm import RequestOutput, SamplingParams
from vllm.inputs import MultiModalInput
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from tokentree.query import Fork, TreeQuery
from tokentree.scorer import NO_ATTACHMENTS, Attachments, Images, Scores
from tokentree.tasks import map_concurrently
from treepass.config.obstacles import can_stop_early
from treepass.frontend.inputs import EngineInputs
from treepass.messages.payload import branch_args, tree_params

_MAX_REQUESTS_PER_CONTEXT = 32


@dataclass(frozen=True)
class _EngineScorer:
    inputs: EngineInputs

    @property
    def max_tokens(self) -> int:
        # vLLM wants room for the one token that it samples.
        return self.inputs.llm.model_config.max_model_len - 1

    def open_images(
        self, tokens: list[int], images: Images, max_tokens: int, cache_salt: str | None
    ) -> AbstractAsyncContextManager[tuple[list[int], MultiModalInput]]:
        return self.inputs.images.open(tokens, images, max_tokens, cache_salt)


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
        prefix_len: int = 0,
        attachments: Attachments = NO_ATTACHMENTS,
    ) -> Scores:
        async def score_part(part: TreeQuery) -> RequestOutput:
            prompt = context + part.tree.tokens.tolist()
            params = tree_params(part, prefix_len, self._count_layers(query))
            return await self.inputs.run(prompt, params, attachments)

        parts = query.split(min(query.depth + self.max_rows, self.max_tokens - len(context)))
        outputs = await map_concurrently(score_part, parts, _MAX_REQUESTS_PER_CONTEXT)
        numbers = np.concatenate([output.prompt_token_id_logprobs for output in outputs])
        logprobs, states = np.split(numbers, [len(query.choices)])
        return Scores(
            logprobs=logprobs,
            num_cached_tokens=outputs[0].num_cached_tokens or 0,
            num_rows=sum(len(part.tree) for part in parts),
            states=states.astype(np.float16).reshape(len(query.taps), -1) if query.taps else None,
        )

    def _count_layers(self, query: TreeQuery) -> int | None:
        """None if it is to run them all, and so shares the cache of other requests."""
        config = self.inputs.llm.model_config
        if not (query.num_layers and can_stop_early(config)):
            return None
        return query.num_layers if query.num_layers < config.get_total_num_hidden_layers() else None


@dataclass(frozen=True)
class BranchScorer(_EngineScorer):
    """One plain request for each fork. Slower, and exact for any model that vLLM runs."""

    async def score(
        self,
        context: list[int],
        query: TreeQuery,
        prefix_len: int = 0,
        attachments: Attachments = NO_ATTACHMENTS,
    ) -> Scores:
        match_unit = self.inputs.llm.vllm_config.cache_config.prefix_match_unit

        async def ask(prompt: list[int], choices: tuple[int, ...]) -> RequestOutput:
            params = SamplingParams(
                max_tokens=1,
                temperature=0,
                detokenize=False,
                skip_clone=True,
                logprob_token_ids=list(choices),
                extra_args=branch_args(len(context)) if match_unit else None,
            )
            return await self.inputs.run(prompt, params, attachments)

        async def score_fork(fork: Fork) -> RequestOutput:
            return await ask([*context, *fork.path], fork.choices)

        forks = [
            Fork(fork.path, fork.choices[first : first + MAX_LOGPROB_TOKEN_IDS])
            for fork in query.forks
            for first in range(0, len(fork.choices), MAX_LOGPROB_TOKEN_IDS)
        ]
        # One request goes alone, so that the others find the context in the prefix cache.
        if match_unit and len(forks) > 1 and not attachments.images:
            # A recurrent state is kept only at the last match unit before a prompt's last token.
            # That cut could fall inside an image.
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
