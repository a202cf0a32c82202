from pydantic import PositiveInt

from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.input_model import ClosedModel

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 32
MAX_CONTAINERS = 500_000
"""The objects and lists of one body."""
MAX_CONTEXTS = 4096
MAX_IMAGES = 8
"""In one context."""
MAX_IMAGE_BYTES = 10 * 2**20
MAX_IMAGE_PIXELS = 50_000_000
MAX_EMBEDDED_CHARACTERS = 2**18
"""Of one text."""
MAX_EXAMPLES = 1024
MAX_REASONING_TOKENS = 8192
MAX_FIELDS = 256
MAX_VALUES = 1024
MAX_SHORTLISTED_VALUES = 100_000
MAX_SHORTLIST = 128
MAX_SPAN_WORDS = 128
MAX_PATTERN_LENGTH = 1024
MAX_EVIDENCE = 32
MIN_CHUNK_TOKENS = 128
MAX_QUESTIONS = 8192
"""Of one schema: a field in each of its cases, and a list for each of its labels."""
MAX_STATE_LAYERS = 8
MAX_PERMUTATIONS = 16
MAX_TIMEOUT_MS = 24 * 3600 * 1000
# What a double holds exactly, and so what every JSON reader gets back.
MAX_DIGITS = 15


class Limits(ClosedModel):
    """The fixed limits multiply, so these cap their products for one request."""

    max_scored_tokens: PositiveInt = 8_000_000
    max_returned_values: PositiveInt = 4_000_000

    def check_scored_tokens(self, num_tokens: int) -> None:
        if num_tokens > self.max_scored_tokens:
            raise InvalidRequestError(
                f"the request would score {num_tokens:,} tokens; the limit is"
                f" {self.max_scored_tokens:,} (max_scored_tokens). Send fewer contexts."
            )

    def check_returned_values(self, num_values: int, has_trace: bool = False) -> None:
        if num_values > self.max_returned_values:
            raise InvalidRequestError(
                f"the request would return {num_values:,} values; the limit is"
                f" {self.max_returned_values:,} (max_returned_values). Send fewer"
                f" contexts, or {'drop trace' if has_trace else 'set top_probabilities'}."
            )
