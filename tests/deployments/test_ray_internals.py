"""Each test is named for a private part of Ray that forerun uses. After an upgrade, its failure says which changed."""

import ast
import asyncio
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from ray._private import log_monitor, ray_constants
from ray.serve._private import application_state, http_util, replica

from deployments import ray_internals
from deployments.cli.private_ray import private_environment, private_folder

ROOT = Path(__file__).parents[2]

NODE = """
import json, traceback, psutil, ray
from ray import serve
from deployments import ray_internals as internals

with internals.lean_node(), internals.command_line_hidden():
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
commands = [process.cmdline() for process in psutil.Process().children(recursive=True)]


@serve.deployment(autoscaling_config={"min_replicas": 1, "max_replicas": 3})
class Probe:
    def name(self):
        return ray.get_runtime_context().get_actor_name()

    def most(self):
        return internals.autoscaling_of(serve.get_replica_context()).max_replicas


serve.start(proxy_location="Disabled", http_options={"port": 1234})
probe = serve.run(Probe.bind())
questions = {
    "programs": lambda: sorted(command[0].rpartition("/")[2] for command in commands if command),
    "entrypoint": lambda: [job["Entrypoint"] for job in ray._private.state.jobs()],
    "head": lambda: internals.HEAD_RESOURCE in ray.cluster_resources(),
    "claims": lambda: [internals.claim(name) for name in "aab"],
    "outputs": lambda: [any(internals.logs_folder().glob(pattern)) for pattern in internals.OUTPUT_FILES],
    "ceilings": lambda: dict(internals.autoscaler_ceilings()),
    "port": lambda: internals.proxy_options().port,
    "most": lambda: probe.most.remote().result(),
    "handle": lambda: internals.blocking_handle("default").init_options._run_router_in_separate_loop,
    "actor": lambda: type(internals.replica_actor(probe.name.remote().result())).__name__,
}
answers = {}
for name, question in questions.items():
    try:
        answers[name] = question()
    except Exception:
        answers[name] = traceback.format_exc()
json.dump(answers, open("answers.json", "w"))
"""


@pytest.fixture(scope="module")
def answers():
    """From a private Ray, in a process of its own."""
    with private_folder() as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in private_environment(folder).items():
            patch.setenv(name, value)
        subprocess.run([sys.executable, "-c", NODE], cwd=folder, check=True)
        return json.loads((folder / "answers.json").read_text())


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        pytest.param("programs", ["cat", "cat", "gcs_server", "raylet"], id="Node.start_*, persist_port"),
        pytest.param("entrypoint", ["forerun"], id="utils.get_entrypoint_name"),
        pytest.param("head", True, id="the head's resource"),
        pytest.param("claims", [True, False, True], id="_internal_kv_put"),
        pytest.param("outputs", [True] * 4, id="Node.get_logs_dir_path and the names of log files"),
        pytest.param("ceilings", {}, id="state.get_max_resources_from_cluster_config"),
        pytest.param("port", 1234, id="_get_global_client().http_config"),
        pytest.param("most", 3, id="ReplicaContext._deployment_config"),
        pytest.param("handle", True, id="DeploymentHandle._init"),
        pytest.param("actor", "ActorHandle", id="SERVE_NAMESPACE"),
    ],
)
def test_on_a_running_ray(answers, question, expected):
    assert answers[question] == expected


def test_get_num_cpus_and_the_nvidia_accelerator_manager():
    assert ray_internals.local_cpus() > 0
    assert ray_internals.local_gpus() >= 0


def test_the_log_monitors_markers():
    names = set(re.findall(r"startswith\(ray_constants\.(LOG_PREFIX_\w+)", inspect.getsource(log_monitor)))
    assert {getattr(ray_constants, name) for name in names} == set(ray_internals.LOG_MARKERS)


def test_the_message_queue_behind_a_replicas_send():
    async def queued():
        result_queue = http_util.MessageQueue()

        def send(message):
            result_queue.put_nowait(message)

        send({})
        return len(ray_internals.queue_behind(send))

    assert asyncio.run(queued()) == 1
    assert "result_queue = MessageQueue()" in inspect.getsource(replica)


@pytest.mark.parametrize("file", ["serve.yaml", "rayservice.yaml"])
def test_the_setup_hooks_variable_and_the_log_line_that_it_hides(file):
    config = yaml.safe_load((ROOT / "deployments" / file).read_text())
    (application,) = (yaml.safe_load(config["spec"]["serveConfigV2"]) if "spec" in config else config)["applications"]
    variables = application["runtime_env"]["env_vars"]
    assert variables == {ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "deployments.logs.hide_arguments"}
    assert " with arguments {args}" in inspect.getsource(application_state)


def test_serve_run_connects_through_ray_init_after_the_builder():
    from ray.serve import scripts

    source = inspect.getsource(scripts.run.callback)
    assert source.index("call_user_app_builder_with_args_if_necessary") < source.index("ray.init(\n")
    assert scripts.ray is ray


def test_no_other_module_of_the_product_reaches_into_ray():
    def names(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute):
                yield ast.unparse(node)

    private = re.compile(r"(ray|serve)(\.\w+)*\.(_|experimental)")
    reaching = {path.name for path in ROOT.glob("deployments/**/*.py") if any(map(private.match, names(path)))}
    assert reaching == {"ray_internals.py"}
