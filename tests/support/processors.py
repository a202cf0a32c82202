"""The image side of tiny vision models: each family's processor, and its config's own keys."""

from copy import deepcopy
from itertools import product
from string import ascii_uppercase

import transformers

from tests.support.tokenizers import CHATML, byte_level

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 64,
    "patch_size": 16,
    "initializer_range": 0.15,
}


def _make_tokenizer(**named_tokens):
    tokenizer = deepcopy(byte_level())
    tokenizer.add_special_tokens({"additional_special_tokens": [*named_tokens.values()]})
    tokenizer.add_tokens(["yes", "no"])  # vLLM's decision formats need a token for each
    tokenizer._set_model_specific_special_tokens(named_tokens)
    return tokenizer


def _qwen3_5(**keys):
    tokenizer = _make_tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
    )
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 1, "intermediate_size": 32}
    tower |= {"out_hidden_size": 64, "initializer_range": 0.15}
    keys |= {name: getattr(processor, name) for name in names}
    return processor, {"vision_config": tower} | keys


def _knowline():
    processor, keys = _qwen3_5(knowline_config={"twice_max_tokens": 900})
    pairs = ("".join(pair) for pair in product(ascii_uppercase, repeat=2))
    processor.tokenizer.add_tokens([f" {label}" for label in [*ascii_uppercase, *pairs][:255]])
    return processor, keys


def _lfm2_vl():
    tokenizer = _make_tokenizer(
        image_token="<image>",
        image_start_token="<|image_start|>",
        image_end_token="<|image_end|>",
        image_thumbnail_token="<|img_thumbnail|>",
    )
    tokenizer.add_tokens(["Yes", "No", " A", " B"])
    sizes = {"min_image_tokens": 4, "max_image_tokens": 16, "do_image_splitting": False}
    images = transformers.Lfm2VlImageProcessor(**sizes)
    processor = transformers.Lfm2VlProcessor(images, tokenizer, chat_template=CHATML)
    tower = _TOWER | {"num_patches": 16, "vision_use_head": False}
    keys = {"image_token_id": tokenizer.image_token_id, "projector_hidden_size": 64}
    return processor, {"vision_config": tower} | keys


def _idefics3():
    tokenizer = _make_tokenizer(image_token="<image>")
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    images = transformers.Idefics3ImageProcessor(**sizes)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    return processor, {"vision_config": _TOWER, "image_token_id": processor.image_token_id}


def _gemma3():
    tokenizer = _make_tokenizer(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16), {
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": tokenizer.image_token_id,
        "boi_token_index": tokenizer.boi_token_id,
        "eoi_token_index": tokenizer.eoi_token_id,
    }


PROCESSORS = {
    "qwen3_5": _qwen3_5,
    "qwen3_5-knowline": _knowline,
    "lfm2_vl": _lfm2_vl,
    "idefics3": _idefics3,
    "gemma3": _gemma3,
}
