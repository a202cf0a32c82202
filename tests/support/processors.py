"""The image side of tiny vision models: each family's processor, and its config's own keys."""

from copy import deepcopy

import transformers

from tests.support.tokenizers import byte_level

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
    tokenizer._set_model_specific_special_tokens(named_tokens)
    return tokenizer


def _qwen3_5():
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
    return processor, {"vision_config": tower} | {name: getattr(processor, name) for name in names}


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


PROCESSORS = {"qwen3_5": _qwen3_5, "idefics3": _idefics3, "gemma3": _gemma3}
