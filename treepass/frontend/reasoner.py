from dataclasses import dataclass

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from speculative.target.sequence import Speculation
from tokentree.scorer import Attachments, Reasoning, Thought
from treepass.frontend.inputs import EngineInputs
from treepass.messages.payload import speculation_args


@dataclass(frozen=True)
class EngineReasoner:
    inputs: EngineInputs
    speculation: Speculation | None = None
    request_id: str | None = None

    async def reason(
        self, prompt: list[int], reasoning: Reasoning, attachments: Attachments
    ) -> Thought:
        params = SamplingParams(
            max_tokens=reasoning.max_tokens,
            temperature=0,
            stop=list(reasoning.stops),
            skip_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args=speculation_args(self.speculation) if self.speculation else None,
        )
        output = await self.inputs.run(prompt, params, attachments, self.request_id)
        completion = output.outputs[0]
        tokens = list(completion.token_ids)
        if completion.finish_reason == "stop" and not isinstance(completion.stop_reason, str):
            tokens.pop()  # the end of the turn
        tokens = self._trim(tokens, reasoning.stops)
        return Thought(tokens, self._decode(tokens).strip(), output.num_cached_tokens or 0)

    def _trim(self, tokens: list[int], stops: tuple[str, ...]) -> list[int]:
        """vLLM cuts a stop from the text, but leaves its tokens."""
        text = self._decode(tokens)
        length = min((text.index(stop) for stop in stops if stop in text), default=len(text))
        while tokens and (
            len(self._decode(tokens)) > length or self._decode(tokens[-1:]).isspace()
        ):
            tokens = tokens[:-1]
        return tokens

    def _decode(self, tokens: list[int]) -> str:
        return self.inputs.llm.get_tokenizer().decode(tokens, skip_special_tokens=False)
