"""A sentence-transformers model in this process."""

import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from more_itertools import constrained_batches
from sentence_transformers import SentenceTransformer
from transformers.utils.logging import disable_progress_bar

from decision.embedding import Embeddings
from tokentree.threads import checkpoint, run_in_thread
from treepass.models.weights import find_commit, identify_weights
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import MAX_EMBEDDED_CHARACTERS

# Split, and embedded, between two chances to cancel or to let another request pass.
_SLICE_CHARACTERS, _SLICE_TOKENS = 2**16, 2**13
_E5_PROMPT = "query: "
# These makers give the prompt only in the model's card.
_PROMPTS_BY_NAME = {
    r"\be5-(small|base|large)\b(?!-instruct)": _E5_PROMPT,
    r"\bnomic-embed-text": "classification: ",
}


class _Passage(NamedTuple):
    """A text, or a part of one, that fits the window."""

    text: str
    num_tokens: int


def find_classification_prompt(name: str, prompts: Mapping[str, str | None]) -> str | None:
    """`prompts` are those saved with the model. Most prompts for queries are only for search."""
    saved = {task.lower(): prompt for task, prompt in prompts.items()}
    if prompt := saved.get("classification"):
        return prompt
    if saved.get("query") == _E5_PROMPT:
        return _E5_PROMPT
    known = (own for pattern, own in _PROMPTS_BY_NAME.items() if re.search(pattern, name.lower()))
    return next(known, None)


class SentenceEmbedder:
    def __init__(self, model: str, revision: str | None = None, device: str = "cpu") -> None:
        """Blocks while it loads."""
        disable_progress_bar()  # type: ignore[no-untyped-call]
        commit = find_commit(model, revision)
        self.weights = identify_weights(model, commit)
        # The same arithmetic on every device, so that a profile's guarantees hold on all of them.
        exact = {"dtype": "float32", "use_kernels": False}
        self._model = SentenceTransformer(model, device=device, revision=commit, model_kwargs=exact)
        if not isinstance(window := self._model.max_seq_length, int):
            raise ValueError(f"{model} is not a transformer with a window of tokens")
        self._window = window
        self._classification_prompt = find_classification_prompt(model, self._model.prompts)
        self._default_prompt = self._model.prompts.get(self._model.default_prompt_name or "") or ""
        # One, as a tokenizer cannot be shared between threads.
        self._thread = ThreadPoolExecutor(1, "embed")
        self._encode(["-"], self._default_prompt)

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        """A text that does not fit the window gets the mean of its passages' vectors."""
        prompt = self._default_prompt if prompt is None else prompt
        heads = [text[:MAX_EMBEDDED_CHARACTERS] for text in texts]
        by_text: list[list[_Passage]] = []
        for own in constrained_batches(heads, _SLICE_CHARACTERS, strict=False):
            by_text += await run_in_thread(self._split, own, prompt, threads=self._thread)

        passages = [passage for own in by_text for passage in own]
        vectors: list[np.ndarray] = []
        measure = attrgetter("num_tokens")
        for batch in constrained_batches(passages, _SLICE_TOKENS, get_len=measure, strict=False):
            read = [passage.text for passage in batch]
            vectors += await run_in_thread(self._encode, read, prompt, threads=self._thread)

        unused = iter(vectors)
        return Embeddings(
            self.weights,
            np.array([_average(own, list(islice(unused, len(own)))) for own in by_text]),
            [sum(passage.num_tokens for passage in own) for own in by_text],
            [len(text) > MAX_EMBEDDED_CHARACTERS for text in texts],
            self._classification_prompt,
        )

    def _split(self, texts: Sequence[str], prompt: str) -> list[list[_Passage]]:
        """Each text as passages that fit the window, and that together hold all of it."""
        checkpoint()
        by_text = []
        for text, num_tokens in zip(texts, self._count_tokens(texts, prompt), strict=True):
            if num_tokens <= self._window:
                by_text.append([_Passage(text, num_tokens)])
                continue
            [overhead] = self._count_tokens([""], prompt)
            if overhead > self._window // 2:
                raise InvalidRequestError(
                    f"prompt: it takes over half of the embedder's window of {self._window} tokens"
                )
            num_parts = math.ceil((num_tokens - overhead) / (self._window - overhead))
            parts = self._split(_cut_evenly(text, num_parts), prompt)
            by_text.append([passage for part in parts for passage in part])
        return by_text

    def _count_tokens(self, texts: Sequence[str], prompt: str) -> list[int]:
        encoded = self._model.tokenizer([prompt + text for text in texts], verbose=False)
        return [len(tokens) for tokens in encoded["input_ids"]]

    def _encode(self, texts: list[str], prompt: str) -> list[np.ndarray]:
        vectors = self._model.encode(
            texts, prompt=prompt, normalize_embeddings=True, show_progress_bar=False
        )
        if not np.isfinite(vectors).all():
            raise DecisionError("the embedder gave numbers that are not finite")
        return list(np.asarray(vectors))


def _cut_evenly(text: str, num_parts: int) -> list[str]:
    """Between words, where there is a space nearby."""
    step = max(1, len(text) // num_parts)
    bounds = [0]
    for even in range(step, len(text), step)[: num_parts - 1]:
        space = text.rfind(" ", even - step // 4, even + 1)
        bounds.append(space if space > bounds[-1] else even)
    return [text[start:stop] for start, stop in pairwise([*bounds, len(text)])]


def _average(passages: Sequence[_Passage], vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Every token weighs the same."""
    if len(vectors) == 1:
        return vectors[0]
    total = np.array([passage.num_tokens for passage in passages], np.float32) @ np.array(vectors)
    return np.asarray(total / np.linalg.norm(total))
