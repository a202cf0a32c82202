import json
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.calibration import SCHEMA, VERSION_1
from tests.support.dashboard import ROUTER_ROWS, check_rows
from tests.support.servers import wait_for


def test_the_routers_export_what_the_dashboard_asks_for(app, cluster, hash_model):
    """Ray exports a counter only once it has counted something."""
    profile = json.loads(VERSION_1.read_text())
    app.decide(["Charged twice."], schema=SCHEMA, calibration=profile, max_error=0.1)
    app.decide(["Charged twice."], cascade=1.0)
    with ThreadPoolExecutor() as pool, hash_model.holding():
        job = pool.submit(app.decide, ["HOLD"])
        pid = wait_for(lambda: max(app.ask_all("Target", "find_pid_if_busy")))
        psutil.Process(pid).kill()
    assert job.result()["results"]
    check_rows(cluster, ROUTER_ROWS)
    wait_for(lambda: len([r for r in app.replicas() if r["pid"] != pid]) == 2)
