import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.harness import KEY, MODEL, Server, free_port, llmserve
from tests.replies import completion_reply, error_reply

PROMPT = list(range(1000, 1140))  # It is long enough to be a cached prefix.


def with_lora(reference, seed):
    torch.manual_seed(seed)
    layers = ["q_proj", "v_proj", "down_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers, init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(reference.model), lora).eval()


@pytest.fixture(scope="module")
def tuned(reference):
    return with_lora(reference, 0)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module")
def server(package, tuned, repository):
    package(repository / "m", MODEL, max_model_len=256)
    tuned.save_pretrained(repository / "m/1/adapter")
    (repository / "m/1/multi_lora.json").write_text('{"tuned": "adapter"}')
    # With ports of its own, Triton sees only the models' folders, as under `llmserve triton`.
    ports = (f"--kserve-{kind}-port={free_port()}" for kind in ("grpc", "http"))
    arguments = "--model-repository", repository, "--enable-kserve-frontends", *ports
    with Server(*arguments, env=VLLM_ENVIRONMENT) as server:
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


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path)} | fields
    return server.http.post("/v1/load_lora_adapter", json=body)


def names(server):
    return [model.id for model in server.openai.models.list()]


def test_adapters_come_and_go_while_the_model_runs(
    server, engine, reference, tuned, repository, tmp_path
):
    shutil.copytree(repository / "m/1/adapter", tmp_path, dirs_exist_ok=True)
    if engine == "tensorrt-llm":
        assert "tensorrt-llm" in error_reply(load(server, "new", tmp_path), 409).message
        return
    request = {"prompt": PROMPT, "logprobs": 0, "temperature": 0}

    def served(name):
        body = request | {"model": name, "max_tokens": 1}
        reply = completion_reply(server.http.post("/v1/completions", json=body))
        return reply.choices[0].logprobs.token_logprobs[0]

    def expected(model):
        return pytest.approx(float(reference.logprobs(PROMPT, model)[-1].max()), abs=5e-3)

    loaded = load(server, "new", tmp_path)
    assert loaded.text == "Success: LoRA adapter 'new' added successfully."
    assert names(server) == ["m", "tuned", "new"]
    assert served("new") == (first := expected(tuned))

    # The same name and path now get other weights, which must not meet the first ones' cache.
    (other := with_lora(reference, 1)).save_pretrained(tmp_path)
    assert "already" in error_reply(load(server, "new", tmp_path), 400).message
    options = "--url", server.url, "--api-key", KEY
    assert "  new " in llmserve("models", "load-adapter", "new", tmp_path, "--replace", *options)
    assert served("new") == expected(other) != served("tuned") == first
    assert served("m") == expected(reference.model)

    with server.stream(model="new", max_tokens=24, ignore_eos=True) as running:
        next(lines := running.iter_lines())
        assert "  new " not in llmserve("models", "unload-adapter", "new", *options)
        assert any('"length"' in line for line in lines)
    assert names(server) == ["m", "tuned"]
    assert not list(repository.glob("*.adapters.json"))
    assert server.output.count("loading on the") == server.output.count("version 1: ready") == 1


@pytest.mark.parametrize("fault", ["narrow", "rank", "truncated"])
def test_a_bad_adapter_changes_nothing(server, engine, repository, tmp_path, fault):
    shutil.copytree(repository / "m/1/adapter", tmp_path, dirs_exist_ok=True)
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    if fault == "narrow":
        save_file({k: v[:64, :64].contiguous() for k, v in load_file(weights).items()}, weights)
    elif fault == "rank":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 1024}))
    else:
        weights.write_bytes(weights.read_bytes()[:1000])
    response = load(server, "tuned", tmp_path, load_inplace=True)
    if engine == "tensorrt-llm":
        error_reply(response, 409)
    else:
        reason = {"narrow": "another model", "rank": "rank", "truncated": "header"}[fault]
        assert reason in error_reply(response, 400).message
    assert not list(repository.glob("*.adapters.json"))
    assert server.chat(model="tuned", max_tokens=1).is_success
