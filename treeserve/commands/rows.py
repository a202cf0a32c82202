"""The options of every command that reads rows."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(about: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=about, rich_help_panel="Rows", **settings)


@dataclass(frozen=True)
class RowFlags:
    column: Annotated[
        list[str] | None,
        _option("Of the texts, or a dotted path. Several make a record. By default, text."),
    ] = None
    template: Annotated[
        str | None, _option(r'Makes the text from columns, as in "{subject}\n{body}".')
    ] = None
    image_column: Annotated[
        list[str] | None, _option("Of images' paths or bytes. It may be repeated.")
    ] = None
    image_root: Annotated[
        Path | None,
        _option(
            "The folder that images must be in. By default, the table's.",
            exists=True,
            file_okay=False,
        ),
    ] = None
    limit: Annotated[int | None, _option("Read only the first rows.", min=1, max=2**62)] = None
    format: Annotated[
        str | None, _option("In place of the input's suffix, such as csv or jsonl.gz.")
    ] = None
    sheet: Annotated[str | None, _option("Of a workbook, or the array of a JSON object.")] = None
    quotes: Annotated[
        bool | None,
        _option("Whether quotes enclose cells. By default, in CSV, and in TSV where they fit."),
    ] = None
    encoding: Annotated[str, _option("Of the input.")] = "utf-8"

    def to_keywords(self) -> dict[str, Any]:
        # A shell makes a real line break hard to type.
        template = self.template and self.template.replace(r"\n", "\n").replace(r"\t", "\t")
        return asdict(self) | {"template": template}
