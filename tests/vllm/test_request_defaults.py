"""Sends every field of vLLM's own request types, with the default value that vLLM gives it."""

import json
import subprocess

from tests.unit.conftest import Api
from tests.unit.toys import toy_card

DUMP = """
import json
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest

messages = [{"role": "user", "content": "Hi"}]
requests = [
    ("/v1/chat/completions", ChatCompletionRequest(messages=messages)),
    ("/v1/completions", CompletionRequest(prompt="Hi")),
    ("/v1/responses", ResponsesRequest(input="Hi", store=False)),
    ("/v1/embeddings", EmbeddingCompletionRequest(input="Hi")),
    ("/tokenize", TokenizeChatRequest(messages=messages)),
    ("/tokenize", TokenizeCompletionRequest(prompt="Hi")),
]
print(json.dumps([(path, request.model_dump(mode="json")) for path, request in requests]))
"""


async def test_every_default_is_accepted(pytestconfig):
    command = [pytestconfig.getoption("engine_python"), "-c", DUMP]
    requests = json.loads(subprocess.check_output(command).splitlines()[-1])  # noqa: ASYNC221
    assert len(requests[0][1]) > 60
    for path, body in requests:
        api = Api(toy_card(embedding_size=3) if "embed" in path else None)
        response = await api.post(path, json=body)
        assert response.status_code == 200, (path, response.text)
