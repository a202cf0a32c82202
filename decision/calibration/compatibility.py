"""Whether a request, and the model that gets it, are those that its profile was made with."""

import hashlib
import json
from collections.abc import Sequence

from decision.calibration.profile import Setup, Stage, Weights
from decision.errors import InvalidRequestError, quote
from decision.request import DecisionRequest
from decision.schema.field import Field, list_variables
from decision.schema.parse import find_description


class MismatchError(InvalidRequestError):
    pass


def describe_setup(request: DecisionRequest, fields: Sequence[Field], version: int) -> Setup:
    # Stored in profiles: what the model reads and what is reported, however it was spelt.
    parts = [
        [f.path, f.texts, f.description, f.notes, f.question, f.step, f.aggregate, f.is_presence]
        + ([f.label_counts.start, f.label_counts.stop] if f.label_counts else [])
        for f in fields
    ]
    schema = json.dumps([find_description(request.schema_), parts])
    return Setup(
        schema_digest=hashlib.sha256(schema.encode()).hexdigest(),
        instructions=request.instructions,
        layout=request.layout,
        permutations=request.permutations,
        prompt_version=version,
    )


def check_setup(request: DecisionRequest, fields: Sequence[Field]) -> None:
    if (profile := request.calibration) is None:
        return
    version = request.prompt_version or profile.setup.prompt_version
    setup = describe_setup(request, fields, version)
    if setup.schema_digest != profile.setup.schema_digest:
        raise _mismatch("another schema; any change to a name, value or description counts")
    _compare(profile.setup, setup, "")
    sizes = {variable.id: len(variable.texts) for variable in list_variables(fields)}
    for stage in filter(None, (profile.target, profile.cascade)):
        for id_, correction in stage.corrections.items():
            if len(correction.bias) != sizes.get(id_):
                raise _mismatch(f"other values for {quote(id_)}")


def check_weights(stage: Stage, weights: Weights, role: str) -> None:
    _compare(stage.weights, weights, f"the {role}'s ")


def _compare(made_with: Setup | Weights, found: Setup | Weights, owner: str) -> None:
    for key, value in made_with:
        if value != (other := getattr(found, key)):
            raise _mismatch(f"{owner}{key} {quote(value, 80)}, not {quote(other, 80)}")


def _mismatch(difference: str) -> MismatchError:
    return MismatchError(f"calibration: the profile was made with {difference}")
