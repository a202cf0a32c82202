"""Each kind of probability that points, from a real engine against `transformers`."""

import json
import math

import numpy as np
import pytest

from decision import pipeline
from decision.documents.pieces import Document
from deployments.formats.rerank import answer_rerank
from tests.support.engines import running
from tests.support.hashes import HashEmbedder
from tests.support.tokenizers import byte_level
from tokentree.tree import count_shared
from treeserve_client.wire.request import DecisionRequest


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_text"])
async def bench(request, tiny_model):
    model = tiny_model(request.param)
    async with running(model) as engine:
        yield Judge(model, engine.as_executor("tiny"))


class Judge:
    def __init__(self, model, executor):
        self.model, self.executor = model, executor

    async def send(self, request):
        return await pipeline.decide(request, self.executor, embedder=HashEmbedder())

    async def ask(self, schema, context, **keys):
        request = DecisionRequest(schema=schema, contexts=[context], **keys)
        return (await self.send(request)).results[0].fields

    def weigh(self, schema, message, replies, **keys):
        """From the whole texts: a softmax wherever their tokens part."""
        prefix = self.executor.model.compiler.compile(
            DecisionRequest(schema=schema, contexts=["a"], **keys)
        ).prompt.prefix
        system = byte_level().decode(prefix).partition("<|im_end|>")[0]
        turns = [system, f"<|im_start|>user\n{message}", "<|im_start|>assistant\n"]
        prompt = "<|im_end|>\n".join(turns)
        paths = [byte_level().encode(prompt + reply, add_special_tokens=False) for reply in replies]
        chances = []
        for path in paths:
            depths = {count_shared(path, other) for other in paths if other is not path}
            chances.append(math.prod(self._choose(path, depth, paths) for depth in depths))
        return np.array(chances)

    def _choose(self, path, depth, paths):
        rivals = {other[depth] for other in paths if other[:depth] == path[:depth]}
        weights = np.exp(self.model.next_logprobs(path[:depth]))
        return weights[path[depth]] / weights[[*rivals]].sum()


def assert_close(found, expected):
    np.testing.assert_allclose(list(found), expected, atol=1e-4)


async def test_a_rows_choices_and_a_shortlist(bench):
    schema, options = {"a": {"choices_from": "o"}}, ["billing", "time", "timer"]
    listed = ", ".join(map(json.dumps, options))
    replies = [json.dumps({"a": option}) for option in options]
    answer = (await bench.ask(schema, {"q": "Which?", "o": options}))["a"]
    expected = bench.weigh(schema, f'Text: "q: Which?"\n\nQuestion: "a": One of: {listed}', replies)
    assert_close(answer.probabilities.values(), expected)

    schema = {"a": {"choices": [f"kind {n}" for n in range(30)], "shortlist": 3}}
    chances = (await bench.ask(schema, "kind 7"))["a"].probabilities
    message = f'Text: "kind 7"\n\nQuestion: "a": One of: {", ".join(map(json.dumps, chances))}'
    vectors = (await HashEmbedder().embed(["kind 7", *chances])).vectors
    expected = bench.weigh(schema, message, [json.dumps({"a": key}) for key in chances])
    expected *= np.exp(10 * vectors[1:] @ vectors[0])
    assert_close(chances.values(), expected / expected.sum())


async def test_long_options_in_both_orders(bench):
    schema, options = {"a": {"choices_from": "o"}}, ["one\nline", "two\nlines"]
    answer = (await bench.ask(schema, {"q": "Which?", "o": options}))["a"]
    listed = 'Option A:\n{}\n\nOption B:\n{}\n\n"a": One of: "A", "B"'
    asked = f'Text: "q: Which?"\n\nQuestion: "a":\n\n{listed}'
    forward, backward = (
        bench.weigh(schema, asked.format(*order), ['{"a": "A"}', '{"a": "B"}'])
        for order in (options, options[::-1])
    )
    expected = np.sqrt(forward * backward[::-1])
    assert_close(answer.probabilities.values(), expected / expected.sum())


async def test_spans_with_and_without_a_pattern(bench):
    def weigh(schema, text, spans):
        replies = [f'{{"a": "{span}"{end}' for span in spans for end in "},"]
        question = (
            ""
            if len(schema) > 1
            else '\n\nQuestion: "a": A name, number or short phrase from the text'
        )
        return bench.weigh(schema, f'Text: "{text}"{question}', replies).reshape(-1, 2).sum(1)

    schema = {"a": {"type": "span", "pattern": "[0-9]+"}}
    chances = (await bench.ask(schema, "10 or 100 or 7"))["a"].probabilities
    assert_close(
        map(chances.get, ["10", "100", "7"]), weigh(schema, "10 or 100 or 7", ["10", "100", "7"])
    )

    # So many spans of so short a text are asked by the catalogue alone.
    schema = {key: {"type": "span"} for key in "abcd"}
    spans = ["low", "low medium", "low medium high", "medium", "medium high", "high"]
    answer = (await bench.ask(schema, "low medium high"))["a"]
    expected = dict(zip(spans, weigh(schema, "low medium high", spans), strict=True))
    assert answer.value == max(expected, key=expected.get)
    assert_close(answer.probabilities.values(), [expected[span] for span in answer.probabilities])


