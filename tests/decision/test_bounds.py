"""Small requests that could cost much. Each is answered or refused under a cap."""

import asyncio
import random
import struct
import threading
import zlib
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from functools import cache
from io import BytesIO

import pytest
from PIL import Image

from decision import pipeline
from decision.images import check_header, decode_upright
from decision.prompt import encoder
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor
from tests.support.caps import run_capped
from tests.support.images import as_parts, draw_noise, save
from tests.support.scorer import IMAGES, make_model
from tests.support.tokenizers import byte_level, sentencepiece
from tokentree import threads
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

FLAG = {"type": "boolean"}
HUGE = "My card was charged twice. " * 300_000
LABELS = {"choices": [f"label {n}" for n in range(1024)], "multi": True}
LINK = {"choices": {"x": ["x", "y"], "y": ["x", "y"]}}
CHAIN = {"f0": {"choices": ["x", "y"]}} | {
    f"f{n + 1}": LINK | {"depends_on": f"f{n}"} for n in range(31)
}


@cache
def make_compiler(window, tokenizer=byte_level):
    """With one very long token, so that a text's bytes alone do not rule it out."""
    own = deepcopy(tokenizer())
    own.add_tokens(["=" * 512])
    return Compiler(replace(TokenizerSpec.of(own, window), images=IMAGES))


def tokenize(compiler, context="a", **keys):
    request = DecisionRequest(contexts=[context], **{"schema": {"f": FLAG}} | keys)
    plan = compiler.compile(request)
    [own] = plan.prompt.encode_contexts([context], plan.max_prompt_tokens, request.truncate)
    if isinstance(own, InvalidRequestError):
        raise own
    return own


def tokenize_capped(window, keys):
    compiler = make_compiler(window)
    return run_capped(lambda: tokenize(compiler, **keys), megabytes=200, cpu_seconds=5)


