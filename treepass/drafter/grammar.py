"""Keeps a drafter's guesses within a request's grammar."""

from concurrent.futures import Future

from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import (
    StructuredOutputGrammar,
    StructuredOutputOptions,
)
from xgrammar import allocate_token_bitmask

from speculative.drafter.sequence import DraftBranch
from speculative.protocol import Grammar
from tokentree.tree import Ints


class GrammarMatcher:
    """Follows one sequence's text. It compiles in a thread."""

    def __init__(self, manager: StructuredOutputManager, grammar: Grammar) -> None:
        self._num_matched = grammar.start
        self._vocab_size = manager.vllm_config.model_config.get_vocab_size()
        # Outlines cannot go back in an engine that verifies no drafts.
        backend = manager._get_backend(grammar.backend.replace("outlines", "xgrammar"))
        self.compiled: Future[StructuredOutputGrammar] = manager.executor.submit(
            backend.compile_grammar,
            StructuredOutputOptions[grammar.kind],
            grammar.spec,
            stop_token_ids=set(grammar.stop_tokens),
        )
        self._is_lost = False

    def make_mask(self, branch: DraftBranch) -> Ints | None:
        """A bit for each token that may follow the branch. None where anything may."""
        if self._is_lost or self.compiled.exception():
            return None
        matcher, text = self.compiled.result(), branch.sequence.text
        if new := text[self._num_matched :]:
            self._num_matched, self._is_lost = len(text), not matcher.accept_tokens("", new)
        mask, num_accepted = None, 0
        for token in branch.tokens:
            if matcher.is_terminated() or not matcher.accept_tokens("", [token]):
                break
            num_accepted += 1
        if num_accepted == len(branch.tokens) and not matcher.is_terminated():
            bitmask = allocate_token_bitmask(1, self._vocab_size)
            matcher.fill_bitmask(bitmask, 0)
            mask = bitmask[0].numpy()
        if num_accepted:
            matcher.rollback(num_accepted)
        return mask
