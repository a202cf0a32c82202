"""From a context's image files to the tokens and pixels that a vision model takes."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, cast

from PIL import Image
from vllm.entrypoints.openai.decisions.strategies import cap_pixels
from vllm.exceptions import VLLMValidationError
from vllm.inputs import MultiModalInput, TokensPrompt
from vllm.model_executor.model_loader import get_model_cls
from vllm.multimodal.encoder_budget import get_mm_max_toks_per_item
from vllm.multimodal.image import convert_image_mode
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from decision.images import ImageError, ImageSpec, decode_upright
from tokentree.log import logger
from tokentree.scorer import Images
from treepass.worker.layers.settings import has_bidirectional_images
from treeserve_client.wire.limits import MAX_IMAGES

# Some models give a large photo 16,000 tokens, and most images take far fewer.
_MAX_ESTIMATE = 2048
# A small file can become hundreds of megabytes, which are held until its context is scored.
_MAX_OPEN_CONTEXTS, _MAX_DECODING_CONTEXTS = 32, 2
_DECODING_THREADS = ThreadPoolExecutor(_MAX_DECODING_CONTEXTS, "images")


def find_image_spec(llm: AsyncLLM) -> ImageSpec | None:
    processor, config = llm.renderer.mm_processor, llm.model_config
    if not (processor and (limit := processor.info.allowed_mm_limits.get("image"))):
        return None
    if has_bidirectional_images(config) and current_platform.is_cpu():
        logger.warning("This model reads images only on a GPU, as they attend in both directions.")
        return None
    model: Any = get_model_cls(config)
    numbers = range(1, 1 + min(limit, MAX_IMAGES))
    placeholders = tuple(model.get_placeholder_str("image", number) or "" for number in numbers)
    most = get_mm_max_toks_per_item(processor, {"image": 1}, None)["image"]
    return ImageSpec(placeholders, min(most, _MAX_ESTIMATE))


class ImageReader:
    def __init__(self, llm: AsyncLLM) -> None:
        self._renderer = llm.renderer
        self._open_contexts = asyncio.Semaphore(_MAX_OPEN_CONTEXTS)
        self._decoding_contexts = asyncio.Semaphore(_MAX_DECODING_CONTEXTS)

    @asynccontextmanager
    async def open(
        self, tokens: list[int], images: Images, max_tokens: int, cache_salt: str | None
    ) -> AsyncIterator[tuple[list[int], MultiModalInput]]:
        async with self._open_contexts:
            async with self._decoding_contexts:
                processed = await self._process(tokens, images, cache_salt)
            if (excess := len(expanded := processed["prompt_token_ids"]) - max_tokens) > 0:
                raise ImageError(
                    f"has {excess:,} tokens too many for the model's window, as its images take"
                    f" {len(expanded) - len(tokens):,}; send fewer or smaller ones"
                )
            yield expanded, processed

    async def _process(
        self, tokens: list[int], images: Images, cache_salt: str | None
    ) -> MultiModalInput:
        loop, decode = asyncio.get_running_loop(), partial(_decode, max_pixels=images.max_pixels)
        decoded = [await loop.run_in_executor(_DECODING_THREADS, decode, f) for f in images.files]
        # vLLM caches an image's embeddings under this, whatever the request's salt.
        salt = ascii((cache_salt, images.max_pixels)).encode()
        ids = [hashlib.sha256(salt + file).hexdigest() for file in images.files]
        prompt = TokensPrompt(
            prompt_token_ids=tokens,
            multi_modal_data={"image": decoded},
            multi_modal_uuids={"image": ids},
        )
        try:
            # With the cache, vLLM would leave out pixels that it believes the engine to hold.
            processed = await self._renderer.process_for_engine_async(
                prompt, time.time(), skip_mm_cache=True
            )
        except (ValueError, VLLMValidationError) as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise ImageError(f"has an image that this model cannot take: {cause:.200}") from None
        return cast(MultiModalInput, processed)


def _decode(file: bytes, max_pixels: int | None) -> Image.Image:
    """As a viewer shows it: turned upright, and on white where it is transparent."""
    try:
        image = decode_upright(file)
        if image.mode.startswith("I"):  # of 16 bits, which a conversion would clip
            image = image.point(lambda level: level / 256)
        image = image.convert("RGBA") if image.has_transparency_data else image
        converted: Image.Image = convert_image_mode(image, "RGB")
    # Pillow's decoders raise many kinds, and all are the file's fault.
    except Exception as error:
        raise ImageError(f"has an image that cannot be decoded: {error}") from None
    return cap_pixels(converted, max_pixels) if max_pixels else converted
