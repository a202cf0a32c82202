"""Python types as schemas, and answers in those types."""

from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator
from typing_extensions import TypedDict

from treeserve_client import Client

TEXTS = [f"text {n}" for n in range(12)]


class Team(Enum):
    BILLING = "billing"
    SALES = "sales"
    LEGAL = "legal"


class Desk(Enum):
    SALES = "sales"
    PRESS = "press"


Tone = StrEnum("Tone", ["calm", "angry", "sad"])
Stars = IntEnum("Stars", ["one", "two", "three"])
Open = Literal[Team.BILLING, Team.SALES]


class Bill(BaseModel):
    team: Literal[Team.BILLING]
    copy_to: Literal[Team.SALES]


class Sale(BaseModel):
    team: Literal[Team.SALES]
    copy_to: Literal[Desk.SALES]


@dataclass
class Sender:
    team: Open


class Receiver(TypedDict):
    team: Open


@pytest.fixture(scope="module")
def client(url):
    with Client(url) as client:
        yield client


def test_a_literal_of_members_is_answered_wherever_it_stands(client):
    class Ticket(BaseModel):
        model_config = ConfigDict(strict=True)

        team: Open = Field(alias="Team")
        second: Open | None = Field(None, validation_alias=AliasChoices("backup", "other"))
        either: bool | Literal[Team.LEGAL]
        tone: Literal[Tone.calm, Tone.angry]
        stars: Literal[Stars.one, Stars.two]
        whole: Desk
        tags: set[Open]
        sender: Sender
        receiver: Receiver
        tagged: Annotated[Bill | Sale, Field(discriminator="team")]
        untagged: Bill | Sale

    answers = client.decide(Ticket, TEXTS, demonstrations=False)
    plain = client.decide(Ticket.model_json_schema(), TEXTS, demonstrations=False)
    for answer, expected in zip(answers, plain, strict=True):
        ticket, decision = answer.value, expected.value
        assert ticket.team is Team(decision["Team"])
        assert ticket.second is (decision["backup"] and Team(decision["backup"]))
        assert (ticket.tone, ticket.stars) == (decision["tone"], decision["stars"])
        assert (type(ticket.tone), type(ticket.stars)) == (Tone, Stars)
        assert ticket.tags == set(map(Team, decision["tags"]))
        assert ticket.sender.team is Team(decision["sender"]["team"])
    assert {answer.value.either for answer in answers} == {True, False, Team.LEGAL}
    assert {answer.value.untagged.copy_to for answer in answers} == {Team.SALES, Desk.SALES}


def test_a_validator_still_sees_a_member(client):
    class Ticket(BaseModel):
        team: Open

        @field_validator("team")
        @classmethod
        def refuse(cls, team):
            raise ValueError(f"{team.name} is closed")

    [answer] = client.decide(Ticket, ["a"])
    name = answer.fields["team"].value.upper()
    assert str(answer.error) == f"Ticket refused the answer: team: {name} is closed"


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (Team, set(Team)),
        (Open, {Team.BILLING, Team.SALES}),
        (Literal[Tone.calm, Tone.sad], {Tone.calm, Tone.sad}),
        (Literal[Stars.one, Stars.two], {Stars.one, Stars.two}),
        (Literal["yes", "no"], {"yes", "no"}),
        (bool, {True, False}),
    ],
)
def test_one_fields_type_is_a_schema(client, schema, values):
    example = {"context": "a", "decision": min(values, key=str)}
    answers = client.decide(schema, TEXTS, examples=[example])
    assert {repr(answer.value) for answer in answers} == set(map(repr, values))
    assert list(answers[0].probabilities) == ["answer"]


@pytest.mark.parametrize(
    "schema", [Path("a.json"), "schema.json", ["yes", "no"], Sale.model_construct()]
)
def test_what_is_no_schema_is_named(client, schema):
    with pytest.raises(TypeError, match="the schema must be a pydantic model"):
        client.decide(schema, TEXTS)
