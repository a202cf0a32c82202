from typing import get_type_hints

from treeserve_client.options import Options
from treeserve_client.wire.request import DecisionRequest

# The client sets the first three itself, and its answers have no place for a trace.
NOT_CHOSEN = {"contexts", "schema_", "on_error", "trace", "hidden_states"}


def test_callers_can_choose_every_key_of_a_request():
    chosen = get_type_hints(Options).keys() - {"progress"}
    assert chosen == DecisionRequest.model_fields.keys() - NOT_CHOSEN
