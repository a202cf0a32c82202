"""Writes a model folder with a real model's shape, to time it without its weights."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3TextConfig,
    GptOssConfig,
    Qwen3_5Config,
    Qwen3Config,
)


def _qwen3(hidden_size: int, mlp_size: int, num_layers: int, num_heads: int) -> Qwen3Config:
    return Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=151_936,
        hidden_size=hidden_size,
        intermediate_size=mlp_size,
        num_hidden_layers=num_layers,
        num_attention_heads=num_heads,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=hidden_size < 4096,
    )


SHAPES = {
    "qwen3-0.6b": _qwen3(1024, 3072, 28, 16),
    "qwen3-8b": _qwen3(4096, 12288, 36, 32),
    "qwen3-32b": _qwen3(5120, 25600, 64, 64),
    # The class's defaults are this model's sizes. Serve it with `language_model_only`.
    "qwen3.5-9b": Qwen3_5Config(architectures=["Qwen3_5ForConditionalGeneration"]),
    # Qwen3.5-4B, marked as one of KnowLine's.
    "knowline-4b": Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        knowline_config={},
        tie_word_embeddings=True,
        text_config={"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
    ),
    "qwen3.5-0.8b": Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        tie_word_embeddings=True,
        text_config={
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
    "gemma3-12b": Gemma3TextConfig(
        architectures=["Gemma3ForCausalLM"],
        hidden_size=3840,
        intermediate_size=15360,
        num_hidden_layers=48,
        num_attention_heads=16,
        num_key_value_heads=8,
        sliding_window=1024,
    ),
    # In bfloat16, where the real weights are in MXFP4.
    "gpt-oss-20b": GptOssConfig(
        architectures=["GptOssForCausalLM"], num_hidden_layers=24, num_local_experts=32
    ),
}


def main(
    shape: Annotated[str, typer.Argument(help=" or ".join(SHAPES))],
    folder: Path,
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    weights: Annotated[
        bool, typer.Option(help="Write random weights. Without them, use load_format dummy.")
    ] = False,
) -> None:
    vocabulary = AutoTokenizer.from_pretrained(tokenizer)
    vocabulary.save_pretrained(folder)
    config = SHAPES[shape]
    text = config.get_text_config()
    text.max_position_embeddings, text.eos_token_id = 16384, vocabulary.eos_token_id
    config.dtype = text.dtype = torch.bfloat16
    config.save_pretrained(folder)
    if weights:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
