"""For a field with too many values to list: those that the embedder finds nearest to a context."""

import asyncio
from collections.abc import Mapping, Sequence

import numpy as np

from decision.embedding import Embedder, cut_for_embedder
from decision.schema.field import Field, Shortlist, list_cases
from decision.scoring.pointing.asker import Asker, Search
from decision.scoring.pointing.choices import Option, choose
from treeserve_client.wire.errors import DecisionError, NoEmbedderError, quote
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import FieldAnswer

# Embedded between two chances to keep the work, as a deadline may end a request first.
_BATCH_TEXTS = 4096
# In log-probability, for a unit of cosine. It is more often right than the model alone.
_SIMILARITY_WEIGHT = 10


class ValueIndex:
    """The embeddings of a schema's values. A plan keeps them, so they are made once."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._cases = [
            case
            for field in fields
            if isinstance(field.pointer, Shortlist)
            for case in list_cases([field])
            if len(case.texts) > field.pointer.size
        ]
        self.num_values = sum(len(case.texts) for case in self._cases)
        self._weights: Weights | None = None
        self._parts: dict[str, list[np.ndarray]] = {}
        self._lock = asyncio.Lock()

    async def embed(self, embedder: Embedder | None, texts: Sequence[str]) -> np.ndarray:
        """Gives the vectors of these contexts. Raises `DecisionError`."""
        try:
            if embedder is None:
                raise NoEmbedderError
            found = await embedder.embed([cut_for_embedder(t, "ends") for t in texts] or [""])
            async with self._lock:
                if found.weights != self._weights:
                    self._weights, self._parts = found.weights, {}
                for case in self._cases if texts else ():
                    await self._embed_values(embedder, case)
        except DecisionError as error:
            need = f"schema field {quote(self._cases[0].name)}: its shortlist needs an embedder"
            raise DecisionError.of(error.code, f"{need}: {error.message}") from None
        return found.vectors

    def find_nearest(self, case: Field, vector: np.ndarray | None, count: int) -> list[Option]:
        """Nearest first. Null is always among them."""
        if len(case.texts) <= count:
            order = sorted(range(len(case.texts)), key=lambda n: case.keys[n].casefold())
            return [_make_option(case, index) for index in order]
        similarities = np.concatenate([part @ vector for part in self._parts[case.id]])
        nearest = np.argpartition(-similarities, count)[:count].tolist()
        nearest.sort(key=lambda n: (-similarities[n], case.keys[n]))
        gaps = (similarities[nearest] - similarities[nearest[0]]).tolist()
        biases = {n: _SIMILARITY_WEIGHT * gap for n, gap in zip(nearest, gaps, strict=True)}
        biases |= {case.find(None): 0} if case.allows_null else {}
        return [_make_option(case, index)._replace(bias=bias) for index, bias in biases.items()]

    async def _embed_values(self, embedder: Embedder, case: Field) -> None:
        parts = self._parts.setdefault(case.id, [])
        for first in range(len(parts) * _BATCH_TEXTS, len(case.texts), _BATCH_TEXTS):
            indices = range(first, min(first + _BATCH_TEXTS, len(case.texts)))
            texts = [_write_value(_make_option(case, index)) for index in indices]
            parts.append((await embedder.embed(texts)).vectors.astype(np.float32))


def choose_in_family(
    asker: Asker, family: Sequence[Field], index: ValueIndex, vector: np.ndarray | None
) -> Search[Mapping[str, FieldAnswer]]:
    """Parents come first, and each child is asked once their answers are known."""
    answers: dict[str, FieldAnswer] = {}
    for field in family:
        assert isinstance(field.pointer, Shortlist)
        chosen = {name: answer.value for name, answer in answers.items()}
        case = next((case for case in list_cases([field]) if case.holds(chosen)), None)
        options = index.find_nearest(case, vector, field.pointer.size) if case else [Option(None)]
        answer = yield from choose(asker, case or field, options)
        answers[field.name] = answer.model_copy(update={"shortlist": len(options), "tree": False})
    return answers


def _make_option(case: Field, index: int) -> Option:
    return Option(case.values[index], case.notes[index] if case.notes else "")


def _write_value(option: Option) -> str:
    name = option.key.replace("_", " ")
    return cut_for_embedder(f"{name}: {option.note}" if option.note else name, "head")
