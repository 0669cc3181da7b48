"""Converts an encoded image to a network's input, and maps points back to the image."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from tasks import Task

Array = NDArray[np.float32]


class BadRequest(Exception):
    pass


class Geometry(NamedTuple):
    """Records where the scaled image lies in the network's square, padded input."""

    width: int
    height: int
    left: int
    top: int
    scaled_width: int
    scaled_height: int

    @classmethod
    def of(cls, width: int, height: int, size: int) -> "Geometry":
        across, down = (max(1, round(side * size / max(width, height))) for side in (width, height))
        return cls(width, height, (size - across) // 2, (size - down) // 2, across, down)

    def in_image(self, points: Array) -> Array:
        """Maps (x, y) points from the network's input to the original image."""
        sides = np.array([self.width, self.height])
        scale = sides / (self.scaled_width, self.scaled_height)
        return np.clip((points - (self.left, self.top)) * scale, 0, sides)


def decode(encoded: bytes) -> NDArray[np.uint8]:
    try:
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise BadRequest("The input 'image' is not a JPEG, PNG or WebP of at most 64 megapixels.")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def prepare(image: NDArray[np.uint8], task: Task) -> tuple[Array, Geometry]:
    """Returns the image as a normalised NCHW batch of one, and where it lies in that input."""
    geometry = Geometry.of(image.shape[1], image.shape[0], task.size)
    width, height = geometry.scaled_width, geometry.scaled_height
    method = cv2.INTER_AREA if width < geometry.width else cv2.INTER_LINEAR
    scaled = cv2.resize(image, (width, height), interpolation=method)
    canvas = np.full((task.size, task.size, 3), task.padding, np.uint8)
    canvas[geometry.top :, geometry.left :][:height, :width] = scaled
    normalised = (canvas / np.float32(255) - np.float32(task.mean)) / np.float32(task.std)
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None]), geometry
