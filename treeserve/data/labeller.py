import logging
import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from treeserve.data.pools import ApplicationPool, EnginePool
from treeserve.local.models import EngineDiedError
from treeserve_client.tables.columns import ask_for_columns
from treeserve_client.tables.labelling import TableLabelling
from treeserve_client.tables.row_context import ContextSpec

logger = logging.getLogger("treeserve")


class Labeller:
    """One of Ray Data's actors: `Client.label`, with the same models for all of its batches."""

    def __init__(
        self,
        pool: ApplicationPool | EnginePool,
        task: dict[str, Any],
        spec: ContextSpec,
        image_folder: Path,
        probabilities: bool,
    ) -> None:
        self._task, self._has_probabilities = task, probabilities
        self._spec, self._image_folder = spec, image_folder
        self._client = client = pool.open_client(task.get("model"))
        self._batcher = client.make_batcher(ask_for_columns(task, probabilities), logger.warning)
        self._fields = client.call(self._batcher.pin).fields

    def __call__(self, batch: pa.Table) -> pa.Table:
        labelling = TableLabelling(batch, self._spec, self._image_folder)
        items = labelling.begin(self._task, self._fields, self._has_probabilities)
        try:
            for part in self._batcher.run_blocking(items, self._client.portal):
                labelling.add(part)
        except EngineDiedError:
            logger.exception("Exiting, so that Ray Data starts this actor again.")
            self._client.close()
            os._exit(1)
        return labelling.finish()
