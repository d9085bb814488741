import pytest
import ray
import yaml

from deployments.worker import placement
from deployments.worker.placement import Cluster, launcher_can_add_gpu, place, survey
from engine.errors import StartupError

HEAD = {"resources": {"CPU": 8}, "max_workers": 0}
GPU_NODE = {"resources": {"CPU": 8, "GPU": 1}}


@pytest.mark.parametrize(
    ("kernels", "cluster", "expected"),
    [
        ("auto", Cluster(gpus=1, can_add_gpu=False), ("triton", 1)),
        ("auto", Cluster(gpus=0, can_add_gpu=True), ("triton", 1)),
        ("auto", Cluster(gpus=0, can_add_gpu=False), ("cpu", 0)),
        ("auto", Cluster(gpus=0, can_add_gpu=None), ("cpu", 0)),
        ("cpu", Cluster(gpus=1, can_add_gpu=True), ("cpu", 0)),
        ("reference", Cluster(gpus=1, can_add_gpu=True), ("reference", 0)),
        ("triton", Cluster(gpus=0, can_add_gpu=None), ("triton", 1)),
        ("triton", Cluster(gpus=0, can_add_gpu=False, interprets=True), ("triton", 0)),
    ],
)
def test_a_worker_asks_for_a_gpu_that_the_cluster_has_or_can_add_unless_the_flag_decides(kernels, cluster, expected):
    placed = place(kernels, cluster)
    assert (placed.kernels, placed.gpus) == expected
    assert placed.bundle.get("GPU", 0) == placed.gpus


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 1), (2, 4)])
def test_triton_is_refused_where_enough_gpus_can_never_come(gpus, ranks):
    with pytest.raises(StartupError, match=f"needs an NVIDIA GPU for each rank, and Ray has {gpus} of {ranks}"):
        place("triton", Cluster(gpus, can_add_gpu=False), ranks)


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
@pytest.mark.parametrize("ranks", [1, 3, 4, 8])
def test_the_ranks_fit_on_any_number_of_cores_and_take_one_each_if_they_can(cores, ranks):
    reserved = place("cpu", Cluster(gpus=0, can_add_gpu=False, cpus=cores), ranks).bundle["CPU"]
    assert 0 < reserved * ranks <= cores
    assert (reserved == 1) == (ranks <= cores)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"available_node_types": {"head": HEAD, "gpu": GPU_NODE | {"min_workers": 0, "max_workers": 2}}}, True),
        ({"available_node_types": {"head": HEAD, "gpu": GPU_NODE}, "max_workers": 4}, True),
        ({"available_node_types": {"head": HEAD, "gpu": GPU_NODE | {"max_workers": 0}}}, False),
        ({"available_node_types": {"head": HEAD}}, False),
        ({"provider": {"type": "local"}}, None),
    ],
)
def test_the_launchers_node_types_say_what_can_be_added(config, expected):
    assert launcher_can_add_gpu(config) is expected


@pytest.mark.parametrize("connected", [False, True])
def test_a_head_without_a_gpu_sees_that_one_can_be_added(tmp_path, monkeypatch, connected):
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump({"available_node_types": {"gpu": GPU_NODE}}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "is_initialized", lambda: connected)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 8.0})
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 8.0}}])
    monkeypatch.setattr(placement.ray_internals, "autoscaler_ceilings", dict)
    assert survey(private=False).can_add_gpu
