"""Whether a request, and the model that gets it, are those that its profile was made with."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence

from decision.schema.examples import read_examples, shuffle
from decision.schema.field import Field, list_variables
from decision.schema.parse import find_description
from treeserve_client.wire.errors import InvalidRequestError, quote
from treeserve_client.wire.profile import Profile, Setup, Weights
from treeserve_client.wire.request import Task

_MAX_CHANGES = 8


class MismatchError(InvalidRequestError):
    pass


def describe_setup(request: Task, fields: Sequence[Field]) -> Setup:
    """`request` leaves none of the prompt's options open."""
    assert request.prompt_version is not None
    assert request.scoring
    shots = shuffle(read_examples(request.examples, fields))
    return Setup(
        schema_digest=digest_json([find_description(request.schema_), [*map(_describe, fields)]]),
        instructions=request.instructions,
        layout=request.layout,
        permutations=request.permutations,
        prompt_version=request.prompt_version,
        scoring=request.scoring,
        demonstrations=bool(request.demonstrations),
        reasoning_tokens=request.reasoning_tokens,
        examples_digest=digest_json(shots) if shots else "",
        truncate=request.truncate,
        chunk_tokens=request.chunk_tokens,
        field_digests={field.name: _digest_parts(field) for field in fields},
    )


def check_setup(request: Task, fields: Sequence[Field]) -> None:
    if (profile := request.calibration) is None:
        return
    setup = describe_setup(request.inherit_from_profile(), fields)
    if differences := list(_compare_setups(profile, setup)):
        raise _mismatch(*differences)
    sizes = {variable.id: len(variable.texts) for variable in list_variables(fields)}
    for stage in profile.list_stages():
        for id_, correction in stage.corrections.items():
            if len(correction.bias) != sizes.get(id_):
                raise _mismatch(f"other values for {quote(id_)}")


def check_weights(made_with: Weights, found: Weights, role: str) -> None:
    if differences := list(_compare(made_with, found, {"adapter"})):
        raise _mismatch(f"the {role}'s {differences[0]}")
    if made_with.adapter != found.adapter:
        if not made_with.adapter:
            raise _mismatch("no adapter")
        raise _mismatch("another adapter" if found.adapter else "an adapter; name it in model")


def _compare_setups(profile: Profile, found: Setup) -> Iterator[str]:
    made_with = profile.setup
    if found.schema_digest != made_with.schema_digest:
        yield f"another schema: {_explain_schema(made_with, found)}"
    if found.examples_digest != made_with.examples_digest:
        yield "other examples" if made_with.examples_digest else "no examples"
    skipped = {"schema_digest", "field_digests", "examples_digest"}
    yield from _compare(
        made_with, found, skipped | ({"truncate"} if profile.version < 2 else set())
    )


def _explain_schema(made_with: Setup, found: Setup) -> str:
    old, new = made_with.field_digests, found.field_digests
    if not old:
        return "any change to a name, value or description counts"
    changes = [f"{quote(name)} is new" for name in new if name not in old]
    changes += [f"{quote(name)} is missing" for name in old if name not in new]
    changes += [
        f"the {part} of {quote(name)} changed"
        for name, parts in old.items()
        for part, digest in new.get(name, {}).items()
        if digest != parts.get(part)
    ]
    if not changes and list(old) != list(new):
        return "the order of its fields changed"
    return ", ".join(changes[:_MAX_CHANGES]) or "its own description changed"


def _digest_parts(f: Field) -> dict[str, str]:
    cases = [f, *f.cases]
    parts = {
        "values": [[case.texts, case.conditions] for case in cases],
        "description": [f.description, f.question],
        "values' descriptions": [[note for note in case.notes if note] for case in cases],
        "settings": [f.step, f.aggregate, f.is_presence, str(f.label_counts), *_describe_extras(f)],
    }
    return {name: digest_json(part)[:8] for name, part in parts.items()}


def _describe(f: Field) -> list[object]:
    """What the model reads and what is reported, however it was spelt. Profiles hold its digest."""
    return [
        *(f.path, f.texts, f.description, f.notes, f.question, f.step, f.aggregate, f.is_presence),
        *([f.label_counts.start, f.label_counts.stop] if f.label_counts else []),
        *([case.conditions, _describe(case)] for case in f.cases),
        *_describe_extras(f),
    ]


def _describe_extras(f: Field) -> list[object]:
    """Nothing for a field without them, so that its digests stay those of earlier releases."""
    return [[f.pointer, f.combine]] if f.pointer or f.combine else []


def digest_json(data: object) -> str:
    """Profiles and resume files hold these."""
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def _compare(
    made_with: Setup | Weights, found: Setup | Weights, skipped: Collection[str] = ()
) -> Iterator[str]:
    for key, value in made_with:
        if key not in skipped and value != (other := getattr(found, key)):
            yield f"{key} {quote(value, 80)}, not {quote(other, 80)}"


def _mismatch(*differences: str) -> MismatchError:
    return MismatchError(f"calibration: the profile was made with {'; with '.join(differences)}")
