"""The draft replicas, as a target sees them."""

import asyncio
import logging
from collections import defaultdict
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.cluster.transport import over_grpc
from deployments.messages import DraftCall, DraftReply
from deployments.replicas.draft_line import DraftLine
from speculative import Draft, DraftRequest

logger = logging.getLogger("treeserve")

_PAUSE_S = 1.0


class DraftPool:
    def __init__(self, draft: DeploymentHandle[Any]) -> None:
        self._draft = over_grpc(draft).draft
        self._holders: dict[str, str] = {}
        self._lines: dict[str, DraftLine] = {}

    async def draft_all(self, requests: list[DraftRequest]) -> dict[str, Draft]:
        """Returns only once a drafter is up. The wait wakes one, and stops further requests."""
        by_holder = defaultdict(list)
        for request in requests:
            by_holder[self._holders.get(request.sequence_id)].append(request)
        calls = [DraftCall(batch, holder) for holder, batch in by_holder.items()]
        replies = await asyncio.gather(*map(self._call, calls))
        self._holders = {id_: holder for holder, drafts in replies for id_ in drafts}
        return {id_: draft for _, drafts in replies for id_, draft in drafts.items()}

    async def _call(self, call: DraftCall) -> tuple[str, dict[str, Draft]]:
        """Also gives the replica that answered."""
        if (holder := call.replica_id) and (line := self._lines.get(holder)) and not line.is_broken:
            return holder, await line.draft_all(call.requests)
        reply = await self._call_serve(call)
        if reply.replica_id not in self._lines:
            for gone in [name for name, line in self._lines.items() if line.has_hung_up]:
                self._lines.pop(gone).close()
            self._lines[reply.replica_id] = DraftLine(reply.line_address)
        return reply.replica_id, reply.drafts

    async def _call_serve(self, call: DraftCall) -> DraftReply:
        while True:
            try:
                reply: DraftReply = await self._draft.remote(call)
            except (RayError, RayServeException, RpcError) as error:
                if call.requests:
                    logger.warning("Generating without the drafter (%s).", type(error).__name__)
                # The text has moved on, and may be what killed it.
                call = DraftCall([], None)
                await asyncio.sleep(_PAUSE_S)
            else:
                return reply
