"""Chooses the fastest scorer that is exact for an engine's model."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase
from vllm.config import VllmConfig

from tokentree.log import logger
from tokentree.query import Fork, TreeQuery
from treepass.config.obstacles import has_recurrent_layers
from treepass.config.settings import ARITHMETIC_KEY, get_settings
from treepass.frontend.inputs import EngineInputs
from treepass.frontend.scorers import BranchScorer, TreeScorer

# Plain prose, on which a model rounds less than on random tokens.
_TRIAL_TEXT = (
    "The parcel left our shop on Monday, and the customer wrote on Friday to say that it had not"
    " come. We asked the carrier where it was, and we were told that the van had gone to the wrong"
    " town. Nobody could find it there, so we sent a new one and paid back half of the price."
)
# Two cache blocks and a token, so that the second pass finds more in the cache than its tree has.
_CONTEXT_LEN = 33
_NUM_PATHS, _PATH_LEN = 5, 3
# How far the scorers may differ, as a share of how far one path's scores differ from another's.
_TOLERANCE_32_BITS, _TOLERANCE_16_BITS, _TOLERANCE_QUANTISED = 0.01, 0.1, 0.25
# For a model that scores all paths alike, as one with dummy weights does.
_NEGLIGIBLE = 1e-3
# Few of such a model's layers attend, and each part of a split tree reads a short context again.
_RECURRENT_TREE_ROWS = 8192


async def choose_scorer(
    inputs: EngineInputs, wanted: str, tokenizer: PreTrainedTokenizerBase
) -> TreeScorer | BranchScorer:
    """Its trial also compiles the kernels now, rather than under a user's deadline."""
    tree, branch = TreeScorer(inputs), BranchScorer(inputs)
    if has_recurrent_layers(inputs.llm.model_config):
        tree = TreeScorer(inputs, _RECURRENT_TREE_ROWS)
    context, query = make_trial(tokenizer.encode(_TRIAL_TEXT), tree.max_tokens)
    if wanted == "branch":
        await branch.score(context, query)
        logger.info("Scoring with a request per branch, as configured.")
        return branch

    if obstacles := ", ".join((await inputs.llm.collective_rpc("list_obstacles"))[0]):
        await branch.score(context, query)
    elif (gap := await measure_gap(tree, branch, context, query)) is not None:
        obstacles = f"this model, whose trial scores are {gap:.2g} from the branch scorer's"
    else:
        logger.info("Scoring with the tree pass.")
        return tree
    if wanted == "tree":
        raise ValueError(f"scorer: the tree pass is not exact with {obstacles}; use auto or branch")
    logger.warning(
        "Scoring with a request per branch: the tree pass is not exact with %s.", obstacles
    )
    return branch


def make_trial(tokens: Sequence[int], max_tokens: int) -> tuple[list[int], TreeQuery]:
    """The text's start is the context, and pieces of its rest are paths that each follow it."""
    rest, choices = tokens[_CONTEXT_LEN:], tuple(sorted(set(tokens)))
    starts = range(0, _NUM_PATHS * _PATH_LEN, _PATH_LEN)
    query = TreeQuery(Fork(tuple(rest[n : n + _PATH_LEN]), choices) for n in starts)
    return list(tokens[: min(_CONTEXT_LEN, max_tokens - _PATH_LEN)]), query


async def measure_gap(
    tree: TreeScorer, branch: BranchScorer, context: list[int], query: TreeQuery
) -> float | None:
    """The root mean square of the differences in log-probability, unless rounding explains it."""
    # Attention takes another route once the context is in the cache.
    found = [(await tree.score(context, query)).logprobs for _ in ("cold", "cached")]
    expected = (await branch.score(context, query)).logprobs
    gap = float(np.sqrt(np.square(found - expected).mean(1)).max())
    spread = np.sqrt(expected.reshape(len(query.forks), -1).var(0).mean())
    tolerance = _choose_tolerance(tree.inputs.llm.vllm_config)
    logger.debug("The scorers differ by %.3g, and the trial's paths by %.3g.", gap, spread)
    return None if gap <= tolerance * spread + _NEGLIGIBLE else gap


def _choose_tolerance(config: VllmConfig) -> float:
    model, arithmetic = config.model_config, get_settings(config).get(ARITHMETIC_KEY)
    is_cache_fp8 = config.cache_config.cache_dtype.startswith("fp8")
    if model.quantization or arithmetic == "int8" or is_cache_fp8:
        return _TOLERANCE_QUANTISED
    is_32_bits = model.dtype == torch.float32 and arithmetic != "bfloat16"
    return _TOLERANCE_32_BITS if is_32_bits else _TOLERANCE_16_BITS
