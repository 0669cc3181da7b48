import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.harness import MODEL, Server
from tests.replies import completion_reply, error_reply


@pytest.fixture(scope="module")
def tuned(reference):
    torch.manual_seed(0)
    layers = ["q_proj", "v_proj", "down_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers, init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(reference.model), lora).eval()


@pytest.fixture(scope="module")
def server(package, tuned, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    package(repository / "m", MODEL, max_model_len=256)
    tuned.save_pretrained(repository / "m/1/adapter")
    (repository / "m/1/multi_lora.json").write_text('{"tuned": "adapter"}')
    with Server("--model-repository", repository, env=VLLM_ENVIRONMENT) as server:
        yield server


def test_an_adapter_and_its_base_share_a_batch_and_match_peft(server, reference, tuned):
    assert [model.id for model in server.openai.models.list()] == ["m", "tuned"]
    prompt = reference.prompt("Explain tides. " * 10)  # Long enough to be a cached prefix.

    def served(name):
        body = {"model": name, "prompt": prompt, "logprobs": 0, "max_tokens": 4, "temperature": 0}
        reply = completion_reply(server.http.post("/v1/completions", json=body))
        return reply.choices[0].logprobs.token_logprobs

    def expected(model):
        tokens, scores = list(prompt), []
        for _ in range(4):
            score, token = reference.logprobs(tokens, model)[-1].max(0)
            tokens.append(int(token))
            scores.append(float(score))
        return pytest.approx(scores, abs=5e-3)

    base, adapted = expected(reference.model), expected(tuned)
    assert served("m") == base != served("tuned")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(served, ["tuned", "m", "tuned"])) == [adapted, base, adapted]


def test_scoring_a_prompt_under_an_adapter(server, engine, reference, tuned):
    body = {"model": "tuned", "prompt": [100, 200], "echo": True, "logprobs": 0, "max_tokens": 0}
    response = server.http.post("/v1/completions", json=body)
    if engine in ("vllm", "tensorrt-llm"):
        assert error_reply(response, 400).param == "echo"
    else:
        expected = float(reference.logprobs([100], tuned)[0, 200])
        scores = response.json()["choices"][0]["logprobs"]["token_logprobs"]
        assert scores == [None, pytest.approx(expected, abs=5e-3)]
