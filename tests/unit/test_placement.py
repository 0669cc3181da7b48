import pytest

from llmserve.worker import placement
from llmserve.worker.placement import Instance, is_placed, visible_gpus


@pytest.mark.parametrize(
    ("instances", "needed", "visible", "expected"),
    [
        ([Instance(0), Instance(1)], 1, 2, [[0], [1]]),
        ([Instance(0), Instance(1)], 2, 4, [[0, 1], [2, 3]]),
        ([Instance(0), Instance(1), Instance(2)], 1, 2, [[0], [1], [0]]),
        ([Instance(0), Instance(1)], 2, 3, [[0, 1], [0, 1]]),
        ([Instance(0), Instance(1)], 1, 0, [[0], [0]]),
        ([Instance(gpu=1), Instance(gpu=3)], 1, 4, [[1], [3]]),
        ([Instance(gpu=1), Instance(gpu=2)], 2, 4, [[0, 1], [2, 3]]),
        ([Instance(gpu=2)], 2, 3, [[1, 2]]),
        ([Instance(gpu=0)], 2, 0, [[0, 1]]),
        ([Instance(gpu=1)], 1, 0, [[1]]),  # Triton has seen a GPU that /dev does not show.
    ],
)
def test_instances_share_gpus_only_when_all_are_taken(instances, needed, visible, expected):
    assert [list(instance.gpus(needed, visible)) for instance in instances] == expected


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("MODEL", "my_model_0_1", Instance(1)),
        ("CPU", "spare_0", Instance(2)),
        ("GPU", "spare_0", Instance(gpu=3)),
    ],
)
def test_an_instance_is_found_among_the_groups(kind, name, expected):
    groups = [{"name": "my_model_0", "count": 2}, {"name": "spare", "count": 1}]
    args = {"model_instance_kind": kind, "model_instance_name": name}
    args["model_instance_device_id"] = "3"
    assert Instance.from_triton(args, {"instance_group": groups}) == expected


def test_gpus_that_model_json_chooses_are_left_to_vllm():
    assert is_placed({"distributed_executor_backend": "mp", "nnodes": 1})
    for arguments in {"device_ids": [1]}, {"nnodes": 2}, {"distributed_executor_backend": "ray"}:
        assert not is_placed(arguments)
    assert not is_placed({"data_parallel_backend": "ray"})


@pytest.mark.parametrize(
    ("devices", "listed", "expected"),
    [
        (2, None, ["0", "1"]),
        (4, "3, 1", ["3", "1"]),
        (2, "", []),
        (2, "-1", []),
        (0, "GPU-a", ["GPU-a"]),
        (1, "0,1", ["0"]),
        (1, "MIG-a,MIG-b", ["MIG-a", "MIG-b"]),
    ],
)
def test_visible_gpus(monkeypatch, tmp_path, devices, listed, expected):
    for name in ("nvidiactl", *(f"nvidia{number + 4}" for number in range(devices))):
        (tmp_path / name).touch()
    monkeypatch.setattr(placement, "Path", lambda _: tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == expected
