"""Writes a model folder with a real model's shape, to time it without its weights."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

# Hidden size, MLP size, layers, attention heads.
SHAPES = {
    "qwen3-0.6b": (1024, 3072, 28, 16),
    "qwen3-8b": (4096, 12288, 36, 32),
    "qwen3-32b": (5120, 25600, 64, 64),
}


def main(
    shape: Annotated[str, typer.Argument(help=" or ".join(SHAPES))],
    folder: Path,
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    weights: Annotated[
        bool, typer.Option(help="Write random weights. Without them, use load_format dummy.")
    ] = False,
) -> None:
    hidden_size, intermediate_size, num_layers, num_heads = SHAPES[shape]
    vocabulary = AutoTokenizer.from_pretrained(tokenizer)
    vocabulary.save_pretrained(folder)
    config = Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=151_936,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=num_layers,
        num_attention_heads=num_heads,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=16384,
        tie_word_embeddings=hidden_size < 4096,
        eos_token_id=vocabulary.eos_token_id,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    if weights:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
