"""Takes features off a model card when an engine turns out not to honour them."""

from msgspec.structs import replace

from llmserve.logs import log
from llmserve.protocol.card import SAMPLING_FEATURES, Feature, ModelCard
from llmserve.protocol.tasks import Sampling


def withdraw(card: ModelCard, features: tuple[Feature, ...], reason: str) -> ModelCard:
    """Also resets the model's own default for a feature, or every request would be refused."""
    log.warning("%s: %s will be refused: %s", card.names[0], " and ".join(features), reason)
    defaults = card.defaults
    for name in SAMPLING_FEATURES.intersection(features):
        if (given := getattr(defaults, name)) != (neutral := getattr(Sampling(), name)):
            log.warning(
                "%s: the model's default %s of %s is not applied", card.names[0], name, given
            )
            defaults = replace(defaults, **{name: neutral})
    return replace(card, features=card.features.difference(features), defaults=defaults)