@pytest.fixture(autouse=True)
def one_tokenizer_thread(monkeypatch):
    """A forked child lacks the threads that the tokenizer started in its parent."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.mark.parametrize("keep", ["head", "tail", "ends"])
def test_a_huge_context_is_cut_without_being_read(keep):
    huge = tokenize_capped(2047, {"context": HUGE, "truncate": keep})
    shorter = tokenize(make_compiler(2047), HUGE[: len(HUGE) // 300], truncate=keep)
    assert huge.tokens == shorter.tokens
    total = 300 * len(byte_level().encode(HUGE[: len(HUGE) // 300]))
    assert huge.num_truncated == pytest.approx(total, rel=0.01)


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
@pytest.mark.parametrize("keep", ["head", "tail", "ends"])
def test_what_is_kept_is_the_same_as_if_all_were_read(monkeypatch, tokenizer, keep):
    rng = random.Random(0)
    words = ["My", " card", " ", "\n\n", "1", "你好", "🙂", "</s>", "time", '"']
    texts = ["".join(rng.choices(words, k=3000)) for _ in range(4)] + [
        "10" * 4001,
        " " * 8000 + "a",
    ]
    contexts = [*texts, as_parts(texts[0], draw_noise(0), texts[1])]
    compiler = make_compiler(700, tokenizer)
    whole = [tokenize(compiler, context, truncate=keep) for context in contexts]
    monkeypatch.setattr(encoder, "_BLOCK_CHARACTERS", 3 * 2**7)
    partly = [tokenize(compiler, context, truncate=keep) for context in contexts]
    assert [own.tokens for own in partly] == [own.tokens for own in whole]
    assert [own.num_truncated for own in partly] != [own.num_truncated for own in whole]


TOO_MUCH = {
    "context": ({"context": HUGE}, r"contexts\[0\] has 8,100,000 bytes"),
    "instructions": ({"instructions": HUGE}, "fields and instructions take at least 8,"),
    "description": (
        {"schema": {"f": FLAG | {"description": HUGE}}, "layout": "question"},
        "its question takes at least 8,",
    ),
    "example": ({"examples": [{"context": HUGE, "decision": {"f": True}}]}, "examples: with"),
    "example for each label": (
        {
            "schema": {"f": LABELS},
            "examples": [{"context": HUGE[:500_000], "decision": {"f": []}}],
            "layout": "question",
        },
        "examples: with",
    ),
    "chain": ({"schema": CHAIN, "layout": "question"}, "'f13': .* over 8,192 questions"),
    "lists": (
        {"schema": {f"f{n}": LABELS for n in range(64)}, "layout": "question"},
        "'f8': .* over 8,192 questions",
    ),
    "long questions with many values": (
        {
            "schema": {
                f"f{n}": {"choices": [f"{n} {value}" for value in range(1024)], "shortlist": 0}
                for n in range(24)
            },
            "layout": "question",
        },
        "points of choice add up to over 4,000,000",
    ),
    "name in each answer": (
        {"schema": {HUGE[:100_000]: {"type": "integer", "minimum": 1, "maximum": 1000}}},
        "expands to over",
    ),
    "whole values": (
        {"schema": {"f": {"choices": ["a" + "~" * 20_000, "b"]}}, "scoring": "whole"},
        "points of choice add up to over 4,000,000",
    ),
}


@pytest.mark.parametrize(("keys", "cause"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_too_much_is_refused_before_it_is_tokenised(keys, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        tokenize_capped(2**15, keys)


@pytest.mark.anyio
async def test_a_cancelled_request_stops_being_compiled(scorer, monkeypatch):
    batches, has_begun, may_go_on = [], threading.Event(), threading.Event()
    target, check = LocalExecutor(make_model(), scorer), encoder.Encoder.is_far_longer

    def check_slowly(*arguments):
        batches.append(arguments)
        has_begun.set()
        may_go_on.wait()
        return check(*arguments)

    monkeypatch.setattr(encoder.Encoder, "is_far_longer", check_slowly)
    schema = {f"f{n}": FLAG for n in range(20)}
    request = DecisionRequest(schema=schema, contexts=["a"], layout="question")
    task = asyncio.create_task(pipeline.decide(request, target))
    await asyncio.to_thread(has_begun.wait)
    task.cancel()
    await asyncio.wait([task])
    may_go_on.set()

    # This waits for the first to end, and then compiles the schema anew.
    await asyncio.to_thread(target.model.compiler.compile, request)
    assert len(batches) == 1 + 1 + len(schema)


def write_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def write_overlapping_exif(num_tags=20_000, size=200_000):
    tags = b"".join(struct.pack("<HHII", 1000 + n, 7, size, 8) for n in range(num_tags))
    return b"II*\0" + struct.pack("<IH", 8, num_tags) + tags + bytes(4)


def stuff_image(kind):
    """A picture that is to be turned, with costly metadata."""
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save(Image.new("RGB", (8, 4)), "JPEG" if kind == "JPEG" else "PNG", exif=exif)
    if kind == "JPEG":
        scan, segment = file.index(b"\xff\xda"), b"\xff\xe1\0\x30Exif\0\0" + bytes(40)
        return file[:scan] + segment * 100_000 + file[scan:]
    packed = zlib.compress(bytes(10**6))
    profiles, texts = (
        write_chunk(b"iCCP", b"a\0\0" + packed),
        write_chunk(b"zTXt", b"\0\0" + packed),
    )
    pixels, end = file.index(b"IDAT") - 4, file.index(b"IEND") - 4
    return file[:pixels] + profiles * 3000 + file[pixels:end] + texts * 3000 + file[end:]


def check_and_decode(file):
    check_header(file)
    return decode_upright(file).size


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_an_images_metadata_is_not_unpacked(kind):
    assert run_capped(check_and_decode, stuff_image(kind), cpu_seconds=2) == (4, 8)


def test_a_jpegs_many_segments_are_not_each_held():
    file = save(Image.new("RGB", (8, 4)), "JPEG")
    file = file[:2] + b"\xff\xd0" * 400_000 + file[2:]
    assert run_capped(check_header, file, megabytes=20) is None


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_deadline_stops_the_reading_of_an_images_header(monkeypatch, kind):
    abandoned = threading.Event()
    abandoned.set()
    monkeypatch.setattr(threads, "_abandoned", ContextVar("abandoned", default=abandoned))
    with pytest.raises(asyncio.CancelledError):
        check_header(save(Image.new("RGB", (8, 4)), kind))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_exif_tags_that_share_their_bytes_are_not_each_read():
    file = save(Image.new("RGB", (8, 4)), exif=write_overlapping_exif())
    assert run_capped(check_and_decode, file, cpu_seconds=2) == (8, 4)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("P", "PNG", {"transparency": 3}),
        ("RGB", "PNG", {"save_all": True, "append_images": [Image.new("RGB", (64, 64))]}),
        ("CMYK", "JPEG", {"comment": "\xff\xda"}),
        ("RGB", "JPEG", {"progressive": True, "icc_profile": b"\xff\xda" * 50_000}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (64, 64))]}),
    ],
)
def test_an_image_has_the_same_pixels_without_its_metadata(mode, format, options):
    file = save(Image.open(BytesIO(draw_noise(0))).convert(mode), format, **options)
    stripped, whole = decode_upright(file), Image.open(BytesIO(file))
    assert stripped.convert("RGBA").tobytes() == whole.convert("RGBA").tobytes()
