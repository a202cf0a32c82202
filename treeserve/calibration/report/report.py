import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from treeserve.calibration.report.figures import Evaluation
from treeserve_client.replacing import replacing
from treeserve_client.wire.errors import InvalidRequestError


class Report(Evaluation):
    """What `evaluate` found. Its attributes are the keys of its JSON.

    It prints as the command's text, and shows itself in a notebook with plots.
    """

    _title: str = "the table"

    @classmethod
    def of(cls, evaluation: Evaluation, title: str) -> Self:
        report = cls(**dict(evaluation))
        report._title = title
        return report

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    def to_html(self) -> str:
        """A whole page."""
        return self._write_html(is_page=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `.html` or `.json`. An old file stays until the new one is whole."""
        writers = {".html": self.to_html, ".json": self.to_json}
        if (write := writers.get(Path(path).suffix.lower())) is None:
            raise InvalidRequestError(f"{os.fspath(path)}: a report is saved as .html or .json")
        with replacing(Path(path)) as file:
            file.write(write().encode())

    def __str__(self) -> str:
        from treeserve.calibration.report.text import write_text  # rich and Jinja are slow to load

        return write_text(self)

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """In full, it would fill a screen."""
        yield "model", self.model
        yield "accuracy", {name: round(own.accuracy, 3) for name, own in self.fields.items()}

    def _repr_html_(self) -> str:
        return self._write_html(is_page=False)

    def _write_html(self, *, is_page: bool) -> str:
        from treeserve.calibration.report.text import write_html

        # Half an emoji cannot be written.
        return write_html(self, self._title, is_page=is_page).encode(errors="replace").decode()
