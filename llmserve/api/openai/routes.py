"""Lists the routes of OpenAI's protocol. To add one, write its module and add a line here."""

from fastapi import FastAPI

from llmserve.api.auth import AccessPolicy
from llmserve.api.handler import AppState
from llmserve.api.http_protocol import HttpProtocol
from llmserve.api.inference import InferenceRoute, generate
from llmserve.api.openai.chat import ChatBody
from llmserve.api.openai.completions import CompletionBody, complete
from llmserve.api.openai.detokenize import DetokenizeBody, detokenize
from llmserve.api.openai.embeddings import EmbeddingBody, create_embeddings
from llmserve.api.openai.errors import error_body
from llmserve.api.openai.models import add_model_routes
from llmserve.api.openai.responses.create import create_response
from llmserve.api.openai.responses.request import ResponsesBody
from llmserve.api.openai.responses.stored_routes import add_stored_response_routes
from llmserve.api.openai.retrieve import RetrieveBody, retrieve
from llmserve.api.openai.tokenize import TokenizeBody, tokenize
from llmserve.api.openai.tokenizer_info import add_tokenizer_info

_MODEL_PATHS = ("/v1/models", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
ROUTES = (
    InferenceRoute("/v1/chat/completions", "chat", ChatBody, generate),
    InferenceRoute("/v1/completions", "completions", CompletionBody, complete),
    InferenceRoute("/v1/responses", "responses", ResponsesBody, create_response),
    InferenceRoute("/v1/embeddings", "embeddings", EmbeddingBody, create_embeddings),
    InferenceRoute("/v1/retrieve", "retrieve", RetrieveBody, retrieve),
    InferenceRoute("/tokenize", "tokenize", TokenizeBody, tokenize),
    InferenceRoute("/detokenize", "detokenize", DetokenizeBody, detokenize),
)


def _add_other_routes(app: FastAPI, state: AppState, _: AccessPolicy) -> None:
    add_model_routes(app, state)
    add_tokenizer_info(app, state)
    add_stored_response_routes(app, state)


OPENAI = HttpProtocol(
    prefix="",
    error_body=error_body,
    routes=ROUTES,
    add_other_routes=_add_other_routes,
    api_group=lambda path: "model-repository" if path.startswith(_MODEL_PATHS) else "inference",
)
