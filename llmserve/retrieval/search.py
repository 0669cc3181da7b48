"""Finds the items of a catalogue's partition that a model ranks highest for a prompt."""

from collections.abc import Iterable
from functools import partial

from llmserve.protocol.delta import Beam
from llmserve.protocol.errors import InvalidRequest, PartitionNotFound, Unavailable
from llmserve.protocol.tasks import Origin
from llmserve.retrieval.beam_runner import BeamRun, Charge, SearchableModel
from llmserve.retrieval.beam_search import Search
from llmserve.retrieval.item_index import Item, ItemIndex


class Retrieval:
    """Runs one request's search. It keeps its catalogue, even if the file is replaced."""

    def __init__(self, model: SearchableModel, partition: str | None) -> None:
        self._model = model
        self._partition = partition or ""
        self.index = index = _index_of(model)
        if self._partition not in index:
            if partition is None:
                raise InvalidRequest("Missing required parameter: 'partition'.", param="partition")
            message = f"The catalogue of {model.name!r} has no partition {partition[:200]!r}."
            raise PartitionNotFound(message, param="partition")

    async def search(
        self, prompt: list[int], search: Search, origin: Origin, charge: Charge
    ) -> list[Beam]:
        allowed = partial(self.index.next_tokens, self._partition)
        return await BeamRun(self._model, prompt, search, origin, charge, allowed).beams()

    def look_up(self, beams: Iterable[Beam], limit: int) -> tuple[list[tuple[Item, float]], int]:
        """Returns the best items with their scores, and the number of beams that named none."""
        best: dict[str, tuple[Item, float]] = {}
        wasted = 0
        for beam in beams:
            items = self._items_of(beam)
            wasted += not items
            for item in items:
                best.setdefault(item.item_id, (item, beam.score))
        return list(best.values())[:limit], wasted

    def _items_of(self, beam: Beam) -> list[Item]:
        *tokens, last = beam.tokens
        vocabulary = self._model.vocabulary
        if last not in vocabulary.end_tokens:
            return []
        # A backend's own search may tokenize an ID otherwise.
        if not self._model.card.max_logprobs:
            (tokens,) = vocabulary.encode_batch([vocabulary.decode(tokens).strip()])
        return self.index.items(self._partition, tokens)


def _index_of(model: SearchableModel) -> ItemIndex:
    if model.catalogue and model.catalogue.index:
        return model.catalogue.index
    if model.catalogue and model.catalogue.is_broken:
        raise Unavailable("The model's catalogue cannot be read; the server's log says why.")
    advice = "package it with --catalog, and give every frontend its --model-repository"
    raise InvalidRequest(f"The model {model.name!r} has no catalogue: {advice}.", param="model")
