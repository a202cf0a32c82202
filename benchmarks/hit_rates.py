"""Records how a real drafter ranks each token that its target writes, for the stand-in drafter."""

import asyncio
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self
from uuid import uuid4

import numpy as np
import typer
from numpy.typing import NDArray

from benchmarks.workloads import SMALL_DRAFT, SMALL_TARGET, read_prompts
from treeserve.environment import keep_local

_NUM_CANDIDATES = 16


@dataclass(frozen=True)
class HitRates:
    """A row for each token of the target's greedy texts."""

    ranks: NDArray[np.int64]
    """Its place among the drafter's candidates, from 0. Their number if it is none of them."""
    chances: NDArray[np.float32]
    """What the drafter gave each candidate."""
    weights: NDArray[np.float64] | None = None
    """How often to draw each row. By default, all alike."""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**np.load(path))

    def at_acceptance(self, rate: float) -> Self:
        """With first guesses right at this rate, and wrong ones as near as they were."""
        is_hit = self.ranks == 0
        weights = np.where(is_hit, rate / is_hit.sum(), (1 - rate) / (~is_hit).sum())
        return replace(self, weights=weights)


async def record(prompts: list[str], target: str, draft: str, max_tokens: int) -> HitRates:
    from transformers import AutoTokenizer
    from vllm import RequestOutput, SamplingParams
    from vllm.inputs import tokens_input

    from treepass.frontend.engine import Engine

    async def run(
        model: str, texts: list[list[int]], params: SamplingParams
    ) -> list[RequestOutput]:
        engine = await Engine.start(model, {})

        async def generate(text: list[int]) -> RequestOutput:
            outputs = engine.llm.generate(tokens_input(text), params, uuid4().hex)
            return [output async for output in outputs][-1]

        try:
            return await asyncio.gather(*map(generate, texts))
        finally:
            engine.shutdown()

    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    starts = AutoTokenizer.from_pretrained(target).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    written = await run(target, starts, SamplingParams(max_tokens=max_tokens, temperature=0))
    texts = [
        [*start, *out.outputs[0].token_ids] for start, out in zip(starts, written, strict=True)
    ]
    read = await run(draft, texts, SamplingParams(max_tokens=1, prompt_logprobs=_NUM_CANDIDATES))
    ranks, logprobs = [], []
    for start, text, output in zip(starts, texts, read, strict=True):
        for token, row in list(zip(text, output.prompt_logprobs, strict=True))[len(start) :]:
            ranks.append(min(row[token].rank - 1, _NUM_CANDIDATES))
            logprobs.append(
                sorted((e.logprob for e in row.values()), reverse=True)[:_NUM_CANDIDATES]
            )
    return HitRates(np.array(ranks), np.exp(logprobs, dtype=np.float32))


def main(
    data: Annotated[Path, typer.Argument(help='JSON Lines, each with a "prompt".')],
    output: Annotated[Path, typer.Argument(help="A .npz file.")],
    target: str = SMALL_TARGET,
    draft: str = SMALL_DRAFT,
    every: Annotated[int, typer.Option(help="Take every Nth prompt.")] = 5,
    max_tokens: int = 128,
) -> None:
    keep_local()
    rates = asyncio.run(record(read_prompts(data)[::every], target, draft, max_tokens))
    np.savez(output, ranks=rates.ranks, chances=rates.chances)
    shares = {f"top_{n}": round(float(np.mean(rates.ranks < n)), 3) for n in (1, 2, 4, 16)}
    print(json.dumps({"tokens": len(rates.ranks)} | shares))


if __name__ == "__main__":
    typer.run(main)
