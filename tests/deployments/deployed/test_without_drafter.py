"""It runs last in this folder, so nothing waits for the drafter's replacement."""

import psutil

from tests.support.generation import completion, tokens
from tests.support.servers import is_alive


def test_the_target_does_without_a_drafter_killed_mid_stream(app):
    body = completion(max_tokens=120)
    drafter, output = psutil.Process(app.replicas("Draft")[0]["pid"]), []
    for chunk in app.stream(body):
        output += tokens(chunk)
        if len(tokens(chunk)) > 1 and is_alive(drafter):
            drafter.kill()
    assert not is_alive(drafter)
    cascaded = app.decide(["a"], cascade=0.0)
    assert cascaded["results"][0]["answered_by"] == "target"
    assert "the target answered every context" in cascaded["warnings"][0]

    assert output == tokens(app.complete(body | {"speculation": False}))
