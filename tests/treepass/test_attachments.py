"""Images and LoRA adapters in the tree pass, against `transformers`."""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from decision import pipeline
from decision.images import ImageError
from tests.support.engines import HAS_GPU, assert_exact, random_query, random_tokens, running
from tests.support.images import as_parts, draw_disc, draw_noise, follow, process, save
from tests.support.models import TinyModel
from tests.support.replay import replay
from tokentree.scorer import Attachments, Images, Reasoning
from tokentree.shard import Shard
from treepass.config.build import EngineFeatures
from treepass.frontend.inputs import EngineInputs
from treepass.frontend.reasoner import EngineReasoner
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.models.adapters import find_adapters
from treeserve_client.wire.request import DecisionRequest

STEPS = {"max_model_len": 512, "max_num_batched_tokens": 64, "language_model_only": False}
# vLLM's GPU kernels for LoRA take 16-bit floats only.
PRECISION, TOLERANCE = ({"dtype": "float16"}, 0.1) if HAS_GPU else ({}, 1e-4)
PREFIX = "The best match for kind is timer, and the stars is 10. " * 4
FILES = [draw_noise(0, 96, 160), draw_noise(1, 96, 160), draw_noise(2, 256, 64)]
QUERY = random_query(1, 20, 8)


@pytest.fixture(scope="module")
def model(tiny_model):
    """A hybrid, whose images take fewer positions than tokens."""
    return tiny_model("qwen3_5")


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    ranks = {"legal": 4, "medical": 20, "spare": 4}
    return {
        name: model.adapt(tmp_path_factory.mktemp(name), seed, rank)
        for seed, (name, rank) in enumerate(ranks.items())
    }


@pytest.fixture(scope="module")
async def engine(model, adapted):
    features = EngineFeatures(adapters=find_adapters({n: own.path for n, own in adapted.items()}))
    async with running(model, features, **STEPS, **PRECISION, max_loras=2) as engine:
        assert isinstance(engine.scorer, TreeScorer)
        yield engine


def make_shard(engine, model, files, **keys):
    encode = partial(model.processor.tokenizer.encode, add_special_tokens=False)
    placeholders = engine.tokenizer_spec.images.placeholders[: len(files)]
    context = encode(f"<s>{' and '.join(placeholders)} Which one?")
    return Shard(encode(PREFIX), [context], [QUERY], images={0: Images(files, 0)}, **keys)


async def assert_sees(engine, model, files, scorer=None, tolerance=TOLERANCE, **keys):
    shard = make_shard(engine, model, files, **keys)
    scores = await shard.score_context(0, scorer or engine.scorer, None)
    expected = model.score_with_images(shard.prefix + shard.contexts[0], files, QUERY)
    np.testing.assert_allclose(scores.logprobs, expected, rtol=0, atol=tolerance)
    return scores


async def test_images_are_exact_cold_and_cached(engine, model):
    cases = [FILES[:1], FILES[1:2], FILES[1:]]
    for _ in ("cold", "cached"):
        first, second, both = await asyncio.gather(*(assert_sees(engine, model, c) for c in cases))
    assert np.abs(first.logprobs - second.logprobs).max() > 10 * min(TOLERANCE, 0.02)
    assert (first.num_image_tokens, both.num_image_tokens) == (3 * 5 - 1, 3 * 5 + 8 * 2 - 2)
    assert first.num_cached_tokens > 0


async def test_the_branch_scorer_sees_images_too(engine, model):
    await assert_sees(engine, model, FILES[2:], BranchScorer(engine.inputs))


async def test_a_thought_is_about_the_image(engine, model):
    shard = make_shard(engine, model, FILES[:1], reasoning=Reasoning(4, (), (7,)))
    scores = await shard.score_context(0, engine.scorer, EngineReasoner(engine.inputs))
    inputs = process(model.processor, shard.prefix + shard.contexts[0], FILES[:1])
    thought = scores.thought.tokens
    assert follow(model.module, inputs, thought)[:-1].argmax(-1).tolist() == thought
    fork = QUERY.forks[0]
    expected = follow(model.module, inputs, [*thought, 7, *fork.path])[-1, list(fork.choices)]
    np.testing.assert_allclose(scores.logprobs[: len(expected)], expected, atol=TOLERANCE)


