"""Converts a network's outputs to classes, boxes and polygons, in the image's own pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from preparation import Array, Geometry
from tasks import Task

_MAX_OBJECTS = 100


class Candidates(NamedTuple):
    boxes: Array
    """Each box is its centre, width and height, in the pixels of the network's input."""
    scores: Array
    """Each candidate has a score for every class."""
    masks: tuple[Array, Array] | None = None
    """Holds each candidate's mask coefficients, and the prototype masks that they weight."""


def interpret(
    outputs: Sequence[Array], geometry: Geometry, task: Task, labels: Sequence[str]
) -> dict[str, Any]:
    """`outputs` are for one image, without a batch dimension."""
    if task.head == "classifier":
        return {"classes": classify(outputs[0], task, labels)}
    return {"objects": detect(_HEADS[task.head](outputs, task), geometry, task, labels)}


def classify(logits: Array, task: Task, labels: Sequence[str]) -> list[dict[str, Any]]:
    scores = softmax(logits)
    return [_labelled(n, scores[n], labels) for n in np.argsort(-scores)[: task.top_k]]


def detect(
    found: Candidates, geometry: Geometry, task: Task, labels: Sequence[str]
) -> list[dict[str, Any]]:
    classes, scores = found.scores.argmax(1), found.scores.max(1)
    sizes = found.boxes[:, 2:]
    corners = found.boxes[:, :2] - sizes / 2
    objects = []
    for n in _nms(np.hstack([corners, sizes]), scores, classes, task):
        box = np.array([corners[n], corners[n] + sizes[n]])
        in_image = geometry.in_image(box)
        if (in_image[1] > in_image[0]).all():  # Otherwise the box is all in the padding.
            entry = _labelled(classes[n], scores[n], labels) | {
                "box": in_image.ravel().round(1).tolist()
            }
            if found.masks:
                mask = np.tensordot(found.masks[0][n], found.masks[1], 1)
                outlines = map(geometry.in_image, _polygons(mask, box, task))
                entry["polygons"] = [points.round(1).tolist() for points in outlines]
            objects.append(entry)
    return objects


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _labelled(index: int, score: float, labels: Sequence[str]) -> dict[str, Any]:
    label = labels[index] if index < len(labels) else None
    return {"class": int(index), "label": label, "score": round(float(score), 4)}


def _detr(outputs: Sequence[Array], task: Task) -> Candidates:
    logits, boxes = outputs
    return Candidates(boxes * task.size, softmax(logits)[:, :-1])  # The last class is "nothing".


def _yolo(outputs: Sequence[Array], task: Task) -> Candidates:
    """Reads YOLOv8's layout, where a column is an anchor's box, scores and mask coefficients."""
    rows, prototypes = outputs[0].T, outputs[1:]
    end = rows.shape[1] - (len(prototypes[0]) if prototypes else 0)
    masks = (rows[:, end:], prototypes[0]) if prototypes else None
    return Candidates(rows[:, :4], rows[:, 4:end], masks)


_HEADS = {"detr": _detr, "yolo": _yolo}


def _nms(boxes: Array, scores: Array, classes: Array, task: Task) -> Sequence[int]:
    """Returns the boxes that pass the score threshold and non-maximum suppression, best first."""
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, task.confidence, task.overlap)
    return kept[:_MAX_OBJECTS]


def _polygons(logits: Array, box: Array, task: Task) -> list[Array]:
    (left, top), (right, bottom) = np.clip(box.round(), 0, task.size).astype(int)
    mask = cv2.resize(logits, (task.size, task.size))[top:bottom, left:right] > 0
    if not mask.any():
        return []
    contours, _ = cv2.findContours(
        mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    simplified = (cv2.approxPolyDP(curve, task.tolerance, closed=True)[:, 0] for curve in contours)
    # A contour runs through the centres of its pixels.
    return [np.add(points, (left + 0.5, top + 0.5)) for points in simplified if len(points) >= 3]
