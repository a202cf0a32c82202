import logging
import os
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
from anyio.from_thread import start_blocking_portal

from treeserve.data.pools import ApplicationPool, EnginePool
from treeserve.local.models import EngineDiedError
from treeserve_client.batches import Batcher
from treeserve_client.tables.arrow_cells import read_cells
from treeserve_client.tables.columns import AnswerColumns
from treeserve_client.tables.row_context import ContextReader, ContextSpec
from treeserve_client.wire.contexts import Context
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse

logger = logging.getLogger("treeserve")


def make_reader(spec: ContextSpec, columns: list[str], image_folder: Path) -> ContextReader:
    try:
        return ContextReader(spec, columns, image_folder)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"the dataset {error.message}") from None


class Labeller:
    """One of Ray Data's actors. Its calls come from several threads, and share one event loop."""

    def __init__(
        self,
        pool: ApplicationPool | EnginePool,
        request: dict[str, Any],
        spec: ContextSpec,
        image_folder: Path,
        probabilities: bool,
    ) -> None:
        request = request | AnswerColumns(request, [], probabilities=probabilities).request_keys
        self._request, self._spec, self._image_folder = request, spec, image_folder
        self._has_probabilities = probabilities
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        self._portal = resources.enter_context(start_blocking_portal())
        parsed = DecisionRequest.from_data(request | {"contexts": [""]})
        decider = self._portal.call(pool.connect, parsed)
        resources.callback(self._portal.call, decider.close)

        # It must not hold `self`, or the engine would outlive the job.
        async def send(contexts: list[Context]) -> DecisionResponse:
            try:
                return await decider.decide(request | {"contexts": contexts})
            except EngineDiedError:
                logger.exception("Exiting, so that Ray Data starts this actor again.")
                await decider.close()
                os._exit(1)

        self._batcher = Batcher(send, logger.warning)

    def __call__(self, batch: pa.Table) -> pa.Table:
        names = batch.column_names
        reader = make_reader(self._spec, names, self._image_folder)
        items = ((None, reader.read(cells)) for cells in read_cells(batch.select(reader.columns)))
        columns = AnswerColumns(self._request, names, probabilities=self._has_probabilities)
        parts = self._batcher.run_blocking(items, self._portal)
        answers = columns.to_arrow([columns.fill(outcome) for part in parts for _, outcome in part])
        for field, cells in zip(answers.schema, answers.columns, strict=True):
            batch = batch.append_column(field, cells)
        return batch
