"""Serves /tokenizer_info, as vLLM defines it."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from llmserve.api.handler import AppState
from llmserve.protocol.errors import InvalidRequest


def add_tokenizer_info(app: FastAPI, state: AppState) -> None:
    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        registry = state.registry_for(request.scope)
        registry.require_loaded()
        if not (name := model or registry.only_model()):
            raise InvalidRequest("Name one of this server's models with ?model=.", param="model")
        card = registry.get(name).card
        described = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # That class wraps what llmserve runs.
            "model_max_length": card.context_length,
            "chat_template": card.tokenizer.chat_template,
        }
        return JSONResponse(card.tokenizer.special_tokens | described)
