import json
from typing import Any

import typer


def parse_engine_args(text: str | None) -> dict[str, Any]:
    try:
        if not isinstance(args := json.loads(text or "{}"), dict):
            raise ValueError("must be a JSON object")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--engine-args") from None
    return args
