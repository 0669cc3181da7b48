"""Checks that a text's scores depend on that text, and not on its place in a batch."""

import math

from llmserve.check.model import Model
from llmserve.check.outcomes import Failed

_TEXTS = ["Rain.", "The ferry leaves the harbour at nine, unless there is fog.", "What a fine day!"]
# Half precision moves a logit by less than this, or by less than this share of it.
_TOLERANCE = 0.1


def check_scores(model: Model) -> str:
    batch = model.classify(_TEXTS).logits
    alone = [row for text in _TEXTS for row in model.classify([text]).logits]
    if not len(batch) == len(alone) == len(_TEXTS) or len(set(map(len, batch + alone))) > 1:
        raise Failed(f"{len(_TEXTS)} texts did not give {len(_TEXTS)} rows of scores of one size.")
    if len(set(map(tuple, alone))) == 1:
        raise Failed("Different texts gave the same scores.")
    for one, other in zip(batch, alone, strict=True):
        if math.dist(one, other) > _TOLERANCE * max(1, math.hypot(*other)):
            raise Failed("A text's scores in a batch differ from its scores alone.")
    return "Each text has the same scores, alone and in a batch."
