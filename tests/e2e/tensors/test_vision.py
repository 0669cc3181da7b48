"""Runs the vision example on real ResNet and DETR, beside a language model that is streaming."""

import json
from importlib.resources import files

import cv2
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.crowd import Crowd
from tests.e2e.harness import MODEL, Server, write_model
from tests.e2e.tensors.calls import infer
from tests.networks import package, write_onnx, write_vision

CAT, COFFEE, ASTRONAUT = (
    (files("skimage.data") / f"{name}.png").read_bytes()
    for name in ("chelsea", "coffee", "astronaut")
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("vision") / "models"
    write_model(repository / "m", {"model": MODEL, "max_model_len": 512}, "transformers")
    write_vision(repository, "resnet", "detr")

    # No segmenting network downloads here. This one marks whatever is red.
    graph = """g (float[1, 3, 64, 64] images)
    => (float[1, 6, 1] output0, float[1, 1, 64, 64] output1) {
        output0 = Identity(anchors)
        output1 = Gather<axis = 1>(images, red)
    }"""
    anchors = np.array([32, 32, 64, 64, 0.9, 1], "f").reshape(1, 6, 1)
    source = write_onnx(repository.with_name("red.onnx"), graph, anchors=anchors, red=np.array([0]))
    package("onnx", source, repository, "red")
    tasks = json.loads((file := repository / "vision/1/tasks.json").read_text())
    tasks["segment"] = {
        "network": "red",
        "head": "yolo",
        "size": 64,
        "input": "images",
        "outputs": ["output0", "output1"],
    }
    tasks["broken"] = tasks["classify"] | {"network": "absent"}
    file.write_text(json.dumps(tasks))
    with Server("--model-repository", repository) as server:
        yield server


def analyse(server, image, task=None, model="vision"):
    given = {"image": image} | ({"task": task.encode()} if task else {})
    arrays = {name: np.array([value], object) for name, value in given.items()}
    return json.loads(infer(server, model, **arrays).as_numpy("result")[0])


def png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


def test_resnet_classifies(server):
    cat, coffee = analyse(server, CAT), analyse(server, COFFEE, "classify")
    assert "cat" in cat["classes"][0]["label"]
    assert coffee["classes"][0]["label"] == "espresso"
    assert (cat["width"], cat["height"], len(cat["classes"])) == (451, 300, 5)
    assert list(cat["timings"]) == ["decode_ms", "prepare_ms", "network_ms", "interpret_ms"]
    assert min(cat["timings"].values()) > 0


def test_detr_finds_things_where_they_were_put(server):
    scene = np.full((700, 1400, 3), 255, np.uint8)
    for image, (top, left) in ((ASTRONAUT, (100, 50)), (CAT, (350, 850))):
        pixels = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR)
        scene[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    boxes = {
        found["label"]: found["box"] for found in analyse(server, png(scene), "detect")["objects"]
    }
    assert boxes["cat"] == pytest.approx(
        [850, 350, 1250, 650], abs=15
    )  # It ends short of its photo.
    assert boxes["person"] == pytest.approx([65, 115, 415, 612], abs=15)


def test_a_mask_comes_back_as_a_polygon_in_the_images_pixels(server):
    scene = np.zeros((320, 640, 3), np.uint8)
    scene[100:200, 300:500, 2] = 255
    (found,) = analyse(server, png(scene), "segment")["objects"]
    assert list(map(sorted, found["polygons"])) == [
        [[305, 105], [305, 195], [495, 105], [495, 195]]
    ]


@pytest.mark.parametrize(
    ("image", "task", "message"),
    [
        (b"text", None, r"400.*'image' is not a JPEG"),
        (png(np.zeros((8001, 8001), np.uint8)), None, r"400.*64 megapixels"),
        (CAT, "paint", r"400.*'task' must be one of: classify, detect"),
        (CAT, "broken", r"500.*absent"),
    ],
    ids=["text", "huge", "unknown task", "missing network"],
)
def test_what_it_cannot_do_it_says(server, image, task, message):
    with pytest.raises(InferenceServerException, match=message):
        analyse(server, image, task)


def test_the_ensemble_agrees_with_the_bls_model_while_a_language_model_streams(server):
    with Crowd(server, 8, repeat=True, max_tokens=16) as crowd:
        assert analyse(server, CAT, model="steps")["classes"] == analyse(server, CAT)["classes"]
    assert {ending.is_complete for ending in crowd.endings} == {True}
