import heapq

import numpy as np

from decision.aggregate import choose, quantile
from decision.field import Field
from decision.plan import Plan
from decision.prompt import Context
from decision.request import DecisionRequest
from decision.response import FieldAnswer, FieldTrace, Result, ResultUsage
from decision.trie import GreedyWalk, Node
from tokentree import Scores, TreeQuery


class Ballot:
    """One context's progress: score `query` and `record` it, until there is no query left."""

    def __init__(self, plan: Plan, context: Context, request: DecisionRequest) -> None:
        self._plan, self._context, self._request = plan, context, request
        self._walks = {f.name: GreedyWalk(plan.tries[f.name].root) for f in plan.greedy_fields}
        self._tree_logprobs = np.empty(0)
        self._num_rows = 0
        self.tokens = plan.prompt.prefix + context.tokens
        self.query = plan.first_query
        self.num_rounds = 0

    def record(self, scores: Scores) -> None:
        logprobs = scores.logprobs.astype(np.float64)
        if self.num_rounds == 0:
            self._tree_logprobs, logprobs = np.split(logprobs, [self._plan.forest.num_reads])
        self.num_rounds += 1
        self._num_rows += scores.num_rows
        for walk in self._walks.values():
            if isinstance(walk.position, Node):
                own, logprobs = np.split(logprobs, [len(walk.position.children)])
                walk.advance(own)
        forks = [w.position.fork for w in self._walks.values() if isinstance(w.position, Node)]
        self.query = TreeQuery(forks) if forks else None

    def result(self) -> Result:
        plan, request = self._plan, self._request
        weighed = zip(plan.tree_fields, plan.forest.weigh(self._tree_logprobs), strict=True)
        answers = {field.name: self._tree_answer(field, *weights) for field, weights in weighed}
        answers |= {field.name: self._greedy_answer(field) for field in plan.greedy_fields}
        return Result(
            decision={field.name: answers[field.name].value for field in plan.fields},
            fields={field.name: answers[field.name] for field in plan.fields},
            usage=ResultUsage(
                context_tokens=max(0, len(self.tokens) - plan.prompt.num_shared_tokens),
                scored_rows=self._num_rows,
                truncated_tokens=self._context.num_truncated if request.truncate else None,
            ),
            trace={f.name: self._trace(f) for f in plan.fields} if request.trace else None,
        )

    def _tree_answer(
        self, field: Field, probabilities: list[float], label_mass: float | None
    ) -> FieldAnswer:
        chosen = choose(field, probabilities)
        by_key = list(zip(field.keys, probabilities, strict=True))
        if (top := self._request.top_probabilities) is not None:
            by_key = heapq.nlargest(top, by_key, key=lambda pair: pair[1])
        interval = None
        if field.ascending:
            low, high = quantile(field, probabilities, 0.1), quantile(field, probabilities, 0.9)
            interval = field.values[low], field.values[high]
        return FieldAnswer(
            value=field.values[chosen],
            probability=probabilities[chosen],
            probabilities=dict(by_key),
            interval_p10_p90=interval,
            scored_nodes=len(self._plan.tries[field.name].nodes),
            tree=True,
            label_mass=label_mass,
        )

    def _greedy_answer(self, field: Field) -> FieldAnswer:
        walk = self._walks[field.name]
        assert isinstance(walk.position, int)
        return FieldAnswer(
            value=field.values[walk.position],
            probability=walk.probability,
            scored_nodes=walk.num_nodes,
            tree=False,
            label_mass=walk.label_mass,
        )

    def _trace(self, field: Field) -> FieldTrace:
        trie = self._plan.tries[field.name]
        paths = zip(field.keys, trie.paths, strict=True)
        return FieldTrace(
            prompt_token_ids=[*self.tokens, *trie.paths[0][: trie.stem_len]],
            paths={key: list(path[trie.stem_len :]) for key, path in paths},
        )
