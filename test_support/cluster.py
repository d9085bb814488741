"""A real Ray cluster on loopback: a head without CPUs, and two worker nodes that each fit one replica.

Run as a module, this is the process that owns the cluster. It takes one JSON command a line.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from deployments.cli.private_ray import OBJECT_STORE_BYTES, private_environment, private_folder
from test_support.server import free_port, started, wait_until

ROOT = Path(__file__).parents[1]


class Cluster:
    def __init__(self, server):
        self.server = server
        self._commands = 0

    def deploy(self, arguments, deployments=()):
        """As `serve deploy` does with the project's YAML file. Returns before the replicas are up."""
        config = yaml.safe_load((ROOT / "deployments/serve.yaml").read_text())
        config["applications"][0] |= {"args": arguments, "deployments": list(deployments)}
        self._command("deploy", config, self.server.port)

    def remove_node(self, raylet):
        """Kills the node's processes without warning."""
        self._command("remove_node", raylet.pid)

    def replicas(self):
        """The labels of those that answer a scrape."""
        return {sample.labels["replica"] for sample in self.server.samples()}

    def wait_for_replicas(self, count, but=()):
        def enough():
            assert "Exception in Replica" not in self.server.output
            return self.server.health() == 200 and len(up := self.replicas()) == count and up.isdisjoint(but)

        wait_until(enough, 400, pause=0.5)

    def _command(self, *words):
        self._commands += 1
        self.server.process.stdin.write(json.dumps(words).encode() + b"\n")
        self.server.process.stdin.flush()
        wait_until(lambda: self.server.is_running() and f"command {self._commands} is done" in self.server.output, 400)


@contextlib.contextmanager
def cluster():
    """Requests pass from Serve's proxy to the routers as on a stock Ray."""
    with private_folder() as folder:
        variables = private_environment(folder)
        command = [sys.executable, "-m", __name__]
        with started(command, free_port(), ROOT, variables, stdin=subprocess.PIPE) as server:
            yield Cluster(server)


def _own_a_cluster():
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster as Nodes
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    small = {"object_store_memory": OBJECT_STORE_BYTES, "include_dashboard": False}
    nodes = Nodes(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    cores = sorted(os.sched_getaffinity(0))
    for core in cores[0], cores[-1]:  # a node's processes inherit this, and then truly have the one CPU
        os.sched_setaffinity(0, [core])
        nodes.add_node(num_cpus=1, **small)
    os.sched_setaffinity(0, cores)
    ray.init(address=nodes.address)
    for number, line in enumerate(sys.stdin, start=1):
        match json.loads(line):
            case ["deploy", config, port]:
                http = config["http_options"] | {"port": port}
                serve.start(proxy_location="HeadOnly", http_options=http, logging_config=config["logging_config"])
                _get_global_client().deploy_apps(ServeDeploySchema(**config))
            case ["remove_node", pid]:
                (node,) = [each for each in nodes.worker_nodes if each.all_processes["raylet"][0].process.pid == pid]
                nodes.remove_node(node, allow_graceful=False)
        print(f"command {number} is done", flush=True)


if __name__ == "__main__":
    _own_a_cluster()
