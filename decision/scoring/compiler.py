import hashlib
import json
from collections.abc import Mapping
from threading import Condition

from cachetools import LRUCache, cached

from decision.errors import InvalidRequestError, quote
from decision.prompt.encoder import Encoder
from decision.prompt.layout import PromptBuilder
from decision.prompt.tokenizer import TokenizerSpec
from decision.prompt.wording import WORDINGS, Wording
from decision.request import DecisionRequest
from decision.schema.order import Order
from decision.scoring.plan import Plan

# The cache is bounded in tokens, as plans differ in size ten thousandfold.
_MAX_CACHED_TOKENS = 4_000_000
_PLAN_OVERHEAD_TOKENS = 1000


class Compiler:
    """Compiles each schema once for one model. Safe to call from several threads."""

    def __init__(
        self,
        spec: TokenizerSpec,
        wordings: Mapping[int, Wording] = WORDINGS,
        max_cached_tokens: int = _MAX_CACHED_TOKENS,
    ) -> None:
        self._encoder = Encoder(spec)
        self._spec = spec
        self._wordings = wordings
        plans = LRUCache[bytes, Plan](max_cached_tokens, lambda p: p.size + _PLAN_OVERHEAD_TOKENS)
        self.compile = cached(plans, self._fingerprint, condition=Condition())(self._compile)

    def resolve_version(self, request: DecisionRequest) -> int:
        version = request.prompt_version
        if version is None and request.calibration:
            version = request.calibration.setup.prompt_version
        if version is None:
            return max(self._wordings)
        if version not in self._wordings:
            asked, known = quote(version), ", ".join(map(str, self._wordings))
            raise InvalidRequestError(
                f"prompt_version: {asked} is unknown; this server has {known}"
            )
        return version

    def _fingerprint(self, request: DecisionRequest, order_number: int = 0) -> bytes:
        version = self.resolve_version(request)
        inputs = [request.schema_, request.instructions, request.layout, version]
        inputs += [request.mode, request.tree_max, bool(request.calibration)]
        inputs += [order_number, request.permutations]
        return hashlib.sha256(json.dumps(inputs, default=repr).encode()).digest()

    def _compile(self, request: DecisionRequest, order_number: int = 0) -> Plan:
        wording, spec = self._wordings[self.resolve_version(request)], self._spec
        builder = PromptBuilder(self._encoder, spec.frame, wording, spec.max_tokens)
        return Plan(request, builder, Order(order_number, request.permutations))
