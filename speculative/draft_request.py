from dataclasses import dataclass

from tokentree.tree import Ints


@dataclass(frozen=True)
class Sampling:
    """Whoever samples with these, at one position, draws the same noise."""

    seed: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None


@dataclass(frozen=True)
class Grammar:
    """In the terms of vLLM's structured outputs."""

    backend: str
    kind: str
    spec: str
    stop_tokens: frozenset[int]
    start: int
    """Where in the text it begins to apply."""


@dataclass(frozen=True)
class DraftRequest:
    """All that a drafter needs to open one sequence, so that any replica can take it over."""

    sequence_id: str
    text: Ints
    sampling: Sampling
    depth: int
    """The longest draft that the sequence takes."""
    vocab_size: int
    """The target's. It may be padded otherwise than the drafter's."""
    paths: int = 1
    with_distribution: bool = False
    cache_salt: str | None = None
    grammar: Grammar | None = None
    reads_in_turn: bool = False
    """Whether the text is read only while its target waits. Two models that compute on the same
    cores at once slow each other tenfold."""
