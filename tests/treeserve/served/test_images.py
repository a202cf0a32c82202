"""Images and records through a real server, in each format."""

import csv
import json
from functools import partial

import openai
import pytest
from typesafe_sdk import Image, Noul, TypeSafeAPIError, TypeSafeClient

from tests.support.images import as_parts, draw_noise
from tests.support.replay import assert_replays
from treeserve_client.wire.contexts import make_image_part

WIDE, TALL = draw_noise(0, 128, 64), draw_noise(1, 64, 128)
SCHEMA = {"is_cat": {"type": "boolean", "question": "Is it a cat?"}}


def find_chance(server, *pieces):
    [result] = server.decide(SCHEMA, [as_parts(*pieces)], layout="question")
    return pytest.approx(result["fields"]["is_cat"]["probabilities"]["true"], abs=1e-5)


@pytest.mark.parametrize("layout", ["catalogue", "question"])
def test_a_decision_on_images_replays_in_transformers(server, tiny_model, layout):
    model, files = tiny_model("idefics3"), [WIDE, TALL]
    context = as_parts("Before:", WIDE, "After:", TALL)
    body = {"schema": SCHEMA, "contexts": [context], "layout": layout, "trace": True}
    response = server.post("/v1/decision", json=body).raise_for_status().json()
    assert_replays(response, partial(model.next_logprobs, files=files))


def test_a_bad_image_fails_only_its_own_context(server):
    contexts = [as_parts(WIDE[:300]), as_parts(WIDE), {"subject": "Hello"}, as_parts(b"text")]
    cut, whole, record, text = server.decide(SCHEMA, contexts, on_error="item")
    assert cut["error"]["message"].startswith("contexts[0] has an image that cannot be decoded")
    assert text["error"]["message"].startswith("contexts[3] has an image that is not PNG")
    assert whole["usage"]["context_tokens"] > record["usage"]["context_tokens"]
    response = server.post("/v1/decision", json={"schema": SCHEMA, "contexts": contexts[:2]})
    assert (response.status_code, response.json()["error"]) == (400, cut["error"])


def test_openais_sdk_sends_images(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)

    def ask(url, role="user"):
        parts = [{"type": "input_text", "text": "Look:"}, {"type": "input_image", "image_url": url}]
        questions = [{"type": "predicate", "instructions": "Is it a cat?"}]
        messages = [{"role": role, "content": parts}]
        return client.decisions.create(model="any", input=messages, questions=questions).answers[0]

    url = make_image_part(WIDE)["image_url"]["url"]
    assert ask(url).probability == find_chance(server, "Look:", WIDE)
    assert ask(url).probability != find_chance(server, "Look:", TALL)
    with pytest.raises(openai.BadRequestError, match=r"input has an image .* fetches none"):
        ask(f"{server.url}/cat.png")
    with pytest.raises(openai.BadRequestError, match="instructions take no image"):
        ask(url, role="developer")


def test_typesafes_sdk_sends_images(server):
    wide, tall, cat = Image(WIDE), Image(TALL), {"q": Noul(instructions="Is it a cat?")}
    with TypeSafeClient(api_key=server.key, base_url=server.url, timeout=600) as client:
        alone = client.system_one(state=wide, questions=cat)
        named = client.system_one(state="A or B", questions=cat, assets={"A": wide, "B": tall})
        nested = client.system_one(state={"photo": tall}, questions=cat)
        with pytest.raises(TypeSafeAPIError, match="not in a question"):
            client.system_one(state="Hi", questions={"q": Noul(instructions=["Is it?", wide])})
    assert alone.answers["q"].noul == find_chance(server, WIDE)
    assert named.answers["q"].noul == find_chance(server, WIDE, "or", TALL)
    assert nested.answers["q"].noul == find_chance(server, '{"photo": "', TALL, '"}')


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"other": b"{}"}, "no part named 'request'"),
        ({"request": b'{"assets": {"A": {"part": "gone"}}}'}, "no part named 'gone'"),
        ({str(n): b"" for n in range(20)}, "Too many files"),
    ],
    ids=["request", "asset", "many"],
)
def test_a_bad_form_is_named(server, files, cause):
    response = server.post("/v1/systemone", files=files)
    assert response.status_code == 422
    assert cause in response.json()["detail"][0]["msg"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


def test_a_files_column_of_paths(server, folder, run):
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    (folder / "wide.png").write_bytes(WIDE)
    (folder / "rows.csv").write_text("photo,text\nwide.png,Look\n")
    finished = run("decide rows.csv --image-column photo --probabilities")
    assert finished.returncode == 0, finished.stderr
    [row], [result] = (
        csv.DictReader(finished.stdout.splitlines()),
        server.decide(SCHEMA, [as_parts(WIDE, "Look")]),
    )
    expected = result["fields"]["is_cat"]["probabilities"]
    assert json.loads(row["is_cat_probabilities"]) == pytest.approx(expected, abs=1e-4)
