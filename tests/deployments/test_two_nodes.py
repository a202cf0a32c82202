"""Two real Ray nodes with real engines, deployed by the manual's commands, and a link that fails.

The head has the router and a target. The other node has the drafter and a second target.
"""

import re
import secrets
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest
import yaml

from tests.support.cluster import API_KEY, App, model_args, repeating, target_args
from tests.support.generation import CHAIN, completion, count_drafts, tokens
from tests.support.network import Host, connected_hosts
from tests.support.schemas import ROOT
from tests.support.servers import SCRIPTS, home_without_cloud_probes, wait_for

pytestmark = pytest.mark.two_nodes
SECTION = (ROOT / "docs/deploy.md").read_text().partition("## An autoscaling cluster")[2]
EXPORTS, ON_HEAD, ON_OTHERS = re.findall(r"```sh\n(.*?)```", SECTION, re.S)[:3]
TOKEN = secrets.token_hex(32)


@dataclass
class Nodes:
    head: Host
    other: Host
    folder: Path
    app: App

    def run(self, host, commands, num_cpus=0, token=TOKEN):
        values = {"HEAD": self.head.address, "RAY_AUTH_TOKEN": token, "TREESERVE_API_KEY": API_KEY}
        exports = re.sub(r"(\w+)=\.\.\.", lambda found: f'{found[1]}="{values[found[1]]}"', EXPORTS)
        commands = commands.replace("ray start", f"ray start --num-cpus {num_cpus}")
        # Without what keeps the other tests' Ray on loopback.
        inherited = home_without_cloud_probes(self.folder)
        environment = {name: value for name, value in inherited.items() if name[:4] != "RAY_"}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(self.folder)}
        environment["PATH"] = f"{SCRIPTS}:{environment['PATH']}"
        script = ["ip", "netns", "exec", host.namespace, "bash", "-ec", exports + commands]
        # Ray's processes outlive the command, and would keep a pipe open.
        with (log := self.folder / "commands.log").open("w") as output:
            process = subprocess.run(
                script, cwd=self.folder, env=environment, stdout=output, stderr=output
            )
        return process.returncode, log.read_text()

    def join(self):
        # A node that Ray has given up must be started anew.
        self.other.kill_processes()
        # The drafter's two CPUs and the second target's one fit nowhere else.
        status, log = self.run(self.other, ON_OTHERS, num_cpus=3)
        assert status == 0, log
        on_other = Counter({("Target", self.other.address): 1, ("Draft", self.other.address): 1})
        wait_for(lambda: self.count_replicas() == self.on_head + on_other)

    @property
    def on_head(self):
        return Counter({("Router", self.head.address): 1, ("Target", self.head.address): 1})

    def count_replicas(self):
        url, key = "http://127.0.0.1:8265/api/serve/applications/", f"Bearer {TOKEN}"
        details = httpx.get(url, headers={"Authorization": key}, timeout=120).raise_for_status()
        application = details.json()["applications"]["treeserve"]
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return Counter(
            (name, replica["node_ip"])
            for name, deployment in application["deployments"].items()
            for replica in deployment["replicas"]
            if replica["state"] == "RUNNING"
        )

    def generates_with_drafts(self):
        """From both targets, as calls with other prompts go to other replicas."""
        bodies = [completion(prompt=f"{n} was charged") for n in range(8)]
        return all(count_drafts(self.app.complete(body))[0] for body in bodies)

    @contextmanager
    def under_load(self):
        """Decisions and generations, which must all be as at first. Gives when each text ended."""
        bodies = [completion(prompt=f"{n} was charged", max_tokens=24) for n in range(4)]
        texts = [tokens(self.app.complete(body | {"speculation": False})) for body in bodies]
        ends = [[] for _ in bodies]

        def generate(number):
            assert tokens(self.app.complete(bodies[number])) == texts[number]
            ends[number].append(time.monotonic())

        with self.app.under_load(num_clients=3, num_contexts=16), repeating(generate, len(bodies)):
            wait_for(lambda: all(ends))
            yield ends


def write_config(folder, target, drafter):
    config = yaml.safe_load((ROOT / "configs/cluster.yaml").read_text())
    config["applications"][0]["args"] = {
        "target": target_args(target) | {"num_gpus": 0, "num_replicas": 2},
        "draft": model_args(drafter) | {"num_gpus": 0, "num_cpus": 2},
        "speculation": {"max_depth": CHAIN.max_depth, "adaptive": False},
    }
    (folder / "configs").mkdir()
    (folder / "configs/cluster.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def cluster(tiny_model, tiny_drafter):
    # Ray's sockets need a short path.
    with TemporaryDirectory() as name, connected_hosts(2) as (head, other):
        write_config(Path(name), tiny_model("qwen3"), tiny_drafter)
        nodes = Nodes(head, other, Path(name), App("treeserve", 8000))
        with head.entered():
            status, log = nodes.run(head, ON_HEAD, num_cpus=1)
            assert status == 0, log
            wait_for(lambda: nodes.count_replicas() == nodes.on_head)
            nodes.join()
        yield nodes


@pytest.fixture
def nodes(cluster):
    with cluster.head.entered():
        wait_for(cluster.generates_with_drafts)
        yield cluster


def wait_for_answers(ends):
    """Until every client has had a new one."""
    since = time.monotonic()
    wait_for(lambda: all(own[-1] > since for own in ends), seconds=240)


def test_another_token_deploys_nothing(nodes):
    status, log = nodes.run(nodes.head, ON_HEAD.splitlines()[-1], token=secrets.token_hex(32))
    assert status != 0
    assert "uthentication" in log


def test_a_short_cut_loses_no_answer_and_no_replica(nodes):
    replicas = nodes.count_replicas()
    with nodes.under_load() as ends:
        with nodes.other.unplugged():
            time.sleep(6)  # longer than a target waits for a drafter
        wait_for_answers(ends)
    assert nodes.count_replicas() == replicas
    wait_for(nodes.generates_with_drafts)


def test_a_long_cut_loses_no_answer_and_the_node_can_join_again(nodes):
    with nodes.under_load() as ends:
        with nodes.other.unplugged():
            wait_for(lambda: nodes.count_replicas() == nodes.on_head)
            wait_for_answers(ends)  # also the clients whose calls were on the lost node
        wait_for_answers(ends)
        nodes.join()
        wait_for_answers(ends)
    wait_for(nodes.generates_with_drafts)


def test_calls_that_wait_in_silence_on_a_lost_node_go_elsewhere(nodes):
    """Nothing is sent while a long answer is made, so no connection finds that the link is gone."""
    bodies = [
        completion(prompt=f"{n} is long", max_tokens=800, speculation=False) for n in range(8)
    ]
    expected = [tokens(nodes.app.complete(body)) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        calls = [pool.submit(nodes.app.complete, body) for body in bodies]
        time.sleep(1)
        with nodes.other.unplugged():
            wait_for(lambda: nodes.count_replicas() == nodes.on_head)
            assert [tokens(call.result(timeout=120)) for call in calls] == expected
