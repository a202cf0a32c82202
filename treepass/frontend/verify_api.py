"""Verifies a caller's draft, for `/v1/verify`."""

import secrets

import numpy as np

from speculative import Draft, Sampling
from speculative.request import VerifyRequest, VerifyResponse, VerifyUsage
from tokentree import Path, TokenTree
from tokentree.tasks import map_concurrently
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.messages.payload import Choices, choice_params

_MAX_REQUESTS_PER_DRAFT = 32
# As vLLM does for completions: below it, dividing logits overflows.
_MIN_TEMPERATURE = 1e-2


async def answer_verify(
    scorer: TreeScorer | BranchScorer, request: VerifyRequest, draft: Draft
) -> VerifyResponse:
    *context, root = request.prompt_token_ids
    seed = secrets.randbits(63) if request.seed is None else request.seed
    temperature = request.temperature and max(request.temperature, _MIN_TEMPERATURE)
    choices = Choices(Sampling(seed, temperature, request.top_k, request.top_p), draft.distribution)
    paths = [(root, *path) for path in request.paths]
    fits = len(context) + 1 + len(draft.tree) <= scorer.max_tokens
    # A single path is plain text, which any model can take.
    groups = [paths] if fits and isinstance(scorer, TreeScorer) else [[p] for p in paths]
    num_cached = []

    async def choose(group: list[Path]) -> list[list[int]]:
        tree, path_rows = TokenTree.pack(group)
        prompt = context + tree.tokens.tolist()
        output = await scorer.inputs.run(prompt, choice_params(tree, choices))
        num_cached.append(output.num_cached_tokens or 0)
        chosen = np.asarray(output.prompt_token_id_logprobs)
        return [[int(chosen[row]) for row in rows] for rows in path_rows]

    by_group = await map_concurrently(choose, groups, _MAX_REQUESTS_PER_DRAFT)
    by_row: dict[int, int] = {}
    for rows, tokens in zip(draft.path_rows, (p for g in by_group for p in g), strict=True):
        by_row |= zip((-1, *rows), tokens, strict=True)
    verdict = draft.verify([by_row[row] for row in range(-1, len(draft.tree))])
    usage = VerifyUsage(
        prompt_tokens=len(request.prompt_token_ids),
        cached_tokens=num_cached[0],
        draft_tokens=len(draft.tree),
    )
    return VerifyResponse(
        token_ids=verdict.tokens,
        accepted=len(verdict.tokens) - 1,
        best_path=verdict.best_path,
        usage=usage,
    )
