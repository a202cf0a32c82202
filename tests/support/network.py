"""Hosts in network namespaces, on a switch of their own, with no route out. It takes root."""

import ctypes
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_CLONE_NEWNET = 0x40000000


def _ip(arguments):
    return subprocess.check_output(["ip", *arguments.split()], text=True)


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    switch: str
    port: str
    """Its place on the switch."""

    @contextmanager
    def unplugged(self):
        """The host's own link stays up, so packets vanish and no connection is told."""
        _ip(f"-n {self.switch} link set {self.port} nomaster")
        try:
            yield
        finally:
            _ip(f"-n {self.switch} link set {self.port} master bridge0")

    @contextmanager
    def entered(self):
        """For this thread, and for the threads and processes that it starts."""
        with Path("/proc/thread-self/ns/net").open() as home:
            with Path("/run/netns", self.namespace).open() as own:
                _set_namespace(own)
            try:
                yield
            finally:
                _set_namespace(home)

    def list_pids(self):
        pids = map(int, _ip(f"netns pids {self.namespace}").split())
        return [pid for pid in pids if pid != os.getpid()]

    def kill_processes(self):
        while pids := self.list_pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


@contextmanager
def connected_hosts(count):
    with ExitStack() as stack:

        def add_namespace(name):
            _ip(f"netns add {(namespace := f'treeserve-{os.getpid()}-{name}')}")
            stack.callback(_ip, f"netns delete {namespace}")
            return namespace

        switch, hosts = add_namespace("switch"), []
        _ip(f"-n {switch} link add bridge0 up type bridge")
        for number in range(1, count + 1):
            # From a range that is reserved for documentation.
            host = Host(add_namespace(number), f"192.0.2.{number}", switch, f"port{number}")
            stack.callback(host.kill_processes)
            _ip(f"-n {switch} link add {host.port} type veth peer eth0 netns {host.namespace}")
            _ip(f"-n {switch} link set {host.port} up master bridge0")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            for link in ("lo", "eth0"):
                _ip(f"-n {host.namespace} link set {link} up")
            hosts.append(host)
        yield hosts
