"""A Serve application with its own route, which calls treeserve by handle.

From this folder: serve run triage_app:build
"""

from typing import Any

import ray
from fastapi import FastAPI, HTTPException
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.app import build_component
from treeserve import DecisionError, DecisionRequest

SCHEMA = {"team": {"type": "enum", "choices": ["billing", "technical", "shipping"]}}
api = FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Triage:
    def __init__(self, treeserve: DeploymentHandle) -> None:
        self._treeserve = treeserve

    @api.get("/triage")
    async def triage(self, text: str) -> str:
        """The team that should answer, or a person where the model is unsure."""
        request = DecisionRequest(contexts=[text], schema=SCHEMA)
        try:
            response = await self._treeserve.decide.remote(request)
        except DecisionError as error:
            raise HTTPException(error.code, error.message) from None
        team = response.results[0].fields["team"]
        return team.value if team.probability > 0.8 else "a person"


def build(args: dict[str, Any]) -> serve.Application:
    # The model's share of CPUs and GPUs depends on the cluster, which `serve run` starts later.
    ray.init(ignore_reinit_error=True)
    target = {"model": args.get("model", "HuggingFaceTB/SmolLM2-1.7B-Instruct")}
    return Triage.bind(build_component({"target": target}))
