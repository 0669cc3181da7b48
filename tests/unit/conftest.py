import functools
import tempfile
from pathlib import Path

import httpx
import httpx2
import openai
import pytest
from llguidance import LLMatcher

from llmserve.api.app import create_app
from llmserve.api.auth import AccessPolicy
from llmserve.api.handler import AppState
from llmserve.api.parsing import BodyOptions
from llmserve.control.fleet import Fleet
from llmserve.control.loader import ModelLoader
from llmserve.control.model_control import ModelControl
from llmserve.inference.admission import Admission
from llmserve.inference.keys import ApiKey, KeyLimits, digest_of
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.repository.profiles import Profiles
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.text_model import PromptOptions
from llmserve.state.urls import open_store
from tests.replies import total
from tests.unit.toys import ScriptedBackend, decoded, routes_to, served

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def shared_store():
    """Opens the default store once for all the tests that do not bring their own."""
    return open_store(None, Path(_SCRATCH.name), 3600, 2**30)


class Api(httpx.AsyncClient):
    """Calls the real application, which runs over a scripted backend."""

    def __init__(
        self,
        card=None,
        prompt_options=None,
        body_options=None,
        admission=None,
        log_options=None,
        store="shared",
        keys=(),
        admin_keys=(),
        limits=None,
        **access,
    ):
        self.backend = ScriptedBackend(card)
        self.registry = ModelRegistry()
        self.registry.table = routes_to(served(self.backend, prompt_options=prompt_options))
        self.registry.outage = None
        self.admission = admission or Admission()
        self.keyring, limits = self.admission.keyring, limits or KeyLimits()
        api_keys = [ApiKey(digest_of(key.encode()), limits) for key in keys]
        admins = [ApiKey(digest_of(key.encode()), is_admin=True) for key in admin_keys]
        self.keyring.replace([ApiKey(limits=limits), *api_keys, *admins])
        self.metrics = FrontendMetrics()

        async def scrape():
            return self.metrics.expose()

        no_replicas = Fleet(
            ModelRegistry(), ModelLoader(Profiles(), PromptOptions(), BalancerOptions())
        )
        self.store = shared_store() if store == "shared" else store
        body_options = body_options or BodyOptions()
        state = AppState(self.registry, self.metrics, self.admission, body_options, self.store)
        self.app = create_app(
            state,
            scrape,
            AccessPolicy(self.keyring, **access),
            ModelControl(no_replicas, check=lambda _: {}),
            log_options=log_options,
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
        """Returns whether the last request's grammar lets an engine write `text` and stop."""
        vocabulary = self.backend.vocabulary
        grammar = LLMatcher.grammar_from_lark(self.sent.grammar)
        matcher = LLMatcher(vocabulary.llguidance_tokenizer, grammar, log_level=0)
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*vocabulary.encode_rendered(text), vocabulary.end_tokens[0]]
        )

    @property
    def sent(self):
        return self.backend.requests[-1]

    @property
    def prompt(self):
        return decoded(self.backend.vocabulary, self.sent.prompt)


@pytest.fixture
def api():
    return Api()