async def test_an_image_is_read_as_a_viewer_shows_it(engine, model):
    grey = np.random.default_rng(0).integers(256, size=(64, 96), dtype=np.uint8)
    grey[:32] = 255
    upright, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    hidden = upright.convert("RGBA")
    hidden.paste((0, 0, 0, 0), (0, 0, 96, 32))
    files = [
        save(upright.convert("RGB")),
        save(upright.rotate(90, expand=True), exif=turned),
        save(hidden),
        save(Image.fromarray(grey.astype(np.uint16) * 257)),
        save(upright, "GIF"),
        save(upright, "WEBP", lossless=True),
    ]
    shards = [make_shard(engine, model, [file]) for file in files]
    plain, *others = [await shard.score_context(0, engine.scorer, None) for shard in shards]
    for scores in others:
        np.testing.assert_allclose(scores.logprobs, plain.logprobs, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([FILES[0][:200]], "cannot be decoded: image file is truncated"),
        ([draw_noise(0, 1000, 2)], "this model cannot take: .*aspect ratio"),
        ([draw_noise(0, 256, 256)] * 8, r"has \d+ tokens too many .* its images take 504"),
    ],
    ids=["cut", "thin", "many"],
)
async def test_a_bad_image_is_named_and_leaves_the_engine_whole(engine, model, files, cause):
    with pytest.raises(ImageError, match=cause):
        await make_shard(engine, model, files).score_context(0, engine.scorer, None)
    await assert_sees(engine, model, FILES[:1])


async def test_adapters_are_exact_in_one_batch_and_share_no_cache(engine, model, adapted):
    """There is one more than a step has room for."""
    context, models = random_tokens("adapters", 100), {None: model} | adapted

    def score(name):
        return engine.scorer.score(context, QUERY, 96, Attachments(name))

    cold = [await score(name) for name in models]
    assert [scores.num_cached_tokens for scores in cold] == [0] * 4
    cached = await asyncio.gather(*map(score, models))
    assert [scores.num_cached_tokens for scores in cached] == [96] * 4
    for scores, own in zip([*cold, *cached], 2 * [*models.values()], strict=True):
        assert_exact(scores, own, context, QUERY, TOLERANCE)
    assert all(np.abs(scores.logprobs - cold[0].logprobs).max() > 0.5 for scores in cold[1:])


async def test_an_adapter_reads_images(engine, adapted):
    await assert_sees(engine, adapted["legal"], FILES[:1], adapter="legal")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": ["lm_head", "o_proj"]}, "would ignore its weights for .*lm_head"),
        ({"target_modules": ["qkv", "o_proj"]}, "would ignore its weights for .*visual"),
        ({"use_dora": True}, "DoRA"),
    ],
    ids=["head", "tower", "dora"],
)
async def test_an_adapter_that_would_not_apply_whole_is_refused(
    engine, model, tmp_path, settings, cause
):
    adapters = find_adapters({"odd": model.adapt(tmp_path, 0, **settings).path})
    await engine.llm.remove_lora(1)
    try:
        with pytest.raises(ValueError, match=f"adapter odd: .*{cause}"):
            await EngineInputs.load(engine.llm, adapters)
    finally:
        await engine.llm.remove_lora(1)


async def test_images_that_attend_both_ways_are_exact_on_a_gpu_and_refused_on_cpus(tiny_model):
    model = tiny_model("gemma3")
    async with running(model, **STEPS) as engine:
        assert isinstance(engine.scorer, TreeScorer)
        if HAS_GPU:
            await assert_sees(engine, model, FILES[:2], tolerance=1e-3)
        else:
            assert engine.tokenizer_spec.images is None


@pytest.mark.skipif(not HAS_GPU, reason="FlashAttention needs a GPU")
async def test_images_that_attend_both_ways_in_16_bits(tiny_model):
    """vLLM then takes another backend."""
    model = tiny_model("gemma3")
    async with running(model, **STEPS, dtype="bfloat16") as engine:
        await assert_sees(engine, model, FILES[:2], tolerance=0.1)


@pytest.mark.skipif(HAS_GPU, reason="its bound is for float32")
async def test_smolvlm_gives_the_probabilities_of_transformers():
    name, sizes = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}
    module = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model = TinyModel(name, module, AutoProcessor.from_pretrained(name, **sizes))
    files = [draw_disc("blue"), draw_noise(0)]
    schema = {"shape": {"choices": ["circle", "square", "triangle"]}}
    request = DecisionRequest(
        contexts=[as_parts(f, "Look.") for f in files], schema=schema, trace=True
    )
    args = STEPS | {"mm_processor_kwargs": sizes, "max_num_batched_tokens": 256}
    async with running(model, **args) as engine:
        response = await pipeline.decide(request, engine.as_executor(name))
    for file, result in zip(files, response.model_dump()["results"], strict=True):
        expected = replay(result["trace"]["shape"], partial(model.next_logprobs, files=[file]))
        assert result["fields"]["shape"]["probabilities"] == pytest.approx(expected, abs=1e-4)
        assert result["usage"]["context_tokens"] > 64
    disc, noise = (result.fields["shape"].probabilities["circle"] for result in response.results)
    assert disc > noise + 0.1
