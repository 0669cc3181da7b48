"""The models on offer, by the names that clients use."""

import asyncio

from llmserve.backends.base import Backend
from llmserve.generation.errors import ModelNotFound, Unavailable
from llmserve.serving.model import ServedModel


class Catalog:
    def __init__(self) -> None:
        self.loading = True
        self.listed: dict[str, ServedModel] = {}
        self._aliases: dict[str, ServedModel] = {}
        self._backends: list[Backend] = []
        self._broken: set[str] = set()

    def add(self, model: ServedModel, alias: str | None = None) -> None:
        """List a model and its adapters by name. Raises `ValueError` if a name is taken."""
        card = model.card
        for name in (*card.names, *card.adapters):
            if name in self.listed or (name in card.names and name in card.adapters):
                raise ValueError(f"another model is already served as '{name}'")
        self.listed |= dict.fromkeys(card.names, model)
        self.listed |= {adapter: model.with_adapter(adapter) for adapter in card.adapters}
        self._backends.append(model.backend)
        if alias:
            self._aliases[alias] = model

    def add_broken(self, names: list[str]) -> None:
        self._broken.update(names)

    def require_loaded(self) -> None:
        if self.loading:
            raise Unavailable("The server is still loading its models.")

    def get(self, name: str) -> ServedModel:
        if model := self.listed.get(name) or self._aliases.get(name):
            return model
        self.require_loaded()
        if name in self._broken:
            message = f"The model {name!r} failed to load; the server's log says why."
            raise Unavailable(message, param="model")
        served = ", ".join(self.listed)
        raise ModelNotFound(
            f"The model {name[:200]!r} does not exist. This server has: {served}.", param="model"
        )

    async def is_ready(self) -> bool:
        """Whether any model can serve."""
        checks = (backend.is_ready() for backend in self._backends)
        return not self.loading and any(await asyncio.gather(*checks))

    def close(self) -> None:
        for backend in self._backends:
            backend.close()