async def test_a_list_of_spans_opens_with_one_or_goes_on_to_it(bench):
    schema = {"a": {"type": "span", "multi": True, "pattern": "[0-9]+"}}
    chances = (await bench.ask(schema, "10 or 7"))["a"].probabilities
    message = (
        'Text: "10 or 7"\n\nQuestion: "a": A list of names, numbers or short phrases from the text'
    )
    openings = ['["10"]', '["10",', '["7"]', '["7",', "[]"]
    first = bench.weigh(schema, message, ['{"a": ' + own for own in openings])
    second = bench.weigh(schema, message, ['{"a": ["10", "10"]', '{"a": ["10", "7"]'])
    expected = [first[0] + first[1], first[2] + first[3] + first[1] * second[1]]
    assert_close(map(chances.get, ["10", "7"]), expected)


async def test_pieces_are_averaged_and_the_best_window_answers(bench):
    lines = [f"The {word} card was charged {n} times. " * 4 for n, word in enumerate("abc")]
    lines, spec = [line.strip() for line in lines], {"choices": ["low", "high"]}
    schema = {"a": spec | {"combine": "mean"}, "b": {"choices": [1, 2], "combine": "best"}}
    text, size = "\n".join(lines), 160
    found = await bench.ask(schema, text, chunk_tokens=size)

    pieces = Document.read(text, bench.executor.model.compiler.encoder, size // 2, set()).cut(size)
    question = 'Question: a\nAllowed values: "low", "high"\n\n'
    question += "Which allowed value matches this text best?"
    replies = ['The best match is "low".', 'The best match is "high".']
    by_piece = [
        bench.weigh(schema, f'Text: "{own.write()}"\n\n{question}', replies, layout="question")
        for own in pieces
    ]
    assert len(pieces) > 1
    sizes = [piece.num_tokens for piece in pieces]
    assert_close(found["a"].probabilities.values(), np.average(by_piece, 0, sizes))

    windows = [window.write() for piece in pieces for window in piece.list_windows(320)]
    ones = [bench.weigh(schema, f'Text: "{own}"', ['{"b": 1}', '{"b": 2}'])[0] for own in windows]
    question = question.replace('a\nAllowed values: "low", "high"', "b\nAllowed values: 1, 2")
    replies = ["The best match is 1.", "The best match is 2."]
    ones += [
        bench.weigh(schema, f'Text: "{own}"\n\n{question}', replies, layout="question")[0]
        for own in windows
    ]
    assert min(abs(found["b"].probabilities["1"] - one) for one in ones) < 1e-4


async def test_evidence(bench):
    schema, sentences = {"a": {"type": "boolean"}}, ["The card.", "The time.", "My stars."]
    answer = (await bench.ask(schema, " ".join(sentences), evidence=3))["a"]
    question = f'The answer for "a" is {json.dumps(answer.value)}.'
    question += " Which sentence of the text shows that? Copy it whole."
    message = f'Text: "{" ".join(sentences)}"\n\nQuestion: {question}'
    expected = bench.weigh(schema, message, [json.dumps({"sentence": own}) for own in sentences])
    chances = {own.text: own.probability for own in answer.evidence}
    assert_close(map(chances.get, sentences), expected)


async def test_reranking(bench):
    asked, documents = [], ["The card.", " ", {"text": "The time."}]

    def send(request):
        asked.append(request)
        return bench.send(request)

    results = (await answer_rerank({"query": "When? " * 40, "documents": documents}, send))[
        "results"
    ]
    [request] = asked
    keys = {"instructions": request.instructions, "layout": "question"}
    question = (
        "Question: answers_query (Whether the text answers the search query.)\n"
        "Allowed values: Yes, No\n\nWhich allowed value matches this text best?"
    )
    expected = [
        bench.weigh(request.schema_, f'Text: "{text}"\n\n{question}', ["Yes.", "No."], **keys)[0]
        for text in request.contexts
    ]
    scores = {own["index"]: own["relevance_score"] for own in results}
    assert_close([scores[0], scores[2], scores[1]], [*expected, 0])
    assert [*scores.values()] == sorted(scores.values(), reverse=True)
