from enum import IntEnum
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, field_validator

from treeserve import AsyncClient, Client, InvalidRequestError, UnauthorizedError


class Priority(IntEnum):
    LOW = 1
    HIGH = 2


class Sender(BaseModel):
    is_angry: bool


class Ticket(BaseModel):
    model_config = ConfigDict(strict=True)

    priority: Priority
    tags: set[Literal["card", "loan"]]
    sender: Sender | None


def test_answers_are_instances_and_one_bad_text_fails_alone(server):
    texts = [f"text {n}" for n in range(60)]
    expected = server.decide(Ticket.model_json_schema(), texts)
    bad = {3: "", 20: "~" * 20_000, 21: None, 50: "~" * 17_000_000}
    with Client(server.url, api_key=server.key) as client:
        answers = client.decide(Ticket, (bad.get(n, text) for n, text in enumerate(texts)))
    assert {n for n, answer in enumerate(answers) if answer.error} == set(bad)
    for n in set(range(60)) - set(bad):
        assert answers[n].value == Ticket.model_validate(expected[n]["decision"], strict=False)
        chances = {name: field["probability"] for name, field in expected[n]["fields"].items()}
        assert answers[n].probabilities == pytest.approx(chances, abs=1e-4)
    with pytest.raises(InvalidRequestError, match="the text has 20,000 tokens"):
        _ = answers[20].value


async def test_async_with_a_plain_schema_and_more_texts_than_a_request_holds(
    server, key_in_environment
):
    async with AsyncClient(server.url) as client:
        answers = await client.decide({"kind": {"const": "a"}}, map(str, range(5000)))
    assert [answer.value for answer in answers] == [{"kind": "a"}] * 5000


def test_a_models_own_validator_fails_only_its_text(server):
    class Fussy(BaseModel):
        kind: Literal["a"]

        @field_validator("kind")
        @classmethod
        def refuse(cls, _):
            raise ValueError("never")

    [answer] = Client(server.url, api_key=server.key).decide(Fussy, ["text"])
    assert str(answer.error) == "Fussy refused the answer: kind: never"


def test_what_is_no_texts_fault_is_raised(server):
    client = Client(server.url, api_key=server.key)
    with pytest.raises(InvalidRequestError, match="'name': free text cannot be scored"):
        client.decide({"name": {"type": "string"}}, ["a", "b", "c"])
    with pytest.raises(TypeError, match="in a list"):
        client.decide(Ticket, "one text")
    with pytest.raises(UnauthorizedError):
        Client(server.url, api_key="wrong").decide(Ticket, ["a"])
