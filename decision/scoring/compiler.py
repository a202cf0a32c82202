import hashlib
import json
from threading import Condition
from typing import Any, TypeVar

from cachetools import LRUCache, cached

from decision.prompt.encoder import Encoder
from decision.prompt.formats import FormatSpec
from decision.prompt.layout import PromptBuilder
from decision.prompt.tokenizer import TokenizerSpec
from decision.prompt.typed_questions import VerbatimRequest
from decision.prompt.wordings import DEFAULT_VERSION, WORDINGS
from decision.schema.field import SpanSpec, list_fixed
from decision.schema.order import Order
from decision.schema.parse import read_fields
from decision.schema.screening import Screening
from decision.scoring.format_plan import FormatPlan
from decision.scoring.plan import Plan
from decision.scoring.states import Reading
from treeserve_client.wire.errors import InvalidRequestError, quote
from treeserve_client.wire.request import Task

AnyTask = TypeVar("AnyTask", bound=Task)

# The cache is bounded in tokens, as plans differ in size ten thousandfold.
_MAX_CACHED_TOKENS = 4_000_000
_PLAN_OVERHEAD_TOKENS = 1000


class Compiler:
    """Compiles each schema once for one model. Safe to call from several threads."""

    def __init__(self, spec: TokenizerSpec, max_cached_tokens: int = _MAX_CACHED_TOKENS) -> None:
        self.spec = spec
        self.encoder = Encoder(spec)
        self._earlier_encoder = spec.earlier and Encoder(spec.earlier)
        plans = LRUCache[bytes, Any](max_cached_tokens, lambda p: p.size + _PLAN_OVERHEAD_TOKENS)
        remember = cached(plans, _fingerprint, condition=Condition())
        self._find_plan = remember(self._compile)
        self.compile_format = remember(self._compile_format)

    def compile(self, request: Task, order_number: int = 0, reading: Reading | None = None) -> Plan:
        return self._find_plan(settle(request), order_number, reading or Reading())

    def _compile_format(self, request: Task, format_: FormatSpec, reading: Reading) -> FormatPlan:
        return FormatPlan(request, format_, self.encoder, self.spec, reading)

    def _compile(self, request: Task, order_number: int, reading: Reading) -> Plan:
        assert isinstance(request.prompt_version, int)
        kind = WORDINGS[request.prompt_version][request.layout]
        fields = read_fields(request)
        if isinstance(request, Screening):
            fields = request.choose_fields(fields)
        spans = [field for field in fields if isinstance(field.pointer, SpanSpec)]
        wording = kind(
            list_fixed(fields),
            Order(order_number, request.permutations),
            spans=spans,
            has_examples=bool(request.examples),
        )
        spec = self.spec.for_version(request.prompt_version)
        encoder = self.encoder if spec is self.spec else self._earlier_encoder
        assert encoder
        return Plan(request, fields, PromptBuilder(encoder, spec, wording, request), reading)


def settle(request: AnyTask) -> AnyTask:
    """With a prompt version and a scoring: its own, or else its profile's, or else the default."""
    request = request.inherit_from_profile()
    version = DEFAULT_VERSION if request.prompt_version is None else request.prompt_version
    if version not in WORDINGS:
        asked, known = quote(version), ", ".join(map(str, WORDINGS))
        raise InvalidRequestError(f"prompt_version: {asked} is unknown; this server has {known}")
    return request.model_copy(
        update={"prompt_version": version, "scoring": request.scoring or "forks"}
    )


def _fingerprint(request: Task, variant: int | FormatSpec, reading: Reading) -> bytes:
    inputs: list[object] = [request.schema_, request.instructions, request.layout]
    inputs += [request.prompt_version]
    inputs += [[(example.context, example.decision) for example in request.examples]]
    inputs += [request.demonstrations, request.reasoning_tokens, request.scoring]
    inputs += [request.mode, request.tree_max, bool(request.calibration)]
    inputs += [bool(request.evidence), bool(request.truncate), request.is_cascade]
    inputs += [sorted(request.roots or ()) if isinstance(request, Screening) else None]
    inputs += [variant, request.permutations, reading]
    if isinstance(request, VerbatimRequest) and isinstance(variant, FormatSpec):
        inputs += [request.questions]
    inputs += [request.model]  # a plan keeps the lean that it measured, which an adapter changes
    inputs += [request.prompt_cache_key]  # or its speed would tell of another partition's schemas
    return hashlib.sha256(json.dumps(inputs, default=repr).encode()).digest()
