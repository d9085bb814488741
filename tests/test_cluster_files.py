"""cluster.yaml and the RayService, read by Ray's own code. Nothing here reaches a cloud or starts Ray."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start
from ray.serve.schema import ServeDeploySchema

from deployments.settings.reading import read_keys
from deployments.worker.placement import Cluster, launcher_can_add_gpu, place

ROOT = Path(__file__).parents[1]


@pytest.fixture
def launcher():
    """With the launcher's defaults filled in, as `ray up` sees it."""
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_bytes()))


@pytest.fixture
def service():
    return yaml.safe_load((ROOT / "deployments/rayservice.yaml").read_bytes())["spec"]


def start_options(words):
    """Parsed by `ray start`, and not run."""
    return start.make_context("start", list(words)).params


def test_the_launchers_file_fits_rays_schema(launcher):
    validate_config(launcher)


def test_ranks_go_to_gpu_workers_although_only_the_head_is_up(launcher):
    placement = place("auto", Cluster(gpus=0, can_add_gpu=launcher_can_add_gpu(launcher)))
    assert placement.kernels == "triton"
    fitting = [
        name
        for name, node in launcher["available_node_types"].items()
        if all(node["resources"].get(resource, 0) >= amount for resource, amount in placement.bundle.items())
    ]
    assert fitting == ["gpu"]


def test_rays_ports_stay_closed(launcher):
    assert launcher["auth_mode"] == "token"
    assert "security_group" not in launcher["provider"]
    for node in launcher["available_node_types"].values():
        assert not node["node_config"].keys() & {"SecurityGroupIds", "NetworkInterfaces", "LaunchTemplate"}
    head, worker = (
        start_options(shlex.split(launcher[f"{node}_start_ray_commands"][-1].partition("ray start")[2]))
        for node in ("head", "worker")
    )
    assert head["dashboard_host"] == "127.0.0.1"
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"


def test_every_node_gets_all_that_installing_reads(launcher, tmp_path):
    mounts = launcher["file_mounts"]
    assert all(remote == f"~/forerun/{local}" and (ROOT / local).exists() for remote, local in mounts.items())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = [folder.partition("/")[0] for folder in project["tool"]["setuptools"]["package-dir"].values()]
    assert {*packages, project["project"]["readme"]} <= set(mounts.values())
    for local in mounts.values():
        (tmp_path / local).symlink_to(ROOT / local)
    planned = subprocess.run(["make", "--dry-run", "install"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "--constraint constraints.txt" in planned.stdout
    for node in "head", "worker":
        commands = "\n".join(launcher[f"{node}_setup_commands"])
        assert "make -C ~/forerun install" in commands
        subprocess.run(["bash", "-n"], input=commands, text=True, check=True)


def test_the_services_config_fits_serves_schema_and_the_builder(service):
    written = yaml.safe_load(service["serveConfigV2"])
    config = ServeDeploySchema.model_validate(written)
    assert config.model_dump(mode="json", exclude_unset=True) == written  # the schema drops unknown keys in silence
    (application,) = config.applications
    assert application.import_path == "deployments.app:build"
    settings = read_keys(application.args)
    assert "api_key" not in application.args

    resource = {"metadata": {"name": "forerun", "namespace": "default"}, "spec": service["rayClusterConfig"]}
    nodes = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"].values()
    gpus = sum(node["max_workers"] * node["resources"].get("GPU", 0) for node in nodes)
    assert gpus == settings.max_replicas * settings.tensor_parallel_size


def test_every_pod_has_the_key_from_a_secret_and_outlives_its_draining(service):
    cluster = service["rayClusterConfig"]
    assert cluster["rayVersion"] == re.search(r"^ray==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)[1]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        start_options(f"--{k}" if v == "true" else f"--{k}={v}" for k, v in group["rayStartParams"].items())
        pod = group["template"]["spec"]
        environment = {variable["name"]: variable for variable in pod["containers"][0]["env"]}
        assert not environment["FORERUN_API_KEY"]["valueFrom"]["secretKeyRef"].get("optional")
        draining = int(environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        assert pod["terminationGracePeriodSeconds"] > draining
