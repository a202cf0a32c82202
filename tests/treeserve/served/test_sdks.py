import json
import subprocess

import openai
import pytest
import typesafe_sdk
from backports import zstd
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient

from tests.support.servers import SCRIPTS

TEXT = "Charged twice. Refund me today."
REFUND = {"type": "predicate", "instructions": "Do they want a refund?"}


@pytest.fixture
def create(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)
    return lambda questions, input=TEXT: client.decisions.create(
        model="gpt-6-luna", input=input, questions=questions
    )


@pytest.fixture
def typesafe(server):
    with TypeSafeClient(api_key=server.key, base_url=server.url, timeout=600) as client:
        yield client


def test_jevcompat_passes_every_must_and_should(server, tmp_path):
    report = tmp_path / "report.json"
    command = [SCRIPTS / "jevcompat", "test", server.url, "--key", server.key, "--json", report]
    process = subprocess.run([*command, "--timeout", "600"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    statuses = {r["id"]: r["status"] for r in json.loads(report.read_text())["results"]}
    # Neither arises: this server has a key, and answers to any model's name.
    del statuses["auth.ignored-when-off"], statuses["errors.shape"]
    assert set(statuses.values()) == {"pass"}, process.stdout


def test_both_formats_give_the_question_layouts_probabilities(server, typesafe, create):
    teams, levels = {"billing": "Money", "other": None}, ["calm", "cross", "furious"]
    schema = {
        "a": {"type": "boolean", "question": "Refund?"},
        "b": {"choices": teams, "question": "Team?"},
        "c": {"choices": levels, "question": "Mood?"},
    }
    [result] = server.decide(schema, [TEXT], layout="question")
    refund, team, mood = (field["probabilities"] for field in result["fields"].values())
    score = mood["cross"] + 2 * mood["furious"]
    expected = pytest.approx([refund["true"], team["billing"], score], abs=1e-4)

    questions = {
        "mood": Score(instructions="Mood?", criteria=levels),
        "refund": Noul(instructions="Refund?"),
        "team": Choice(instructions="Team?", criteria=teams),
    }
    answers = typesafe.system_one(state=TEXT, questions=questions).answers
    billing = answers["team"].probabilities["billing"]
    assert [answers["refund"].noul, billing, answers["mood"].score] == expected

    choices = [{"value": "billing", "description": "Money"}, {"value": "other"}]
    refund, team, mood = create(
        [
            {"type": "predicate", "instructions": "Refund?", "name": "x"},
            {"type": "choice", "instructions": "Team?", "choices": choices, "name": "x"},
            {"type": "score", "instructions": "Mood?", "levels": [{"label": x} for x in levels]},
        ]
    ).answers
    assert [refund.probability, team.probabilities[0].probability, mood.score] == expected
    assert [refund.name, team.name, mood.name] == ["x", "x", None]


def test_400_questions_keep_their_order_and_leave_each_other_alone(create):
    questions = [REFUND | {"instructions": f"Is it {n % 7}?", "name": str(n)} for n in range(400)]
    answers = create(questions).answers
    assert [answer.name for answer in answers] == [str(n) for n in range(400)]
    alone = [create([question]).answers[0].probability for question in questions[:7]]
    assert [a.probability for a in answers] == pytest.approx((alone * 58)[:400], abs=1e-4)


def test_255_typed_choices(create):
    values = [True, "true", *map(str, range(253))]
    question = {
        "type": "choice",
        "instructions": "Which?",
        "choices": [{"value": v} for v in values],
    }
    [answer] = create([question]).answers
    assert [option.value for option in answer.probabilities] == values
    assert sum(option.probability for option in answer.probabilities) == pytest.approx(1)


def test_every_part_of_a_conversation_counts(create):
    items = [
        {"role": "developer", "content": "Be strict."},
        {"role": "user", "content": [{"type": "input_json", "data": {"paid": 2}}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"role": "assistant", "content": None},
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Two charges."},
    ]
    whole = create([REFUND], items).usage.input_tokens
    for n in range(len(items)):
        assert create([REFUND], items[:n] + items[n + 1 :]).usage.input_tokens < whole


@pytest.mark.parametrize(
    ("questions", "input", "cause"),
    [
        ([REFUND], [{"role": "user", "content": [{"type": "input_file"}]}], "not 'input_file'"),
        ([REFUND], "~" * 20_000, "input has 20,000 tokens"),
        ([REFUND] * 401, TEXT, "at most 400"),
        ([REFUND | {"type": "choice", "choices": [{"value": "a"}] * 2}], TEXT, r"questions\[0\]"),
    ],
    ids=["file", "long", "many", "repeated"],
)
def test_openai_errors_name_their_cause(create, questions, input, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(questions, input)


def test_typesafe_errors_and_models(typesafe):
    assert [model.name for model in typesafe.models.list().models] == ["tiny"]
    with pytest.raises(typesafe_sdk.TypeSafeAPIError, match="state has 20,000 tokens"):
        typesafe.system_one(state="~" * 20_000, questions={"q": Noul(instructions="Is it?")})


@pytest.mark.parametrize(
    ("body", "status"),
    [(zstd.compress(b" " * 2**25), 413), (b"plain", 400)],
    ids=["large", "invalid"],
)
def test_a_compressed_body_is_checked(server, body, status):
    response = server.post("/v1/systemone", {"Content-Encoding": "zstd"}, content=body)
    assert response.status_code == status
    assert "the body is" in response.json()["detail"]["message"]
