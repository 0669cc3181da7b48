"""Requests that reach every released route and provoke every released error."""

from typing import NamedTuple

from tests.release.upgrade.repository import CONTEXT_LENGTH

KEY, LIMITED_KEY, ADMIN_KEY = "sk-client", "sk-limited", "sk-admin"
MAX_BODY_BYTES = 100_000
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "answer", "parameters": SCHEMA}}]
SAMPLING = {
    "temperature": 0.9,
    "top_p": 0.95,
    "top_k": 50,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.4,
    "logit_bias": {"70": 3},
    "min_tokens": 2,
    "ignore_eos": True,
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAEC", "detail": "low"}}
WITH_AN_IMAGE = [{"role": "user", "content": [IMAGE, {"type": "text", "text": "Hi"}]}]


class Request(NamedTuple):
    status: int
    method: str
    path: str
    body: dict | None = None
    key: str = KEY


def get(path, status=200, key=KEY):
    return Request(status, "GET", path, None, key)


def post(path, status=200, key=KEY, **body):
    return Request(status, "POST", path, body, key)


def chat(status=200, key=KEY, **fields):
    usual = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}
    body = usual | {"temperature": 0, "max_tokens": 8} | fields
    return post("/v1/chat/completions", status, key, **body)


def complete(**fields):
    usual = {"model": "chat", "prompt": "Once", "temperature": 0, "max_tokens": 4}
    return post("/v1/completions", **usual | fields)


def respond(**fields):
    usual = {"model": "chat", "input": "Hi", "temperature": 0, "max_output_tokens": 16}
    return post("/v1/responses", **usual | fields)


def retrieve(status=200, **fields):
    return post("/v1/retrieve", status, model="chat", features={"basket": ["1_1"]}, **fields)


def infer(model, status=200, name="x"):
    tensor = {"name": name, "datatype": "FP32", "shape": [1, 2], "data": [10, 20]}
    return post(f"/v2/models/{model}/infer", status, inputs=[tensor])


REQUESTS = {
    "chat": chat(),
    "streamed chat": chat(stream=True, stream_options={"include_usage": True}),
    "log probabilities": chat(logprobs=True, top_logprobs=3),
    "streamed log probabilities": chat(logprobs=True, top_logprobs=3, stream=True),
    "sampling": chat(**SAMPLING, seed=7, n=2),
    "schema": chat(response_format=FORMAT, max_tokens=200),
    "tool call": chat(
        tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=200
    ),
    "adapter": chat(model="poet"),
    "alias": chat(model="assistant"),
    "pinned version": chat(model="chat@1"),
    "completion": complete(),
    "prompt log probabilities": complete(echo=True, logprobs=2),
    "beam search": complete(beam_width=3, n=2),
    "response": respond(),
    "streamed response": respond(stream=True),
    "embeddings": post("/v1/embeddings", model="embedder", input=["Hi", "Good day"]),
    "retrieval": retrieve(partition="north"),
    "tokenize": post("/tokenize", model="chat", prompt="Hi"),
    "detokenize": post("/detokenize", model="chat", tokens=[39, 72]),
    "python model": infer("add"),
    "python model by version": infer("add/versions/2"),
    "onnx model": infer("double", name="y"),
    "ensemble": infer("pipeline"),
    **{
        path: get(path)
        for path in ("/v1/models", "/v1/models/chat", "/v2", "/v2/models/stats", "/", "/metrics")
    },
    **{
        path: get(path, key="")
        for path in ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
    },
    **{
        f"{model}{route}": get(f"{model}{route}")
        for model in ("/v2/models/add", "/v2/models/add/versions/2")
        for route in ("", "/ready", "/config", "/stats")
    },
    "/admin/models": get("/admin/models", key=ADMIN_KEY),
    **{
        path: post(path, 404, ADMIN_KEY)
        for prefix, verbs in (("admin", "load unload promote rollback"), ("v1", "load unload"))
        for path in (f"/{prefix}/models/unknown/{verb}" for verb in verbs.split())
    },
    "invalid value": chat(400, temperature=-1),
    "invalid message": chat(400, messages=[{"role": "user", "content": 1}]),
    "unknown field": chat(400, no_such_field=1),
    "unsupported image": chat(400, messages=WITH_AN_IMAGE),
    "chat with an embedding model": chat(400, model="embedder"),
    "embedding with a chat model": post("/v1/embeddings", 400, model="chat", input="Hi"),
    "prompt too long": chat(400, messages=[{"role": "user", "content": "x" * CONTEXT_LENGTH}]),
    "wrong key": chat(401, "sk-wrong"),
    "metrics without a key": get("/metrics", 401, ""),
    "not an admin": get("/admin/models", 403),
    "unknown model": chat(404, model="unknown"),
    "version not loaded": chat(404, model="chat@2"),
    "unknown partition": retrieve(404, partition="west"),
    "unknown route": get("/v1/unknown", 404),
    "wrong method": get("/v1/chat/completions", 405),
    "nothing to roll back": post("/admin/models/embedder/rollback", 409, ADMIN_KEY),
    "body too large": chat(413, user="x" * MAX_BODY_BYTES),
    "within the key's limit": chat(200, LIMITED_KEY),
    "past the key's limit": chat(429, LIMITED_KEY),
    "engine refuses": chat(400, model="scripted", **SAMPLING, seed=1, logprobs=True),
    "engine refuses an image": chat(
        400, model="scripted", seed=1, messages=WITH_AN_IMAGE, max_tokens=None
    ),
    "engine finds it too long": chat(400, model="scripted", seed=2),
    "engine breaks the schema": chat(422, model="scripted", response_format=FORMAT),
    "engine fails": chat(500, model="scripted", seed=3),
    "engine is unavailable": chat(503, model="scripted", seed=4),
    "wrong tensor": infer("add", 400, name="unknown"),
    "unknown tensor model": infer("unknown", 404),
}
