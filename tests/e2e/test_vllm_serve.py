"""Serves from a file in which each model has settings of its own, as `vllm serve` names them."""

from tests.e2e.harness import MODEL, Server
from tests.replies import chat_reply

SETTINGS = f"""
engine: synthetic
max-model-len: 1K
root-path: /llm
models:
  - model: {MODEL}
    served-model-name: [short, small]
    max-model-len: 100
    chat-template: template.jinja
    default-chat-template-kwargs: {{greeting: Hello}}
  - model: {MODEL}
    served-model-name: m
    engine-args: {{text: <think>Hmm.</think>Hi., reasoning_parser: deepseek_r1, step_ms: 0}}
"""


def test_each_model_is_served_with_its_own_settings(tmp_path):
    (tmp_path / "template.jinja").write_text("{{ greeting }} {{ messages[-1].content }}")
    (tmp_path / "settings.yaml").write_text(SETTINGS)
    with Server("--config", tmp_path / "settings.yaml") as server:
        listed = server.http.get("/llm/v1/models").json()["data"]
        assert {m["id"]: m["max_model_len"] for m in listed} == {
            "short": 100,
            "small": 100,
            "m": 1024,
        }
        body = {"model": "small", "messages": [{"role": "user", "content": "you"}]}
        tokens = server.http.post("/tokenize", json=body).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"model": "m", "tokens": tokens})
        assert prompt.json() == {"prompt": "Hello you"}
        message = chat_reply(server.chat()).choices[0].message
        assert (message.reasoning, message.content) == ("Hmm.", "Hi.")
