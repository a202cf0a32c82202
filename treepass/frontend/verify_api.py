"""Verifies a caller's draft, for `/v1/verify`."""

import secrets

import numpy as np

from speculative.protocol import Distribution, Sampling
from speculative.request import VerifyRequest, VerifyResponse, VerifyUsage
from speculative.validation import accept
from tokentree.tasks import map_concurrently
from tokentree.tree import Path, TokenTree
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.messages.payload import Choices, choice_params

_MAX_REQUESTS_PER_DRAFT = 32
# As vLLM does for completions: below it, dividing logits overflows.
_MIN_TEMPERATURE = 1e-2


async def answer_verify(
    scorer: TreeScorer | BranchScorer, request: VerifyRequest, distribution: Distribution | None
) -> VerifyResponse:
    *context, root = request.prompt_token_ids
    seed = secrets.randbits(63) if request.seed is None else request.seed
    temperature = request.temperature and max(request.temperature, _MIN_TEMPERATURE)
    choices = Choices(Sampling(seed, temperature, request.top_k, request.top_p), distribution)
    paths = [(root, *path) for path in request.paths]
    num_rows = len(TokenTree.pack(paths)[0])
    fits = len(context) + num_rows <= scorer.max_tokens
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
    best, tokens = accept(request.paths, [chosen for group in by_group for chosen in group])
    usage = VerifyUsage(
        prompt_tokens=len(context) + 1, cached_tokens=num_cached[0], draft_tokens=num_rows - 1
    )
    return VerifyResponse(token_ids=tokens, accepted=len(tokens) - 1, best_path=best, usage=usage)
