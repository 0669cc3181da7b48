"""Checks that the compatibility table is complete and true."""

import re

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from llmserve.api.openai.chat import ChatBody
from llmserve.api.openai.completions import CompletionBody
from llmserve.api.openai.embeddings import EmbeddingBody
from llmserve.api.openai.responses.request import ResponsesBody
from llmserve.protocol.card import TOKEN_FILTERS
from tests.compatibility import CELLS, PATHS
from tests.formats.corpus import card_for
from tests.formats.families import source_of
from tests.replies import error_reply
from tests.unit.conftest import Api
from tests.unit.toys import toy_card


@pytest.mark.parametrize(
    ("route", "body_type", "sdk_type"),
    [
        ("chat", ChatBody, chat_create_params.CompletionCreateParamsStreaming),
        ("completions", CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        ("responses", ResponsesBody, response_create_params.ResponseCreateParamsStreaming),
        ("embeddings", EmbeddingBody, embedding_create_params.EmbeddingCreateParams),
    ],
)
def test_every_field_has_one_row(route, body_type, sdk_type):
    listed = [cell.field for cell in CELLS if cell.route == route]
    assert sorted(listed) == sorted({*body_type.model_fields, *sdk_type.__annotations__})


async def test_each_field_takes_effect_is_ignored_or_is_refused_as_listed():
    # Gemma 4 reasons only when it is asked to. Without its BOS, `add_special_tokens` adds one.
    source = re.sub(r"{{-? bos_token -?}}", "", source_of("Gemma 4"))
    generator = Api(card_for(source, context_length=8192, max_logprobs=9, extensions=TOKEN_FILTERS))
    embedder = Api(toy_card(embedding_size=3))
    stored_id = (await generator.respond()).json()["id"]

    async def effect(api, route, body):
        api.backend.requests.clear()
        api.headers["x-request-id"] = "same"
        response = await api.post(PATHS[route], json=body)
        assert response.status_code == 200, response.text
        reply = re.sub(r'"(id|created|created_at|completed_at)":[^,}]*', "", response.text)
        if (
            route == "responses"
        ):  # It repeats its settings, which proves nothing about their effect.
            stored = await api.get(f"/v1/responses/{re.search('resp_[0-9a-f]+', response.text)[0]}")
            reply = response.headers["content-type"], stored.status_code
        return list(api.backend.requests), reply

    for cell in CELLS:
        api = embedder if cell.route == "embeddings" else generator
        without, with_it = cell.bodies("toy", stored_id)
        if cell.verdicts["transformers"] == "no":
            error = error_reply(await api.post(PATHS[cell.route], json=with_it), 400)
            assert (error.param, error.code) == (cell.field, "unsupported_parameter")
        elif cell.field == "truncation":
            await effect(api, cell.route, with_it)
            error = error_reply(await api.post(PATHS[cell.route], json=without), 400)
            assert error.code == "context_length_exceeded"
        elif cell.field != "model":
            changed = await effect(api, cell.route, with_it) != await effect(
                api, cell.route, without
            )
            assert changed == (cell.verdicts["transformers"] != "inert"), cell
