"""These tests run on a real engine and a real model: transformers, or vLLM with `--engine vllm`."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmserve.repository.writer import write_model
from tests.e2e.harness import MODEL, Server

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_NUM_SEQS = 8

# What vLLM's CPU build needs on a small machine.
VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
}


@pytest.fixture(scope="package")
def engine(pytestconfig):
    return pytestconfig.getoption("engine")


@pytest.fixture(scope="package")
def server(pytestconfig, engine, reference, tmp_path_factory):
    """A chat model `m` with the adapter `tuned`, and the embedding model `minilm`."""
    repository = tmp_path_factory.mktemp("repository")
    python = pytestconfig.getoption("engine_python")
    common = {"dtype": "float32", "enforce_eager": True}
    limits = {"max_num_seqs": MAX_NUM_SEQS, "max_model_len": 2048}
    write_model(repository / "m", {"model": MODEL} | common | limits, "auto", python)
    write_model(repository / "minilm", {"model": EMBEDDER} | common, "auto", python)
    reference.tuned.save_pretrained(repository / "m/1/adapter")
    (repository / "m/1/multi_lora.json").write_text('{"tuned": "adapter"}')

    with Server("--model-repository", repository, env=VLLM_ENVIRONMENT) as server:
        assert server.output.count(f"loading on the {engine} engine") == 2  # What `auto` chose.
        assert "Not serving" not in server.output
        yield server


class Reference:
    """The same model under plain transformers."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        torch.manual_seed(0)
        layers = ["q_proj", "v_proj", "down_proj"]
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers, init_lora_weights=False)
        self.tuned = peft.get_peft_model(copy.deepcopy(self.model), lora).eval()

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
    def logprobs(self, tokens, *, tuned=False):
        return (
            (self.tuned if tuned else self.model)(torch.tensor([tokens])).logits[0].log_softmax(-1)
        )


@pytest.fixture(scope="package")
def reference():
    return Reference()
