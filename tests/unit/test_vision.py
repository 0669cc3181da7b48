"""The vision example's arithmetic, on constructed tensors with known answers."""

import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.networks import VISION

sys.path.append(str(VISION / "1"))
from interpretation import interpret
from preparation import BadRequest, Geometry, decode, prepare
from tasks import Task

LABELS = ["cat", "dog"]
# 400 by 200 on a canvas of 100: a quarter of its size, and 25 rows down.
WIDE = Geometry.of(400, 200, 100)
YOLO = Task("n", "yolo", 100, confidence=0.5, overlap=0.5)


def objects(anchors, *prototypes, task=YOLO):
    outputs = [np.array(anchors, "f").T, *prototypes]
    return interpret(outputs, WIDE, task, LABELS)["objects"]


def test_an_image_is_scaled_padded_normalised_and_transposed():
    red = np.full((200, 400, 3), (0, 0, 255), np.uint8)  # OpenCV's order is blue, green, red.
    image = decode(cv2.imencode(".png", red)[1].tobytes())
    pixels, place = prepare(
        image, Task("n", "yolo", 100, mean=(0.5, 0.5, 0.25), std=(0.5, 0.25, 1))
    )

    assert (pixels.shape, pixels.dtype, place) == (
        (1, 3, 100, 100),
        "f",
        (400, 200, 0, 25, 100, 50),
    )
    assert [np.unique(channel[25:75]).tolist() for channel in pixels[0]] == [[1], [-2], [-0.25]]
    padding = np.delete(pixels[0], np.s_[25:75], axis=1)
    assert [np.unique(channel).tolist() for channel in padding] == [[-1], [-2], [-0.25]]


@pytest.mark.parametrize("channels", [1, 4])
def test_grey_and_transparent_images_become_colour(channels):
    encoded = cv2.imencode(".png", np.full((3, 5, channels), 9, np.uint8))[1].tobytes()
    assert decode(encoded).tolist() == [[[9, 9, 9]] * 5] * 3


@pytest.mark.parametrize("encoded", [b"", b"not an image", b"\x89PNG\r\n\x1a\n"])
def test_what_is_not_an_image_is_refused(encoded):
    with pytest.raises(BadRequest, match="'image'"):
        decode(encoded)


@given(st.integers(1, 10_000), st.integers(1, 10_000))
def test_the_corners_of_any_image_map_back_to_themselves(width, height):
    at = Geometry.of(width, height, 224)
    corners = np.array([[at.left, at.top], [at.left + at.scaled_width, at.top + at.scaled_height]])
    assert max(at.scaled_width, at.scaled_height) == 224
    assert 0 <= corners.min() <= corners.max() <= 224
    assert at.in_image(corners).ravel() == pytest.approx([0, 0, width, height])


def test_classes_are_the_top_of_a_softmax():
    logits = np.log([2, 5, 3]) + 1000
    result = interpret([logits], WIDE, Task("n", "classifier", 100, top_k=2), LABELS)
    assert result["classes"] == [
        {"class": 1, "label": "dog", "score": 0.5},
        {"class": 2, "label": None, "score": 0.3},
    ]


def test_detrs_boxes_are_fractions_and_its_last_class_is_nothing():
    logits = np.log([[1, 8, 1], [1, 1, 8]], dtype="f")
    boxes = np.array([[0.5, 0.5, 0.2, 0.1]] * 2, "f")
    assert interpret([logits, boxes], WIDE, Task("n", "detr", 100), LABELS)["objects"] == [
        {"class": 1, "label": "dog", "score": 0.8, "box": [160, 80, 240, 120]}
    ]


def test_suppression_is_within_a_class_and_keeps_the_likelier():
    found = objects(
        [
            [52, 50, 20, 20, 0.8, 0],  # The next one again.
            [50, 50, 20, 20, 0.9, 0],
            [50, 50, 20, 20, 0, 0.7],  # Another class.
            [62, 50, 20, 20, 0.6, 0],  # It overlaps by only a quarter.
            [10, 50, 10, 10, 0.4, 0],  # Not confident.
        ]
    )
    assert [(each["label"], each["score"], each["box"]) for each in found] == [
        ("cat", 0.9, [160, 60, 240, 140]),
        ("dog", 0.7, [160, 60, 240, 140]),
        ("cat", 0.6, [208, 60, 288, 140]),
    ]


def test_boxes_end_at_the_images_edge():
    over_the_edge, in_the_padding = [0, 25, 20, 20, 1, 0], [50, 10, 10, 10, 1, 0]
    assert [each["box"] for each in objects([over_the_edge, in_the_padding])] == [[0, 0, 40, 40]]
    assert objects([[50, 50, 10, 10, 0.1, 0]]) == []


def test_a_mask_is_mixed_from_prototypes_cut_to_its_box_and_outlined():
    prototypes = np.full((2, 100, 100), -1, "f")
    prototypes[0, 30:41, 10:90] = 1
    prototypes[1, 50:61, 20:31] = prototypes[1, 50:61, 60:71] = 1
    bar, squares, empty = objects(
        [
            [30, 35, 40, 20, 0.9, 0, 1, 0],
            [50, 55, 80, 20, 0, 0.8, 0, 1],
            [90, 70, 8, 8, 0.7, 0, 1, 0],
        ],
        prototypes,
    )
    assert [sorted(each) for each in bar["polygons"]] == [
        [[42, 22], [42, 62], [198, 22], [198, 62]]
    ]
    assert sorted(min(each) for each in squares["polygons"]) == [[82, 102], [242, 102]]
    assert empty["polygons"] == []


def test_a_polygon_is_simpler_than_its_mask_and_as_large():
    y, x = np.mgrid[:25, :25] + 0.5  # Prototypes are smaller than the canvas.
    disc = (5 - np.hypot(x - 12.5, y - 12.5))[None].astype("f")
    ((polygon,),) = (each["polygons"] for each in objects([[50, 50, 50, 50, 1, 0, 1]], disc))
    assert 6 <= len(polygon) <= 20
    assert np.hypot(*(np.array(polygon) - (200, 100)).T) == pytest.approx(80, abs=4)
