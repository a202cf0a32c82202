import pytest

from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from tests.support.tokenizers import byte_level
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest


def request(*names, context="text", **options):
    schema = {name: {"type": "boolean"} for name in names}
    return DecisionRequest(contexts=[context], schema=schema, **options)


def test_a_schema_is_compiled_once():
    compiler = Compiler(TokenizerSpec.of(byte_level(), 2047))
    plan = compiler.compile(request("a", "b"))
    assert compiler.compile(request("a", "b", context="other", trace=True)) is plan
    assert compiler.compile(request("b", "a")) is not plan
    assert compiler.compile(request("a", "b", instructions="Be strict.")) is not plan
    assert compiler.compile(request("a", "b", mode="greedy")) is not plan


def test_the_cache_is_bounded():
    compiler = Compiler(TokenizerSpec.of(byte_level(), 2047), max_cached_tokens=5000)
    plans = [compiler.compile(request(f"f{n}")) for n in range(10)]
    assert compiler.compile(request("f9")) is plans[9]
    assert compiler.compile(request("f0")) is not plans[0]


def test_an_unknown_prompt_version_is_refused():
    with pytest.raises(
        InvalidRequestError, match="prompt_version: 99 is unknown; this server has 1"
    ):
        Compiler(TokenizerSpec.of(byte_level(), 2047)).compile(request("a", prompt_version=99))


@pytest.mark.parametrize(("length", "unit"), [(3000, "tokens"), (10**7, "bytes")])
def test_a_catalogue_past_the_window_is_blamed_on_the_schema(length, unit):
    with pytest.raises(InvalidRequestError, match=f"^schema: .* {unit}, .* window of 2,048 tokens"):
        Compiler(TokenizerSpec.of(byte_level(), 2047)).compile(
            request("a", instructions="~" * length)
        )
