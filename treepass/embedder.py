"""A sentence-transformers model in this process."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sentence_transformers import SentenceTransformer
from transformers.utils.logging import disable_progress_bar

from decision.embedding import Embeddings
from treepass.weights import find_commit, identify_weights
from treewire.errors import DecisionError

# Embedded between two chances to cancel, or to let another request pass.
_SLICE_SIZE = 128
# Generous, and it spares tokenising the rest of a huge text.
_MAX_CHARACTERS_PER_TOKEN = 32
_E5_PROMPT = "query: "
# These makers give the prompt only in the model's card.
_PROMPTS_BY_NAME = {
    r"\be5-(small|base|large)\b(?!-instruct)": _E5_PROMPT,
    r"\bnomic-embed-text": "classification: ",
}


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
        # One, as a tokenizer cannot be shared between threads.
        self._thread = ThreadPoolExecutor(1, "embed")
        self._embed(["-"], None)

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        loop = asyncio.get_running_loop()
        parts = [
            await loop.run_in_executor(
                self._thread, self._embed, texts[n : n + _SLICE_SIZE], prompt
            )
            for n in range(0, len(texts), _SLICE_SIZE)
        ]
        return Embeddings.join(parts)

    def _embed(self, texts: Sequence[str], prompt: str | None) -> Embeddings:
        window = self._window
        heads = [text[: window * _MAX_CHARACTERS_PER_TOKEN] for text in texts]
        if prompt is None:
            prompt = self._model.prompts.get(self._model.default_prompt_name or "") or ""
        vectors = self._model.encode(
            heads, prompt=prompt, normalize_embeddings=True, show_progress_bar=False
        )
        if not np.isfinite(vectors).all():
            raise DecisionError("the embedder gave numbers that are not finite")
        read = [prompt + head for head in heads]
        tokens = self._model.tokenizer(read, truncation=True, max_length=window + 1)["input_ids"]
        return Embeddings(
            self.weights,
            np.asarray(vectors),
            [min(len(own), window) for own in tokens],
            [len(own) > window for own in tokens],
            self._classification_prompt,
        )
