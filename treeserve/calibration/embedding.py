"""Embeds rows. The vectors are not cached: they are quick to make, and can give a text away."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from treeserve.calibration.scores import Embedded
from treeserve.terminal import show_progress
from treeserve_client.backend import Backend
from treeserve_client.batches import Item, cut_batches
from treeserve_client.wire.errors import UnavailableError
from treeserve_client.wire.profile import EmbeddingSpace

NO_IMAGES = "the embedder cannot read images"

_BATCH_SIZE = 512


async def embed_rows(
    backend: Backend,
    rows: Mapping[int, str],
    names: Sequence[str] = (),
    space: EmbeddingSpace | None = None,
) -> Embedded:
    """As a profile's `space` was made, or else for a new one. Each text must fit the embedder."""
    probe = await backend.embed(["-"])  # so that its start is not timed
    prompt = space.prompt if space else probe.classification_prompt

    async def embed(texts: Mapping[Item, str]) -> dict[Item, np.ndarray]:
        vectors: dict[Item, np.ndarray] = {}
        with show_progress(is_wanted=len(texts) > _BATCH_SIZE) as bar:
            task = bar.add_task("Embedding", total=len(texts))
            for batch in cut_batches(texts.items(), lambda: _BATCH_SIZE):
                embeddings = await backend.embed([str(text) for _, text in batch], prompt)
                if embeddings.weights != probe.weights:
                    raise UnavailableError("the embedder was replaced midway; run this again")
                vectors |= dict(zip((key for key, _ in batch), embeddings.vectors, strict=True))
                bar.advance(task, len(batch))
        return vectors

    by_name = await embed({name: name for name in names})
    started = time.perf_counter()
    vectors = await embed(rows)
    seconds = (time.perf_counter() - started) / max(1, len(vectors))
    width = probe.vectors.shape[1]
    return Embedded(probe.weights, width, vectors, by_name, seconds, prompt)
