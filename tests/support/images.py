"""Pictures drawn on the spot, and their scores from `transformers`."""

from io import BytesIO

import numpy as np
import torch
from PIL import Image, ImageDraw

from treeserve_client.wire.contexts import make_image_part


def save(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def draw_noise(seed, width=64, height=64):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return save(Image.fromarray(pixels))


def draw_disc(colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return save(image)


def as_parts(*pieces):
    """Of texts and image files."""
    return [
        {"type": "text", "text": piece} if isinstance(piece, str) else make_image_part(piece)
        for piece in pieces
    ]


def process(processor, tokens, files):
    """The model's inputs for a prompt that has a placeholder for each file."""
    images = [[Image.open(BytesIO(file)).convert("RGB") for file in files]]
    text = processor.tokenizer.decode(tokens)
    assert processor.tokenizer.encode(text, add_special_tokens=False) == tokens
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def follow(module, inputs, path):
    """The log-probabilities after `inputs`, and after each token of `path`."""
    longer = dict(inputs)
    for key, tail in {
        "input_ids": path,
        "attention_mask": [1] * len(path),
        "token_type_ids": [0] * len(path),
        "mm_token_type_ids": [0] * len(path),
    }.items():
        if key in inputs:
            longer[key] = torch.cat([inputs[key], inputs[key].new_tensor([tail])], 1)
    logits = module(**longer, use_cache=False).logits[0, -1 - len(path) :]
    return logits.double().log_softmax(-1).numpy()
