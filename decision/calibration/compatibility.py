"""Whether a request, and the model that gets it, are those that its profile was made with."""

import hashlib
import json
from collections.abc import Sequence

from decision.calibration.profile import Setup, Stage, Weights
from decision.errors import InvalidRequestError, quote
from decision.request import DecisionRequest
from decision.schema.examples import read_examples, shuffle
from decision.schema.field import Field, list_variables
from decision.schema.parse import find_description


class MismatchError(InvalidRequestError):
    pass


def describe_setup(request: DecisionRequest, fields: Sequence[Field]) -> Setup:
    """`request` leaves none of the prompt's options open."""
    assert request.prompt_version is not None
    assert request.scoring
    shots = shuffle(read_examples(request.examples, fields))
    return Setup(
        schema_digest=_digest([find_description(request.schema_), list(map(_describe, fields))]),
        instructions=request.instructions,
        layout=request.layout,
        permutations=request.permutations,
        prompt_version=request.prompt_version,
        scoring=request.scoring,
        demonstrations=bool(request.demonstrations),
        reasoning_tokens=request.reasoning_tokens,
        examples_digest=_digest(shots) if shots else "",
    )


def check_setup(request: DecisionRequest, fields: Sequence[Field]) -> None:
    if (profile := request.calibration) is None:
        return
    setup = describe_setup(request.inherit_from_profile(), fields)
    if setup.schema_digest != profile.setup.schema_digest:
        raise _mismatch("another schema; any change to a name, value or description counts")
    if setup.examples_digest != (wanted := profile.setup.examples_digest):
        raise _mismatch("other examples" if wanted else "no examples")
    _compare(profile.setup, setup, "")
    sizes = {variable.id: len(variable.texts) for variable in list_variables(fields)}
    for stage in filter(None, (profile.target, profile.cascade)):
        for id_, correction in stage.corrections.items():
            if len(correction.bias) != sizes.get(id_):
                raise _mismatch(f"other values for {quote(id_)}")


def check_weights(stage: Stage, weights: Weights, role: str) -> None:
    _compare(stage.weights, weights, f"the {role}'s ")


def _describe(f: Field) -> list[object]:
    """What the model reads and what is reported, however it was spelt. Profiles hold its digest."""
    return [
        *(f.path, f.texts, f.description, f.notes, f.question, f.step, f.aggregate, f.is_presence),
        *([f.label_counts.start, f.label_counts.stop] if f.label_counts else []),
        *([case.conditions, _describe(case)] for case in f.cases),
    ]


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def _compare(made_with: Setup | Weights, found: Setup | Weights, owner: str) -> None:
    for key, value in made_with:
        if value != (other := getattr(found, key)):
            raise _mismatch(f"{owner}{key} {quote(value, 80)}, not {quote(other, 80)}")


def _mismatch(difference: str) -> MismatchError:
    return MismatchError(f"calibration: the profile was made with {difference}")
