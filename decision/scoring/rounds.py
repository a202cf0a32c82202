import numpy as np

from decision.answers.fields import VariableScores
from decision.prompt.tokenize import Context
from decision.request import DecisionRequest
from decision.response import FieldAnswer, FieldTrace, ResultUsage
from decision.schema.field import Field
from decision.scoring.plan import Plan
from decision.scoring.scores import ContextScores
from decision.scoring.trie import GreedyWalk, Node
from tokentree import Scores, TreeQuery


class ContextRounds:
    """One context's progress: score `query` and `record` it, until there is no query left."""

    def __init__(self, plan: Plan, context: Context, request: DecisionRequest) -> None:
        self._plan, self._context, self._request = plan, context, request
        self._walks = {v.id: GreedyWalk(plan.tries[v.id].root) for v in plan.greedy_variables}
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

    def read(self) -> ContextScores:
        plan, request = self._plan, self._request
        weighed = zip(plan.tree_variables, plan.forest.weigh(self._tree_logprobs), strict=True)
        by_variable = {
            v.id: VariableScores(*weights, len(plan.tries[v.id].nodes)) for v, weights in weighed
        }
        return ContextScores(
            by_variable,
            greedy_answers={v.name: self._answer_greedy(v) for v in plan.greedy_variables},
            usage=ResultUsage(
                context_tokens=max(0, len(self.tokens) - plan.prompt.num_shared_tokens),
                scored_rows=self._num_rows,
                truncated_tokens=self._context.num_truncated if request.truncate else None,
            ),
            trace={v.id: self._trace(v) for v in plan.variables} if request.trace else None,
        )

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

    def _trace(self, variable: Field) -> FieldTrace:
        trie = self._plan.tries[variable.id]
        paths = zip(variable.keys, trie.paths, strict=True)
        return FieldTrace(
            prompt_token_ids=[*self.tokens, *trie.stem, *trie.paths[0][: trie.num_shared]],
            paths={key: list(path[trie.num_shared :]) for key, path in paths},
        )
