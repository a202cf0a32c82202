"""Contexts a second over HTTP on banking77: the target, the embedder, and a cascade of the two.

The profile's weights are random, and the threshold sends a set share to the target. So the models'
weights may be random too.
"""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.accuracy import show
from benchmarks.banking77 import intent_schema, load_messages
from benchmarks.rig import serving
from decision.calibration.compatibility import describe_setup
from decision.calibration.correction import pack
from decision.schema.parse import parse_schema
from treeserve import AsyncClient
from treeserve.calibration.fit.linear import Linear
from treeserve.calibration.marks import Marks
from treeserve.calibration.scoring.embedding import BackendEmbedder
from treeserve.local import DEFAULT_EMBEDDER
from treeserve_client.wire.profile import Cascade, EmbeddingSpace, Profile, Stage
from treeserve_client.wire.request import Task

_NUM_ROWS = 3000


async def make_profile(client: AsyncClient, schema: dict[str, Any], text: str) -> Profile:
    task, fields = {"schema": schema}, parse_schema(schema)
    description = await client.backend.describe(task)
    embeddings = await BackendEmbedder(client.backend).embed([text])
    settled = description.model_dump(include={"prompt_version", "scoring", "demonstrations"})
    [vector], size = embeddings.vectors, len(fields[0].values)
    head = Linear(np.zeros(size), head=np.random.default_rng(0).normal(size=(len(vector), size)))
    both, holdout = head + Linear(np.zeros(size), 1), Marks(fields).to_holdout()
    return Profile(
        version=2,
        setup=describe_setup(Task.from_data(task | settled), fields),
        data_digest="",
        target=Stage(
            weights=description.weights["target"],
            corrections={"intent": both.to_correction("both")},
            holdout=holdout,
        ),
        cascade=Cascade(
            role="embedder",
            weights=embeddings.weights,
            corrections={"intent": head.to_correction("embedding")},
            holdout=holdout,
            threshold=0,
            agreement=0,
        ),
        embedder=EmbeddingSpace(weights=embeddings.weights, mean=pack(vector)),
    )


async def measure(url: str, data: Path, escalated: float) -> None:
    messages = load_messages(data)
    schema, texts = intent_schema(messages), [message.text for message in messages]
    async with AsyncClient(url) as client:
        profile = await make_profile(client, schema, texts[0])
        sample = await client.decide(schema, texts[-1000:], calibration=profile, cascade=0.0)
        threshold = float(np.quantile([a.probabilities["intent"] for a in sample], escalated))
        await client.decide(schema, texts[-1000:])
        methods = {
            "target": {},
            "embedder": {"calibration": profile, "cascade": 0.0},
            "cascade": {"calibration": profile, "cascade": threshold},
        }
        for number, (method, keys) in enumerate(methods.items()):
            own, started = texts[number * _NUM_ROWS :][:_NUM_ROWS], time.perf_counter()
            answers = await client.decide(schema, own, top_probabilities=0, **keys)
            rate = len(own) / (time.perf_counter() - started)
            share = np.mean([a.model != profile.embedder.weights.model for a in answers])
            show(method=method, contexts_per_s=rate, escalated=float(share))


def main(
    data: Path,
    target: Annotated[str, typer.Option(help="The config's section, as JSON.")],
    embedder: Annotated[str, typer.Option(help="The same.")] = json.dumps(
        {"model": DEFAULT_EMBEDDER}
    ),
    escalated: float = 0.1,
    port: int = 8000,
) -> None:
    with serving({"target": json.loads(target), "embedder": json.loads(embedder)}, port) as wait:
        wait()
        asyncio.run(measure(f"http://127.0.0.1:{port}", data, escalated))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
