import httpx
import pytest

from llmserve.api.app import create_app
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.serving.catalog import Catalog
from llmserve.serving.model import ServedModel
from tests.unit.toys import ScriptedBackend, spelled


class Api(httpx.AsyncClient):
    """The real application over a scripted backend."""

    def __init__(self, card=None, **access):
        self.backend = ScriptedBackend(card)
        self.catalog = Catalog()
        self.catalog.add(ServedModel(self.backend))
        self.catalog.loading = False
        self.metrics = FrontendMetrics()

        async def scrape():
            return self.metrics.expose()

        self.app = create_app(self.catalog, self.metrics, scrape, **access)
        super().__init__(transport=httpx.ASGITransport(self.app), base_url="http://test")

    async def chat(self, **fields):
        body = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}]}
        return await self.post("/v1/chat/completions", json=body | fields)

    async def complete(self, **fields):
        return await self.post("/v1/completions", json={"model": "toy", "prompt": "Hi"} | fields)

    @property
    def sent(self):
        return self.backend.requests[-1]

    @property
    def prompt(self):
        return spelled(self.backend.vocabulary, self.sent.prompt)


@pytest.fixture
def api():
    return Api()
