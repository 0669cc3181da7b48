import httpx
import httpx2
import openai
import pytest
from llguidance import LLMatcher

from llmserve.api.access import Access
from llmserve.api.app import create_app
from llmserve.api.exchange import Door
from llmserve.api.wire import Reading
from llmserve.backends.pool import PoolPolicy
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.serving.admission import Admission, Allowance
from llmserve.serving.catalog import Catalog, Family
from llmserve.serving.control import ModelControl
from llmserve.serving.fleet import Fleet
from llmserve.serving.model import Prompting
from llmserve.serving.offering import Offering
from llmserve.serving.profiles import Profiles
from tests.replies import total
from tests.unit.toys import END, ScriptedBackend, served, spelled


class Api(httpx.AsyncClient):
    """The real application over a scripted backend."""

    def __init__(
        self, card=None, prompting=None, reading=None, admission=None, recording=None, **access
    ):
        self.backend = ScriptedBackend(card)
        self.catalog = Catalog()
        self.catalog.replace({"toy": Family({1: [served(self.backend, prompting=prompting)]}, 1)})
        self.catalog.unavailable = None
        self.admission = admission or Admission([Allowance()] * 4)
        self.metrics = FrontendMetrics()

        async def scrape():
            return self.metrics.expose()

        no_replicas = Fleet(Catalog(), Offering(Profiles(), Prompting(), PoolPolicy()))
        door = Door(self.catalog, self.metrics, self.admission, reading or Reading())
        self.app = create_app(
            door, scrape, Access(**access), ModelControl(no_replicas), recording=recording
        )
        super().__init__(transport=httpx.ASGITransport(self.app), base_url="http://test")

    async def chat(self, **fields):
        body = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}]}
        return await self.post("/v1/chat/completions", json=body | fields)

    async def complete(self, **fields):
        return await self.post("/v1/completions", json={"model": "toy", "prompt": "Hi"} | fields)

    async def respond(self, **fields):
        return await self.post("/v1/responses", json={"model": "toy", "input": "Hi"} | fields)

    async def outcomes(self):
        metrics = (await self.get("/metrics")).text
        return {
            outcome: count
            for outcome in ("verified", "resampled", "failed")
            if (count := total(metrics, "llmserve_structured_outputs_total", outcome=outcome))
        }

    @property
    def openai(self):
        client = httpx2.AsyncClient(transport=httpx2.ASGITransport(self.app))
        return openai.AsyncOpenAI(base_url="http://test/v1", api_key="-", http_client=client)

    def allows(self, text):
        """Whether the grammar of the last request would let an engine write `text` and stop."""
        vocabulary = self.backend.vocabulary
        grammar = LLMatcher.grammar_from_lark(self.sent.grammar)
        matcher = LLMatcher(vocabulary.for_grammars, grammar, log_level=0)
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*vocabulary.encode_rendered(text), END]
        )

    @property
    def sent(self):
        return self.backend.requests[-1]

    @property
    def prompt(self):
        return spelled(self.backend.vocabulary, self.sent.prompt)


@pytest.fixture
def api():
    return Api()
