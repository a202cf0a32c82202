from dataclasses import replace

from decision.errors import InvalidRequestError, quote
from decision.prompt.layout import Branch, PromptBuilder
from decision.request import DecisionRequest
from decision.schema.field import Field, list_variables
from decision.schema.order import Order
from decision.schema.parse import field_error, find_description, parse_schema
from decision.scoring.trie import Forest, IndistinctValuesError, ValueTrie
from tokentree import TreeQuery

# Every fork holds the path to it, its question included.
_MAX_STEM_TOKENS = 4_000_000


class Plan:
    """A compiled schema: all that is the same for every context."""

    def __init__(self, request: DecisionRequest, builder: PromptBuilder, order: Order) -> None:
        self.fields = [replace(field, order=order) for field in parse_schema(request.schema_)]
        self.variables = variables = list_variables(self.fields)
        self.tree_variables = [v for v in variables if _is_tree(v, request)]
        self.greedy_variables = [v for v in variables if not _is_tree(v, request)]

        texts = request.instructions, find_description(request.schema_)
        is_catalogue = request.layout == "catalogue"
        build = builder.build_catalogue if is_catalogue else builder.build_questions
        self.prompt, branches = build(self.fields, "\n\n".join(filter(None, texts)))
        self.tries = _build_tries(variables, branches)
        self.forest = Forest([self.tries[variable.id] for variable in self.tree_variables])

        greedy_tries = [self.tries[variable.id] for variable in self.greedy_variables]
        forks = self.forest.forks + [trie.nodes[0].fork for trie in greedy_tries if trie.nodes]
        self.first_query = TreeQuery(forks) if forks else None
        """Every fork of the tree variables, then the first fork of each greedy one."""
        self.max_rows = len(self.first_query.tree) if self.first_query else 0
        """The most tree rows that one context can need, in all its rounds."""
        for trie in greedy_tries:
            self.max_rows += (max(map(len, trie.reads)) - 1) * _depth(trie) if trie.nodes else 0

        depth = max(map(_depth, self.tries.values()))
        self.max_prompt_tokens = builder.max_tokens - depth
        if (num_tokens := self.prompt.min_tokens) > self.max_prompt_tokens:
            raise builder.overflow(f"{num_tokens + depth:,} tokens")

        self._num_traced = sum(len(b.stem) + sum(map(len, b.paths)) for b in branches)
        self.size = len(self.prompt.prefix) + self._num_traced + sum(len(f.path) for f in forks)
        """Tokens held, as a measure of memory."""

    def count_returned_values(self, request: DecisionRequest) -> int:
        """For one context, apart from its prompt's tokens in a trace."""
        top = request.top_probabilities
        sizes = [len(variable.texts) for variable in self.tree_variables]
        count = len(self.variables) + sum(size if top is None else min(size, top) for size in sizes)
        count += sum(sizes) if request.coverage else 0
        return count + (self._num_traced if request.trace else 0)


def _is_tree(variable: Field, request: DecisionRequest) -> bool:
    reasons = {
        f"aggregate {variable.aggregate}": variable.aggregate != "mode",
        "calibration": request.calibration,
        "permutations": request.permutations > 1,
    }
    needs_tree = next((reason for reason, applies in reasons.items() if applies), None)
    if request.mode == "greedy" and needs_tree:
        raise field_error(variable.name, f"{needs_tree} needs mode tree or auto")
    if needs_tree or variable.label is not None or request.mode == "tree":
        return True
    return request.mode == "auto" and len(variable.texts) <= request.tree_max


def _build_tries(variables: list[Field], branches: list[Branch]) -> dict[str, ValueTrie]:
    tries, num_stem_tokens = {}, 0
    for variable, branch in zip(variables, branches, strict=True):
        try:
            tries[variable.id] = trie = ValueTrie(branch.paths)
        except IndistinctValuesError as error:
            first, second = (quote(variable.values[index]) for index in error.args)
            raise field_error(
                variable.name, f"the model's tokenizer cannot tell {first} from {second}"
            ) from None
        num_stem_tokens += len(branch.stem) * len(trie.nodes)
        if num_stem_tokens > _MAX_STEM_TOKENS:
            raise InvalidRequestError(
                "schema: its questions' tokens times their points of choice pass the limit of"
                f" {_MAX_STEM_TOKENS:,}. Ask fewer at once, or use the catalogue layout."
            )
        trie.graft_onto(branch.stem)
    return tries


def _depth(trie: ValueTrie) -> int:
    return max((len(node.fork.path) for node in trie.nodes), default=0)
