"""Lists the routes of Anthropic's protocol."""

from llmserve.api.anthropic.count_tokens import count_tokens
from llmserve.api.anthropic.errors import error_body
from llmserve.api.anthropic.models import add_model_routes
from llmserve.api.anthropic.request import MessagesBody
from llmserve.api.http_protocol import HttpProtocol
from llmserve.api.inference import InferenceRoute, generate

ANTHROPIC = HttpProtocol(
    prefix="/v1/messages/",
    error_body=error_body,
    routes=(
        InferenceRoute("/v1/messages", "messages", MessagesBody, generate),
        InferenceRoute("/v1/messages/count_tokens", "count_tokens", MessagesBody, count_tokens),
    ),
    add_other_routes=lambda app, state, _: add_model_routes(app, state),
)
