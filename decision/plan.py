from collections.abc import Sequence
from itertools import islice

from decision.encoder import Encoder
from decision.errors import InvalidRequestError, quote
from decision.field import Field
from decision.frame import Frame
from decision.prompt import Prompt
from decision.request import DecisionRequest
from decision.schema import field_error, parse_schema
from decision.trie import Forest, IndistinctValuesError, ValueTrie
from decision.wording import Wording
from tokentree import Path, TreeQuery


class Plan:
    """A compiled schema: all that is the same for every context."""

    def __init__(
        self,
        request: DecisionRequest,
        encoder: Encoder,
        frame: Frame,
        wording: Wording,
        max_tokens: int,
    ) -> None:
        self.fields = fields = parse_schema(request.schema_)
        is_tree = {field.name: _is_tree(field, request) for field in fields}
        catalogue = wording.write_catalogue(fields, request.instructions)
        _check_catalogue(catalogue, encoder, max_tokens)
        answers = [wording.write_answers(field) for field in fields]
        self.prompt = Prompt(encoder, frame, catalogue, [a for texts in answers for a in texts])

        paths = iter(self.prompt.paths)
        self.tries = {f.name: _build_trie(f, list(islice(paths, len(f.texts)))) for f in fields}
        self.tree_fields = [field for field in fields if is_tree[field.name]]
        self.greedy_fields = [field for field in fields if not is_tree[field.name]]
        self.forest = Forest([self.tries[field.name] for field in self.tree_fields])

        greedy_tries = [self.tries[field.name] for field in self.greedy_fields]
        forks = self.forest.forks + [trie.nodes[0].fork for trie in greedy_tries if trie.nodes]
        self.first_query = TreeQuery(forks) if forks else None
        """Every fork of the tree fields, then the first fork of each greedy field."""
        self.max_rows = len(self.first_query.tree) if self.first_query else 0
        """The most tree rows that one context can need, in all its rounds."""
        for trie in greedy_tries:
            self.max_rows += (max(map(len, trie.reads)) - 1) * _depth(trie) if trie.nodes else 0

        self.max_prompt_tokens = max_tokens - max(map(_depth, self.tries.values()))
        if (num_tokens := self.prompt.count_template_tokens()) > self.max_prompt_tokens:
            raise _overflow(
                f"{num_tokens + max_tokens - self.max_prompt_tokens:,} tokens", max_tokens
            )

    @property
    def size(self) -> int:
        """Tokens held, as a measure of memory."""
        return len(self.prompt.prefix) + sum(map(len, self.prompt.paths))

    def count_returned_values(self, request: DecisionRequest) -> int:
        """For one context, apart from its prompt's tokens in a trace."""
        top = request.top_probabilities
        sizes = [len(field.texts) for field in self.tree_fields]
        count = len(self.fields) + sum(size if top is None else min(size, top) for size in sizes)
        return count + (sum(map(len, self.prompt.paths)) if request.trace else 0)


def _is_tree(field: Field, request: DecisionRequest) -> bool:
    needs_tree = field.aggregate != "mode"
    if request.mode == "auto":
        return needs_tree or len(field.texts) <= request.tree_max
    if request.mode == "greedy" and needs_tree:
        raise field_error(field.name, f"aggregate {field.aggregate} needs mode tree or auto")
    return request.mode == "tree"


def _check_catalogue(catalogue: str, encoder: Encoder, max_tokens: int) -> None:
    """Refuse a hopeless schema before the costly step, which is tokenising all its answers."""
    if (size := len(catalogue.encode())) > max_tokens * encoder.max_token_bytes:
        raise _overflow(f"{size:,} bytes", max_tokens)
    if (num_tokens := len(encoder.encode(catalogue))) > max_tokens:
        raise _overflow(f"{num_tokens:,} tokens", max_tokens)


def _overflow(figure: str, max_tokens: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"schema: its fields and instructions take {figure}, which leaves no room for a context"
        f" in the model's window of {max_tokens + 1:,} tokens"
    )


def _build_trie(field: Field, paths: Sequence[Path]) -> ValueTrie:
    try:
        return ValueTrie(paths)
    except IndistinctValuesError as error:
        first, second = (quote(field.values[index]) for index in error.args)
        raise field_error(
            field.name, f"the model's tokenizer cannot tell {first} from {second}"
        ) from None


def _depth(trie: ValueTrie) -> int:
    return max((len(node.fork.path) for node in trie.nodes), default=0)
