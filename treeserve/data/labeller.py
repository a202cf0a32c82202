import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from tokentree.log import logger
from treeserve.local.models import EngineDiedError
from treeserve_client.client import Client
from treeserve_client.tables.columns import ask_for_columns
from treeserve_client.tables.labelling import TableLabelling
from treeserve_client.tables.row_context import ContextSpec


class Labeller:
    """One of Ray Data's actors: `Client.label`, with the same models for all of its batches."""

    def __init__(
        self,
        open_client: Callable[[], Client],
        task: dict[str, Any],
        spec: ContextSpec,
        image_folder: Path,
        probabilities: bool,
    ) -> None:
        self._task, self._has_probabilities = task, probabilities
        self._spec, self._image_folder = spec, image_folder
        self._client = client = open_client()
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
