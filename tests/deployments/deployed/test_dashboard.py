from tests.support.dashboard import ENGINE_ROWS, check_rows
from tests.support.generation import completion


def test_the_engines_export_what_the_dashboard_asks_for(app, cluster):
    app.complete(completion())
    for _ in range(2):  # the second finds its prefix in the cache
        app.decide(["Charged twice."])
    check_rows(cluster, ENGINE_ROWS)
