"""Checks that a text's vector depends on that text, and not on its place in a batch."""

import math

from llmserve.check.model import Model
from llmserve.check.outcomes import Failed

_TEXTS = ["Rain.", "The ferry leaves the harbour at nine, unless there is fog.", "def main(): pass"]
# Half precision moves a vector by far less than this share of its length.
_TOLERANCE = 0.1


def check_embeddings(model: Model) -> str:
    batch = model.embed(_TEXTS).vectors
    alone = [vector for text in _TEXTS for vector in model.embed([text]).vectors]
    if not len(batch) == len(alone) == len(_TEXTS) or len(set(map(len, batch + alone))) > 1:
        raise Failed(f"{len(_TEXTS)} texts did not give {len(_TEXTS)} vectors of one size.")
    if len(set(map(tuple, alone))) < len(alone):
        raise Failed("Different texts gave the same vector.")
    for position, vector in enumerate(batch):
        distances = [math.dist(vector, other) for other in alone]
        if distances[position] > min(*distances, _TOLERANCE * math.hypot(*vector)):
            raise Failed("A text's vector in a batch differs from its vector alone.")
    size = len(batch[0])
    fewer = max(1, size // 2)
    if list(map(len, model.embed(_TEXTS[:1], dimensions=fewer).vectors)) != [fewer]:
        raise Failed(f"'dimensions' is {fewer}, but the vector has another size.")
    return f"Each text has the same vector of {size} numbers, alone and in a batch."
