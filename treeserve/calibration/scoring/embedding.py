"""Embeds rows. The vectors are not cached: they are quick to make, and can give a text away."""

import json
import time
from collections.abc import Callable, Mapping, Sequence

from more_itertools import constrained_batches

from decision.embedding import Embeddings
from treeserve.calibration.scoring.scores import Embedded
from treeserve_client.backend import Backend
from treeserve_client.cutting import MAX_BYTES
from treeserve_client.identity import pin_weights
from treeserve_client.progress import Progress, report_progress
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import Role

NO_IMAGES = "the embedder cannot read images"

_BATCH_SIZE = 512


class BackendEmbedder:
    """An `Embedder` of any number of texts. All of its vectors come from the same weights."""

    def __init__(self, backend: Backend, wanted: Weights | None = None) -> None:
        self._backend, self._wanted = backend, wanted
        self._pinned: dict[Role, Weights] = {}

    async def embed(
        self,
        texts: Sequence[str],
        prompt: str | None = None,
        advance: Callable[[int], object] = lambda _: None,
    ) -> Embeddings:
        parts = []
        for batch in constrained_batches(
            texts, MAX_BYTES, _BATCH_SIZE, lambda text: len(json.dumps(text)), strict=False
        ):
            request = {"input": [*batch], "prompt": prompt, "encoding_format": "base64"}
            response = await self._backend.embed(request, self._wanted)
            pin_weights(self._pinned, {"embedder": response.weights})
            parts.append(Embeddings.from_response(response))
            advance(len(batch))
        return Embeddings.join(parts)


async def embed_rows(
    backend: Backend, rows: Mapping[int, str], names: Sequence[str], progress: Progress = False
) -> Embedded:
    """For a new profile. Each text must fit the embedder."""
    embedder = BackendEmbedder(backend)
    # Only a reply says which prompt to use. It also keeps the embedder's start out of the timing.
    first = await embedder.embed([*names, *rows.values(), ""][:1])
    prompt = first.classification_prompt
    by_name, by_row = {}, {}
    if names:
        by_name = dict(zip(names, (await embedder.embed(names, prompt)).vectors, strict=True))
    started = time.perf_counter()
    if rows:
        with report_progress(progress, len(rows), "Embedding") as advance:
            embeddings = await embedder.embed([*rows.values()], prompt, advance)
        by_row = dict(zip(rows, embeddings.vectors, strict=True))
    seconds = (time.perf_counter() - started) / max(1, len(rows))
    return Embedded(first.weights, first.vectors.shape[1], by_row, by_name, seconds, prompt)
