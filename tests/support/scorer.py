from dataclasses import replace

from decision.images import ImageSpec
from decision.pipeline import decide
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor, Model
from tests.support.hashes import HashScorer
from tests.support.tokenizers import byte_level
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import DecisionRequest

IMAGES = ImageSpec(("<unk>",) * 8, num_tokens=100)


def make_model(name="hash", **weights):
    """It takes images, and has the adapters `legal` and `medical`."""
    spec = replace(TokenizerSpec.of(byte_level(), HashScorer.max_tokens), images=IMAGES)
    weights = Weights(**{"model": name, "revision": "1"} | weights)
    return Model(name, weights, Compiler(spec), adapters={"legal": "1", "medical": "2"})


async def list_scored_tokens(tokenizer, request):
    """For each pass that a request takes: its prompt, and each fork's path and choices."""
    scorer = HashScorer(len(tokenizer))
    compiler = Compiler(TokenizerSpec.of(tokenizer, scorer.max_tokens))
    model = Model("hash", Weights(model="hash", revision="1"), compiler)
    await decide(DecisionRequest.from_data(request), LocalExecutor(model, scorer))
    return [
        [prompt, [[list(fork.path), list(fork.choices)] for fork in query.forks]]
        for prompt, query, _ in scorer.calls
    ]
