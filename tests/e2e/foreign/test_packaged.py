"""Loads what `llmserve package` writes into a real Triton that has the stand-in backends."""

import json
import shutil

from tests.e2e.foreign.conftest import write_adapter
from tests.e2e.harness import Server, alive, eventually, llmserve
from tests.replies import chat_reply, error_reply
from tests.standins import layout


def reply(server, model, **fields):
    return chat_reply(server.chat("say:one two", model=model, **fields)).choices[0].message.content


def test_each_kind_is_served_with_no_further_settings(image, tokenizer, journal, tmp_path):
    def package(kind, source, name, *flags):
        llmserve("package", kind, source, "--name", name, "--model-repository", repository, *flags)

    repository = tmp_path / "models"
    template = tmp_path / "app/all_models/llmapi/tensorrt_llm"
    layout.write_llm_api(template, "1.2.1")
    adapter = f"legal={write_adapter(tmp_path / 'adapter', 1)}"
    package("vllm", tokenizer, "owner/stock", "--backend", "stock", "--context-length", 99)
    flags = ("--context-length", 9000, "--engine-arg", "sampler_type=TRTLLMSampler")
    package("tensorrt-llm", tokenizer, "api", "--toolchain", tmp_path / "app", *flags)
    for version in ("1.2.1", "0.19.0"):
        engine = layout.write_engine(tmp_path / version, version, dtype="bfloat16")
        flags = ("--tokenizer", tokenizer, "--copy-weights", "--adapter", adapter)
        package("tensorrt-llm", engine, "built", *flags)
        shutil.rmtree(engine)
    (repository / "built.rollout.json").write_text('{"live": 2}')

    with Server("--model-repository", repository, "--lora-separator", ":", env=image) as server:
        models = {model.id: model for model in server.openai.models.list()}
        lengths = {name: model.max_model_len for name, model in models.items()}
        assert lengths == {"api": 9000, "built": 2048, "built:legal": 2048, "owner/stock": 99}
        assert "strict" in models["owner/stock"].capabilities
        assert {reply(server, name) for name in models} == {"one two"}
        (adapted,) = [e["inputs"] for e in journal.having("inputs") if "lora_config" in e["inputs"]]
        assert (adapted["lora_weights"], adapted["lora_config"][:4]) == ([1] * 8, [1, 0, 8, 0])
        chat_reply(server.chat("x" * 8500, model="api", seed=1, presence_penalty=1))
        assert reply(server, "built", guided_choice=["yes"], seed=7) == "yes"
        assert journal.last["inputs"]["random_seed"] == 7
        assert [entry["model"] for entry in journal.having("loaded")] == ["built@2"]
    info = json.loads(next(repository.glob("built/xgrammar-*")).read_text())
    assert (info["encoded_vocab"][:6], info["stop_token_ids"]) == (layout.SPECIAL, [2, 3])


def test_two_stock_models_of_one_checkpoint(image, tokenizer, journal, tmp_path):
    for name in ("m", "m", "twin"):
        flags = ("--backend", "stock", "--name", name, "--model-repository", tmp_path)
        llmserve("package", "vllm", tokenizer, *flags, "--engine-arg=gpu_memory_utilization=0.5")
    (tmp_path / "m/2/model.json").write_text(json.dumps({"model": str(tokenizer)}))

    with Server("--model-repository", tmp_path, env=image) as server:
        before = {n: server.metric("vllm:prompt_tokens_total", model=n) for n in ("m", "twin")}
        server.http.headers["x-request-id"] = "mine"
        used = chat_reply(server.chat("say:one")).usage.prompt_tokens
        assert journal.last["request_id"].startswith("mine/")
        assert server.metric("vllm:prompt_tokens_total", model="m") == before["m"] + used
        assert server.metric("vllm:prompt_tokens_total", model="twin") == before["twin"] > 0

        refusal = error_reply(server.http.post("/admin/models/m/promote"), 409)
        assert "50% and 90% of a GPU, and there is only one replica" in refusal.message

        with server.stream("say:" + "word " * 500) as running:
            server.part_of("m", "triton_python_backend_stub").kill()
            assert b"model_unavailable" in running.read().splitlines()[-2]
        eventually(lambda: server.chat("say:one").is_success)


def test_an_engine_of_two_ranks_is_launched_under_mpirun(image, tokenizer, journal, tmp_path):
    engine = layout.write_engine(tmp_path / "engine", world_size=2)
    flags = ("--name", "m", "--tokenizer", tokenizer, "--model-repository", tmp_path / "models")
    llmserve("package", "tensorrt-llm", engine, *flags)
    layout.write_mpirun(tmp_path / "bin")
    env = image | {"PATH": f"{tmp_path / 'bin'}:{image['PATH']}"}

    one_gpu = Server(*flags[-2:], env=env | {"CUDA_VISIBLE_DEVICES": "0"})
    assert "needs 2 GPUs, and 1 can be seen" in one_gpu.failure()
    with Server(*flags[-2:], env=env | {"CUDA_VISIBLE_DEVICES": "0,1"}) as server:
        assert reply(server, "m") == "one two"
        processes = server.descendants()
        assert sum(process.name() == "tritonserver" for process in processes) == 2
        # The stand-in ranks do not wait for each other, as real ones do.
        eventually(lambda: len(journal.having("loaded")) == 2)
    assert alive(processes) == []
