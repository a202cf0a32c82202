from typing import Any, NamedTuple


class Attachments(NamedTuple):
    """What an engine takes together with a prompt's tokens."""

    adapter: str | None = None
    """The name of a LoRA adapter."""
    images: Any = None
    """In the engine's own form, from `Scorer.open_images`."""
    cache_salt: str | None = None
    """Only prompts with the same one share cached prefixes."""


NO_ATTACHMENTS = Attachments()
