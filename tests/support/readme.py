"""The README's examples, and what `transformers` answers with a small real model."""

import json
import re
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from decision.pipeline import decide
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor, Model
from tests.support.hashes import HashScorer
from tests.support.models import CachingModel, next_logprobs
from tests.support.schemas import ROOT
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import DecisionRequest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (ROOT / "README.md").read_text()
DECIDE = re.search(r"uv run treeserve (decide .*)", README)[1].split()
SCRIPT = re.search(r"```python\n(.*?)```", README, re.S)[1]
SCHEMA = json.loads((ROOT / DECIDE[1]).read_text())


def load_decider(dtype=torch.float32):
    """Gives a function that answers a request as a server would."""
    plain = {"attn_implementation": "eager", "use_kernels": False}
    module = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **plain)
    module.to("cuda" if torch.cuda.is_available() else "cpu")
    scorer = HashScorer()
    scorer.next_logprobs = partial(next_logprobs, module)
    if not torch.cuda.is_available():
        scorer.next_logprobs = CachingModel(module).next_logprobs
    spec = TokenizerSpec.of(AutoTokenizer.from_pretrained(MODEL), scorer.max_tokens)
    model = Model(MODEL, Weights(model=MODEL, revision="main"), Compiler(spec))
    return lambda request: decide(
        DecisionRequest.model_validate(request), LocalExecutor(model, scorer)
    )
