from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from decision.prompt.layout import Branch, PromptBuilder
from decision.prompt.wordings.wording import Wording
from decision.schema.examples import Shot, read_examples, shuffle
from decision.schema.field import Field, list_variables
from decision.schema.parse import field_error, read_fields
from decision.scoring.lean.fixed_texts import FixedTextLean
from decision.scoring.lean.lean import Lean
from decision.scoring.lean.own_texts import OwnTextLean
from decision.scoring.marginals import Marginals
from decision.scoring.phrases import Phrases
from decision.scoring.pointing.searches import Pointers, check_pointing
from decision.scoring.states import Reading
from decision.scoring.trie import Forest, IndistinctValuesError, ValueTrie
from tokentree.query import Fork, Tap, TreeQuery
from tokentree.threads import checkpoint
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import InvalidRequestError, quote
from treeserve_client.wire.request import Task

# Every fork holds the path to it, its question included.
_MAX_FORK_TOKENS = 4_000_000
_TOKENS_PER_VECTOR = 24
# What an answer that points has of probabilities, or a sentence of evidence of characters.
_POINTER_VALUES = 16


class Plan:
    """A compiled schema: all that is the same for every context."""

    def __init__(
        self, request: Task, fields: Sequence[Field], builder: PromptBuilder, reading: Reading
    ) -> None:
        wording = builder.wording
        self.fields = fields
        check_pointing(request, fields)
        self.questions = questions = wording.list_questions()
        parents = {name for question in questions for name, _ in question.conditions}
        self.greedy_questions = [q for q in questions if not _is_tree(q, request, parents)]
        self.has_scores = reading.needs_scores
        scored = questions if self.has_scores else []
        self.tree_questions = [q for q in scored if _is_tree(q, request, parents)]

        shots, builder = _choose_shots(request, builder)
        self.has_demonstrations = bool(builder.wording.demonstrated)
        self.prompt, branches = builder.build(shots)
        self.reasoning = builder.plan_reasoning(self.prompt)
        self.tries = _build_tries(questions, branches, request.scoring == "whole")
        self.forest = Forest([self.tries[question.id] for question in self.tree_questions])
        reads_on = wording.reads_into_phrases and request.scoring == "forks"
        self.phrases = Phrases(self.tree_questions if reads_on else [], self.tries)
        self.marginals = Marginals(wording.fields, questions)
        self.lean = self._plan_lean(builder.wording, shots)

        greedy_tries = [self.tries[question.id] for question in self.greedy_questions]
        forks = self.forest.forks + self.phrases.forks
        forks += [trie.nodes[0].fork for trie in greedy_tries if trie.nodes]
        tapped = reading.list_taps(self.fields)
        self.taps = {key: Tap(self.tries[id_].common_path, key[1]) for key, id_ in tapped.items()}
        """By variable and layer."""
        self.first_query = TreeQuery(forks, self.taps.values()) if forks or self.taps else None
        """The forks of the tree questions and their phrases, then each greedy one's first."""
        thought_room = self.reasoning.max_length if self.reasoning else 0
        self.max_rows = thought_room + len(self.first_query.tree) if self.first_query else 0
        """The most tokens that one context can need after it, in all its rounds."""
        for trie in greedy_tries:
            self.max_rows += (max(map(len, trie.reads)) - 1) * _depth(trie) if trie.nodes else 0

        first_depth = self.first_query.depth if self.first_query else 0
        self.pointers = None
        if request.evidence or any(field.pointer for field in fields):
            self.pointers = Pointers(request, fields, self.prompt, builder.closing)
            first_depth = max(first_depth, self.pointers.depth)
        depth = thought_room + max([first_depth, *map(_depth, self.tries.values())])
        self._window = builder.spec.max_tokens
        self.max_prompt_tokens = self._window - depth
        if (num_tokens := self.prompt.min_tokens) > self.max_prompt_tokens:
            raise builder.overflow(f"{num_tokens + depth:,} tokens")

        self._num_traced = sum(len(t.stem) + sum(map(len, t.paths)) for t in self.tries.values())
        self.size = len(self.prompt.prefix) + self._num_traced + sum(len(f.path) for f in forks)
        """Tokens held, as a measure of memory."""
        self.size += _TOKENS_PER_VECTOR * self.pointers.index.num_values if self.pointers else 0

    def make_query(
        self, tokens: list[int], forks: Sequence[Fork], taps: Sequence[Tap] = ()
    ) -> TreeQuery:
        """To follow one context's tokens. Raises `ContextError` unless it fits the window."""
        query = TreeQuery(forks, taps)
        if (excess := len(self.prompt.prefix) + len(tokens) + query.depth - self._window) > 0:
            raise ContextError(
                f"has {excess:,} tokens too many for the model's window, with its own choices or"
                " quotes; shorten it, or set chunk_tokens"
            )
        return query

    def count_returned_values(self, request: Task) -> int:
        """For one context, apart from its prompt's tokens in a trace."""
        count = count_returned_values(self.fields, request, {q.name for q in self.greedy_questions})
        return count + (self._num_traced if request.trace else 0)

    def _plan_lean(self, wording: Wording, shots: Sequence[Shot]) -> Lean:
        if wording.lean_probes == "own texts":
            return OwnTextLean(self.tree_questions, self.tries)
        if wording.lean_probes == "fixed texts":
            counts = {name: sum(name in s.answers for s in shots) for name in wording.demonstrated}
            return FixedTextLean(self.tree_questions, self.tries, counts)
        return Lean()


