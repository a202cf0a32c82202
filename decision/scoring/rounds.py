from collections import ChainMap
from collections.abc import Iterable, Mapping

import numpy as np

from decision.answers.fields import VariableScores, make_even_scores
from decision.prompt.tokenize import TokenizedContext
from decision.schema.field import Field
from decision.scoring.lean.lean import Biases, add_bias
from decision.scoring.plan import Plan
from decision.scoring.pointing.searches import RowInput, Searches, search_evidence
from decision.scoring.scores import ContextScores, EvidenceByField
from decision.scoring.states import States
from decision.scoring.trie import GreedyWalk, Node
from tokentree.query import Fork, Tap, TreeQuery
from tokentree.scorer import Scores, Thought
from tokentree.tree import Path
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldAnswer, FieldTrace, ResultUsage


class ContextRounds:
    """One context's progress: score `query` and `record` it, until there is no query left."""

    def __init__(
        self, plan: Plan, context: TokenizedContext, request: Task, row: RowInput | None = None
    ) -> None:
        """With `row`, this and `record` block, and may raise `ContextError`."""
        self._plan, self._context, self._request = plan, context, request
        self._walks = {q.id: GreedyWalk(plan.tries[q.id].root) for q in plan.greedy_questions}
        self._thought: Thought | None = None
        self._tree_logprobs = self._phrase_logprobs = np.empty(0)
        self._states: States | None = None
        self._num_rows = self._num_image_tokens = 0
        self.tokens = context.tokens
        """Between the prefix and the tree."""
        self.query = plan.first_query
        self.num_rounds = self.num_cached_tokens = 0
        self._searches, self._tail = Searches[Mapping[str, FieldAnswer]]([]), Path()
        if row and plan.pointers and plan.pointers.fields:
            asker = plan.pointers.make_asker(context)
            self.tokens, self._tail = asker.tokens, asker.tail
            self._searches = plan.pointers.search(asker, row, request.evidence)
            first = plan.first_query
            self.query = self._join(first.forks, first.taps) if first else self._join((), ())

    def record(self, scores: Scores) -> None:
        logprobs = scores.logprobs.astype(np.float64)
        if self.num_rounds == 0:
            self.num_cached_tokens = scores.num_cached_tokens
            self._tree_logprobs, logprobs = np.split(logprobs, [self._plan.forest.num_reads])
            self._phrase_logprobs, logprobs = np.split(logprobs, [len(self._plan.phrases.forks)])
        if scores.states is not None:
            self._states = dict(zip(self._plan.taps, scores.states, strict=True))
        if scores.thought:
            self._thought = scores.thought
            self.tokens = [*self.tokens, *scores.thought.tokens, *self._plan.prompt.bridge]
        self.num_rounds += 1
        self._num_rows += scores.num_rows
        self._num_image_tokens = scores.num_image_tokens
        for walk in self._walks.values():
            if isinstance(walk.position, Node):
                own, logprobs = np.split(logprobs, [len(walk.position.children)])
                walk.advance(own)
        self._searches.record(logprobs)
        forks = [w.position.fork for w in self._walks.values() if isinstance(w.position, Node)]
        self.query = self._join(forks, ())

    def read(self, biases: Biases) -> ContextScores:
        plan, request, thought = self._plan, self._request, self._thought
        biases = plan.phrases.add_to(biases, self._phrase_logprobs)
        weighed = zip(plan.tree_questions, plan.forest.weigh(self._tree_logprobs), strict=True)
        by_question = {
            q.id: VariableScores(*weights, plan.tries[q.id].num_choice_points)
            for q, weights in weighed
        }
        by_question |= {id_: add_bias(by_question[id_], bias) for id_, bias in biases.items()}
        num_tokens = len(plan.prompt.prefix) + len(self.tokens) - plan.prompt.num_shared_tokens
        num_thought = len(thought.tokens) if thought else 0
        known = {q.name: self._answer_greedy(q) for q in plan.greedy_questions}
        return ContextScores(
            plan.marginals.sum(by_question) if plan.has_scores else make_even_scores(plan.fields),
            known_answers=known | dict(ChainMap(*map(dict, self._searches.found))),
            usage=ResultUsage(
                context_tokens=max(0, num_tokens - num_thought) + self._num_image_tokens,
                scored_rows=self._num_rows,
                truncated_tokens=self._context.num_truncated if request.truncate else None,
                reasoning_tokens=num_thought if thought else None,
            ),
            trace={q.id: self._trace(q, biases) for q in plan.questions} if request.trace else None,
            reasoning=thought.text if thought else None,
            states=self._states,
        )

    def _join(self, forks: Iterable[Fork], taps: Iterable[Tap]) -> TreeQuery | None:
        """Those of the schema's tree, and then the context's own."""
        forks = [
            fork._replace(path=self._tail + fork.path) for fork in forks
        ] + self._searches.forks
        taps = [tap._replace(path=self._tail + tap.path) for tap in taps]
        return self._plan.make_query(self.tokens, forks, taps) if forks or taps else None

    def _answer_greedy(self, field: Field) -> FieldAnswer:
        walk = self._walks[field.id]
        assert isinstance(walk.position, int)
        return FieldAnswer(
            value=field.values[walk.position],
            probability=walk.probability,
            scored_nodes=walk.num_nodes,
            tree=False,
            label_mass=walk.label_mass,
        )

    def _trace(self, question: Field, biases: Biases) -> FieldTrace:
        trie, prefix = self._plan.tries[question.id], self._plan.prompt.prefix
        keys = question.openings if question.label_counts else question.keys
        paths, bias = zip(keys, trie.paths, strict=True), biases.get(question.id)
        return FieldTrace(
            prompt_token_ids=[*prefix, *self.tokens, *self._tail, *trie.common_path],
            paths={key: list(path[trie.num_shared :]) for key, path in paths},
            bias=None if bias is None else dict(zip(keys, bias.tolist(), strict=True)),
        )


class EvidenceRound:
    """The one that follows a context's answers."""

    def __init__(
        self,
        plan: Plan,
        context: TokenizedContext,
        row: RowInput,
        answers: Mapping[str, FieldAnswer],
        count: int,
    ) -> None:
        """It is for those of `answers` that have no evidence yet."""
        assert plan.pointers
        asker = plan.pointers.make_asker(context)
        answered = [(f, answers[f.name]) for f in plan.fields if f.name in answers]
        wanted = [(field, answer) for field, answer in answered if answer.evidence is None]
        self._searches = search_evidence(asker, row, wanted, count)
        self.tokens, forks = asker.tokens, self._searches.forks
        self.query = plan.make_query(self.tokens, forks) if forks else None

    def record(self, scores: Scores) -> None:
        self._searches.record(scores.logprobs.astype(np.float64))
        self.query = None

    def read(self) -> EvidenceByField:
        return dict(ChainMap(*map(dict, self._searches.found)))
