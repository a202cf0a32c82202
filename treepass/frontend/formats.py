"""Has vLLM write a trained format's prompts, and tokenises them so that users' text stays text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from typing import Any, cast

from more_itertools import chunked
from PIL import Image
from vllm.entrypoints.openai.decisions import knowline, strategies
from vllm.entrypoints.openai.decisions.question_types import (
    Question,
    StructuredDecisionError,
    build_question,
)
from vllm.inputs import TextPrompt
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from decision.prompt.encoder import Encoder
from decision.prompt.formats import (
    FormatSpec,
    Questionnaire,
    Rendering,
    Renderings,
    State,
    TypedQuestion,
)
from decision.prompt.tokenizer import TokenizerSpec
from tokentree.threads import run_in_thread, with_checkpoints
from tokentree.tree import count_shared
from treepass.frontend.batching_tokenizer import BatchingTokenizer
from treeserve_client.wire.errors import InvalidRequestError

# Few, as each takes the interpreter's lock from the loop that feeds the engine.
_RENDERING_THREADS = ThreadPoolExecutor(2, "formats")


def make_writer(llm: AsyncLLM, format_: FormatSpec, spec: TokenizerSpec) -> "StrategyWriter":
    kind = _KnowLineWriter if format_.name == "knowline" else _NextTokenWriter
    writer = kind(llm, format_, spec)
    if format_.is_default:
        writer.check()
    return writer


class StrategyWriter(ABC):
    """A `FormatWriter`. What vLLM calls a strategy also runs the prompts, which we do ourselves."""

    def __init__(self, llm: AsyncLLM, format_: FormatSpec, spec: TokenizerSpec) -> None:
        self._llm, self._format, self._spec = llm, format_, spec

    def check(self) -> None:
        """Raises if the model's tokenizer does not suit the format."""
        question = TypedQuestion("trial", "noul", "Is this a greeting?", None)
        self._render_all(Questionnaire([question], [State("Hello")]))

    async def render(self, questionnaire: Questionnaire) -> Renderings:
        return await run_in_thread(self._render_all, questionnaire, threads=_RENDERING_THREADS)

    @abstractmethod
    def _make_strategy(self, context: strategies.ReadContext) -> strategies.ReadStrategy: ...

    @abstractmethod
    def _list_labels(self, question: Question) -> list[list[int]]: ...

    @abstractmethod
    def _write(self, state: State, questions: list[Question], instructions: str) -> list[list[int]]:
        """Each question's prompt. All the texts are sealed."""

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._spec)

    @cached_property
    def _strategy(self) -> Any:
        llm = self._llm
        renderer = OnlineRenderer(llm.model_config, llm.renderer, request_logger=None)
        try:
            return self._make_strategy(strategies.ReadContext(llm, renderer))
        except ValueError as error:
            problem = f"this model cannot take the {self._format.name} format: {error}"
            raise InvalidRequestError(problem) from None

    def _render_all(self, questionnaire: Questionnaire) -> Renderings:
        try:
            questions = list(map(self._build, with_checkpoints(questionnaire.questions)))
            labels = list(map(self._list_labels, questions))
        except StructuredDecisionError as error:
            raise InvalidRequestError(self._encoder.unseal(str(error))) from None
        instructions = self._encoder.seal(questionnaire.instructions)
        renderings: Renderings = []
        for state in questionnaire.states:
            try:
                context, paths = self._render(state, questions, instructions)
                renderings.append(Rendering(context, paths, labels))
            except StructuredDecisionError as error:
                renderings.append(InvalidRequestError(str(error)))
        return renderings

    def _build(self, sent: TypedQuestion) -> Question:
        instructions, criteria = self._encoder.seal([sent.instructions, sent.criteria])
        limit, types = self._format.max_options, self._strategy.question_types
        return build_question(sent.name, sent.type, instructions, criteria, limit, True, types)

    def _render(
        self, state: State, questions: list[Question], instructions: str
    ) -> tuple[list[int], list[tuple[int, ...]]]:
        sealed = state._replace(value=self._strategy.render_state(self._encoder.seal(state.value)))
        # As many as vLLM takes in a request. KnowLine words each by the length of all of these.
        groups = chunked(questions, self._strategy.limits().max_questions)
        prompts = list(chain(*(self._write(sealed, group, instructions) for group in groups)))
        if (longest := max(map(len, prompts))) > (
            window := self._llm.model_config.max_model_len - 1
        ):
            raise StructuredDecisionError(
                f"its prompt in the {self._format.name} format has {longest:,} tokens, and the"
                f" model's window holds {window:,}"
            )
        # The first and the last in order share what all do. Every path keeps a token.
        num_shared = count_shared(min(prompts)[:-1], max(prompts)[:-1])
        return prompts[0][:num_shared], [tuple(prompt[num_shared:]) for prompt in prompts]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoder = self._encoder
        return encoder.encode_all([encoder.unseal(encoder.trust(text)) for text in texts])


class _NextTokenWriter(StrategyWriter):
    """The letter format and Liquid's, which put a state and one question in a user's message."""

    def _make_strategy(self, context: strategies.ReadContext) -> strategies.ReadStrategy:
        is_liquid = self._format.name == "liquid"
        return (strategies.LiquidStrategy if is_liquid else strategies.NextTokenStrategy)(context)

    def _list_labels(self, question: Question) -> list[list[int]]:
        return cast(list[list[int]], self._strategy._label_groups(question))

    def _write(self, state: State, questions: list[Question], instructions: str) -> list[list[int]]:
        # Only their placeholders are wanted. The scorer reads the real ones, once.
        images = [{"type": "image_pil", "image_pil": Image.new("RGB", (1, 1))}] * state.num_images
        system = [{"role": "system", "content": instructions}] if instructions else []
        request = strategies.ReadPromptRequest(chat_template_kwargs={"tokenize": False})
        params = request.build_chat_params()
        texts = []
        for question in with_checkpoints(questions):
            text = self._strategy._content(state.value, question)
            content = [*images, {"type": "text", "text": text}] if images else text
            messages: list[Any] = [*system, {"role": "user", "content": content}]
            _, prompt = self._llm.renderer.render_messages(messages, params)
            texts.append(cast(TextPrompt, prompt)["prompt"])
        return self._encode(texts)


class _KnowLineWriter(StrategyWriter):
    def _make_strategy(self, context: strategies.ReadContext) -> strategies.ReadStrategy:
        strategy = strategies.KnowLineStrategy(context)
        # Now, before a server sets its own chat template for generation.
        self._template_kwargs = strategy._template_kwargs(None)
        return strategy

    def _list_labels(self, question: Question) -> list[list[int]]:
        return [[self._strategy.label_token[label]] for label in question.labels]

    def _write(self, state: State, questions: list[Question], instructions: str) -> list[list[int]]:
        prompts: list[Any] = knowline.render_prompts(
            cast(Any, BatchingTokenizer(self._strategy.tokenizer, self._encode)),
            state.value,
            questions,
            template_kwargs=self._template_kwargs,
            twice_max_tokens=self._strategy.twice_max_tokens,
        )
        return [prompt.tokens for prompt in prompts]
