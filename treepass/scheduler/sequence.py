from dataclasses import dataclass, field

import numpy as np
from vllm import SamplingParams
from vllm.v1.request import Request

from speculative import Draft, DraftRequest, Sampling
from speculative.acceptance import Acceptance
from speculative.noise import independent_seed
from speculative.prediction import Prediction
from treepass.payload import Speculation


@dataclass
class DraftedSequence:
    """All the speculation state of one generation, in the scheduler."""

    request: Request
    params: SamplingParams
    speculation: Speculation
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(memory_rounds=16))
    num_new_tokens: int = 0
    """In its latest draft request, and not in the one before."""
    _num_asked_tokens: int = 0

    def __post_init__(self) -> None:
        tokens = self.speculation.prediction
        self.prediction = None if tokens is None else Prediction(tokens)

    def count_room(self, max_model_len: int) -> int:
        """The most draft tokens that the next step could keep, beside its own token."""
        request = self.request
        if request.is_prefill_chunk:
            return 0
        limit = min(max_model_len, request.num_prompt_tokens + request.max_tokens)
        return limit - request.num_tokens - 1

    def predict(self, depth: int) -> Draft:
        assert self.prediction
        return Draft.of([self.prediction.propose(self.request.output_token_ids, depth)])

    def request_draft(self, depth: int, vocab_size: int, allow_tree: bool) -> DraftRequest:
        params, options = self.params, self.speculation.options
        assert params.seed is not None
        self.num_new_tokens = self.request.num_tokens - self._num_asked_tokens
        self._num_asked_tokens = self.request.num_tokens
        seed, top_k = params.seed, params.top_k
        if with_distribution := options.verification == "rejection" and params.temperature > 0:
            seed = independent_seed(seed)
            top_k = min(top_k, options.top_k) if top_k > 0 else options.top_k
        sampling = Sampling(
            seed,
            params.temperature,
            top_k,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.logit_bias,
        )
        return DraftRequest(
            self.request.request_id,
            np.array(self.request.all_token_ids[:], np.int32),
            sampling,
            depth,
            vocab_size,
            options.paths if allow_tree and not self._depends_on_path else 1,
            with_distribution,
            self.request.cache_salt,
        )

    @property
    def _depends_on_path(self) -> bool:
        """vLLM's processors for these take the rows before a row to be its text."""
        params = self.params
        return bool(
            params.structured_outputs
            or params.bad_words
            or params.presence_penalty
            or params.frequency_penalty
            or params.repetition_penalty != 1
            or params.thinking_token_budget is not None
        )
