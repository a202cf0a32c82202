import zlib
from contextlib import nullcontext

import numpy as np

from decision.embedding import Embeddings
from tokentree.scorer import NO_ATTACHMENTS, Scores
from treeserve_client.wire.profile import Weights


class HashScorer:
    """Stands in for a model where only the logic around it is tested: scores hash the tokens."""

    max_tokens = 2047

    def __init__(self, vocab_size=512):
        self.vocab_size, self.calls = vocab_size, []

    def next_logprobs(self, tokens):
        rng = np.random.default_rng(zlib.crc32(np.array(tokens)))
        logits = 2 * rng.standard_normal(self.vocab_size)
        return logits - np.logaddexp.reduce(logits)

    async def score(self, context, query, prefix_len=0, attachments=NO_ATTACHMENTS):
        self.calls.append((context, query, attachments.cache_salt))
        assert len(context) + query.depth <= self.max_tokens
        context = [*(attachments.adapter or "").encode(), *context]
        rows = [self.next_logprobs([*context, *f.path])[list(f.choices)] for f in query.forks]
        return Scores(np.concatenate([[], *rows], dtype=np.float32), 0, len(query.tree))

    def open_images(self, tokens, images, max_tokens, cache_salt):
        """Each image adds one token, which is its hash."""
        return nullcontext(([*tokens, *map(zlib.crc32, images.files)], images.files))


class HashEmbedder:
    """The same for an embedder: a text's vector is the sum of a random one for each word."""

    width = 48

    def __init__(self, name="words"):
        self.weights, self.texts = Weights(model=name, revision="1"), []

    async def embed(self, texts, prompt=None):
        self.texts += texts
        words = [text.split() or [""] for text in texts]
        vectors = np.array([sum(map(self._draw, own)) for own in words], np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return Embeddings(self.weights, vectors, [*map(len, words)], [False] * len(texts))

    def _draw(self, word):
        return np.random.default_rng(zlib.crc32(word.encode())).standard_normal(self.width)
