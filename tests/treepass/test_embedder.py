"""A real embedder, which was trained with a prompt."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from decision.calibration.correction import unpack
from tests.support.command import treeserve
from tests.support.hash_server import HashService, serving_hashes
from tests.support.topics import SCHEMA, draw_rows, write_rows
from treepass.models.embedder import SentenceEmbedder, find_classification_prompt
from treeserve_client.wire.errors import InvalidRequestError

E5 = "intfloat/e5-small-v2"


@pytest.mark.parametrize(
    ("name", "saved", "prompt"),
    [
        (E5, {"query": "", "document": ""}, "query: "),
        ("/models/multilingual-E5-large", {}, "query: "),
        ("intfloat/multilingual-e5-large-instruct", {}, None),
        ("nomic-ai/nomic-embed-text-v1.5", {}, "classification: "),
        ("tuned", {"query": "query: ", "document": "passage: "}, "query: "),
        ("tuned", {"query": "search: ", "Classification": "classify: "}, "classify: "),
        ("tuned", {"query": "Represent this for searching: "}, None),
        ("sentence-transformers/all-MiniLM-L6-v2", {}, None),
    ],
)
def test_the_prompt_is_the_makers_own_for_classification(name, saved, prompt):
    assert find_classification_prompt(name, saved) == prompt


class RecordingEmbedder(SentenceEmbedder):
    def __init__(self, model):
        super().__init__(model)
        self.prompts = set()

    async def embed(self, texts, prompt=None):
        if len(texts) > 1:  # a lone one only asks which prompt to use
            self.prompts.add(prompt)
        return await super().embed(texts, prompt)


@pytest.fixture(scope="module")
def embedder():
    return RecordingEmbedder(E5)


@pytest.mark.anyio
@pytest.mark.parametrize("filler", ["Thanks for the note. ", "你好。"], ids=["words", "no spaces"])
async def test_every_part_of_a_long_text_counts(embedder, monkeypatch, filler):
    encode, read = embedder._model.encode, []
    monkeypatch.setattr(embedder, "_window", 48)
    monkeypatch.setattr(embedder._model, "max_seq_length", 48)
    monkeypatch.setattr(
        embedder._model, "encode", lambda texts, **keys: read.extend(texts) or encode(texts, **keys)
    )
    endings = ["I want my money back. " * 5, "The app keeps freezing. " * 5]
    texts = [*endings, *(filler * 25 + ending for ending in endings)]
    embeddings = await embedder.embed(texts, "query: ")

    assert "".join(read) == "".join(texts)
    counts = [len(embedder._model.tokenizer.encode(f"query: {passage}")) for passage in read]
    assert max(counts) <= 48
    assert sum(counts) == sum(embeddings.num_tokens)
    assert not any(embeddings.are_truncated)
    short, long = np.split(embeddings.vectors, 2)
    assert short == pytest.approx(encode(endings, prompt="query: "), abs=1e-6)
    assert np.linalg.norm(long, axis=1) == pytest.approx(1)
    assert (short @ long.T).argmax(1).tolist() == [0, 1]


@pytest.mark.anyio
async def test_a_prompt_must_leave_room_for_a_long_text(embedder):
    with pytest.raises(InvalidRequestError, match="prompt: it takes over half"):
        await embedder.embed(["a " * 100], "? " * 500)


def test_a_new_profile_uses_the_prompt_and_a_stored_one_does_not(embedder, tmp_path):
    rows = draw_rows(60)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    write_rows(tmp_path / "rows.csv", rows)

    def list_prompts(command, *flags):
        embedder.prompts = set()
        process = treeserve(command, "schema.json", "rows.csv", *flags, "--url", url, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return embedder.prompts

    with serving_hashes(HashService(embedder)) as url:
        assert list_prompts("calibrate", "-o", "new.json", "--held-out", "0") == {"query: "}
        profile = json.loads((tmp_path / "new.json").read_text())
        assert profile["embedder"].pop("prompt") == "query: "
        (tmp_path / "stored.json").write_text(json.dumps(profile))
        for command in ("decide", "evaluate"):
            assert list_prompts(command, "--calibration", "new.json") == {"query: "}
            assert list_prompts(command, "--calibration", "stored.json") == {None}

    mean = unpack(profile["embedder"]["mean"])
    model, texts = SentenceTransformer(E5, device="cpu"), [text for text, _ in rows]
    means = [model.encode([prompt + text for text in texts]).mean(0) for prompt in ("query: ", "")]
    prompted, plain = (np.abs(own / np.linalg.norm(own) - mean).max() for own in means)
    assert prompted < 2e-3 < plain