def count_returned_values(
    fields: Sequence[Field], request: Task, greedy: Collection[str] = ()
) -> int:
    """For one context, without a trace. `greedy` holds names of fields."""
    top, variables = request.top_probabilities, list_variables(fields)
    sizes = [len(variable.texts) for variable in variables if variable.name not in greedy]
    count = len(variables) + sum(size if top is None else min(size, top) for size in sizes)
    count += _POINTER_VALUES * sum(bool(field.pointer) + request.evidence for field in fields)
    return count + (sum(sizes) if request.coverage else 0)


def _choose_shots(request: Task, builder: PromptBuilder) -> tuple[list[Shot], PromptBuilder]:
    """All that the model is shown, and a builder whose wording knows what is demonstrated."""
    wording = builder.wording
    # They may answer fields that a screening leaves out.
    examples = read_examples(request.examples, read_fields(request)) if request.examples else []
    asked = request.demonstrations
    is_wanted = wording.demonstrates_by_default if asked is None else asked
    if is_wanted and (by_field := wording.list_demonstrations()):
        # Mixed, as a model leans to the answers that it saw last.
        shots = wording.order.arrange(shuffle(chain(examples, *by_field.values())))
        showing = replace(builder, wording=replace(wording, demonstrated=frozenset(by_field)))
        if asked or showing.has_room(shots):
            return shots, showing
    return wording.order.arrange(shuffle(examples)), builder


def _is_tree(question: Field, request: Task, parents: set[str]) -> bool:
    reasons = {
        f"aggregate {question.aggregate}": question.aggregate != "mode",
        "calibration": request.calibration,
        "permutations": request.permutations > 1,
        "scoring whole": request.scoring == "whole",
        "a dependence between fields": question.conditions or question.name in parents,
    }
    needs_tree = next((reason for reason, applies in reasons.items() if applies), None)
    if request.mode == "greedy" and needs_tree:
        raise field_error(question.name, f"{needs_tree} needs mode tree or auto")
    if needs_tree or question.label is not None or question.label_counts or request.mode == "tree":
        return True
    return request.mode == "auto" and len(question.texts) <= request.tree_max


def _build_tries(
    questions: list[Field], branches: Iterable[Branch], is_whole: bool
) -> dict[str, ValueTrie]:
    tries, num_fork_tokens = {}, 0

    def spend(num_tokens: int) -> None:
        nonlocal num_fork_tokens
        checkpoint()
        num_fork_tokens += num_tokens
        if num_fork_tokens > _MAX_FORK_TOKENS:
            raise InvalidRequestError(
                "schema: the tokens that lead to each of its points of choice add up to over"
                f" {_MAX_FORK_TOKENS:,}. Ask fewer at once, or shorten questions and values."
            )

    for question, (stem, paths) in zip(questions, branches, strict=True):
        try:
            tries[question.id] = ValueTrie(paths, stem=stem, is_whole=is_whole, spend=spend)
        except IndistinctValuesError as error:
            replies = question.openings if question.label_counts else question.values
            first, second = (quote(replies[index]) for index in error.args)
            raise field_error(
                question.name, f"the model's tokenizer cannot tell {first} from {second}"
            ) from None
    return tries


def _depth(trie: ValueTrie) -> int:
    return max((len(node.fork.path) for node in trie.nodes), default=0)
