"""These tests run a real model on the engine that `--engine` names, by default transformers.

Without `--engine-python`, the tensorrt-llm engine runs on a stand-in for TensorRT-LLM.
"""

import os
import string
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.harness import MODEL, Server, write_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_NUM_SEQS = 8
STAND_INS = Path(__file__).parents[2] / "standins/packages"
CATALOGUE = {
    # Many of these are prefixes of others.
    "digits": [*map(str, range(44)), *(f"{a}_{b}" for a in (1, 12) for b in range(10))],
    # These have more first tokens than vLLM scores at once.
    "words": sorted(a + b for a in string.ascii_lowercase for b in "aeiouyrst"),
}

# vLLM's CPU build needs these on a small machine.
VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
}


def path_with_stand_ins():
    return os.pathsep.join(filter(None, [str(STAND_INS), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="package")
def engine(pytestconfig):
    name = pytestconfig.getoption("engine")
    with pytest.MonkeyPatch.context() as patch:
        if name == "tensorrt-llm" and not pytestconfig.getoption("engine_python"):
            patch.setenv("PYTHONPATH", path_with_stand_ins())
        yield name


@pytest.fixture(scope="package")
def package(engine, pytestconfig):
    setting = "auto" if engine in ("transformers", "vllm") else engine  # `auto` must find these.

    def write(folder, model, **arguments):
        common = {"model": model, "dtype": "float32", "enforce_eager": True}
        write_model(folder, common | arguments, setting, pytestconfig.getoption("engine_python"))

    return write


@pytest.fixture(scope="package")
def server(engine, package, tmp_path_factory):
    """Serves the chat model `m` and the embedding model `minilm`."""
    repository = tmp_path_factory.mktemp("repository")
    policy = {"scheduling_policy": "priority"} if engine == "vllm" else {}
    package(repository / "m", MODEL, max_num_seqs=MAX_NUM_SEQS, max_model_len=2048, **policy)
    rows = [f"{text},item {text},{name}\n" for name, ids in CATALOGUE.items() for text in ids]
    (repository / "m/1/catalog").write_text("semantic_id,item_id,partition\n" + "".join(rows))
    if embeds := engine != "tensorrt-llm":
        package(repository / "minilm", EMBEDDER)
    else:
        write_model(repository / "minilm", {"model": EMBEDDER}, "transformers")
    with Server("--model-repository", repository, env=VLLM_ENVIRONMENT) as server:
        assert server.output.count(f"loading on the {engine} engine") == 1 + embeds
        assert "Not serving" not in server.output
        yield server


@pytest.fixture(autouse=True)
def server_log(server):
    """Prints the server's output during a test, for pytest to show if the test fails."""
    before = len(server.output)
    yield
    print(server.output[before:])


class Reference:
    """Runs the same model under plain transformers, to compare the server with."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def prompt(self, content):
        messages = [{"role": "user", "content": content}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def greedy(self, content, max_tokens, **options):
        prompt = torch.tensor([self.prompt(content)])
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=max_tokens,
            **options,
        )
        return output[0, prompt.shape[1] :].tolist()

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    @torch.no_grad()
    def logprobs(self, tokens, model=None):
        return (model or self.model)(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.fixture(scope="package")
def reference():
    return Reference()
