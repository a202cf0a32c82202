"""`suggest`: chooses the rows of a study that are most worth labelling."""

import numpy as np

from decision.embedding import cut_for_embedder
from decision.schema.field import list_fixed
from treeserve.calibration.fit.corrections import Observations
from treeserve.calibration.fit.names import list_name_texts
from treeserve.calibration.fit.selection import select_rows
from treeserve.calibration.fit.split import Split
from treeserve.calibration.rows.dataset import identify
from treeserve.calibration.scoring.embedding import NO_IMAGES, embed_rows
from treeserve.calibration.study import Study
from treeserve.files.table import FileError
from treeserve_client.wire.errors import DecisionError


def choose_rows(study: Study) -> list[int]:
    """Among the unlabelled rows, the most useful first."""
    dataset, client, settings = study.dataset, study.client, study.settings
    if dataset.has_images or dataset.sources.options.context.image_columns:
        raise FileError(f"{dataset.name}: suggest runs only the embedder, and {NO_IMAGES}")
    if not (fields := list_fixed(dataset.fields)):
        raise FileError(f"{dataset.name}: suggest needs a field whose values are in the schema")
    rows = _list_usable_rows(study)
    labels = [dataset.rows[n].labels.by_field for n in rows]
    if all(labels):
        raise FileError(f"{dataset.name}: has no text without a label")

    texts = {n: cut_for_embedder(str(dataset.rows[n].text), "ends") for n in rows}
    names = list_name_texts(fields)
    embedded = client.call(embed_rows, client.backend, texts, names, settings.progress)
    evidence = Observations(None, np.array([*embedded.vectors.values()]), embedded.names, labels)
    return [rows[index] for index in select_rows(fields, evidence, settings.rows)]


def _list_usable_rows(study: Study) -> list[int]:
    """Each text once, in random order. A guarantee's held-out rows must not steer the choice."""
    records = study.dataset.rows
    fitted = Split(records, len(study.dataset.fields), study.settings.held_out).fitted
    usable = (n for n in fitted if not isinstance(records[n].text, DecisionError))
    by_text = {identify(records[n].text): n for n in usable}
    return [*by_text.values()]
