"""The models on offer, by the names that clients use."""

import asyncio

from llmserve.generation.errors import ModelNotFound, Unavailable
from llmserve.serving.model import ServedModel


class Catalog:
    def __init__(self) -> None:
        self.loading = True
        self.listed: dict[str, ServedModel] = {}
        self._aliases: dict[str, ServedModel] = {}
        self._broken: set[str] = set()

    def add(self, model: ServedModel, alias: str | None = None) -> None:
        """List a model under its own names. Raises `ValueError` if one is taken."""
        for name in model.card.names:
            if name in self.listed:
                raise ValueError(f"another model is already served as '{name}'")
        self.listed |= dict.fromkeys(model.card.names, model)
        if alias:
            self._aliases[alias] = model

    def add_broken(self, name: str) -> None:
        self._broken.add(name)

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
        checks = (model.backend.is_ready() for model in set(self.listed.values()))
        return not self.loading and any(await asyncio.gather(*checks))

    def close(self) -> None:
        for model in set(self.listed.values()):
            model.backend.close()
