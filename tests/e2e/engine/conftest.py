"""These tests run on a real engine and a real model: transformers, or vLLM with `--engine vllm`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.harness import MODEL, Server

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
def serve(pytestconfig):
    def start(model, *arguments):
        python = pytestconfig.getoption("engine_python")
        return Server(
            *(model, "--served-model-name", "m", *arguments),
            *("--engine-arg", "dtype=float32", "--engine-arg", "enforce_eager=true"),
            *(("--engine-python", python) if python else ()),
            env=VLLM_ENVIRONMENT,
        )

    return start


@pytest.fixture(scope="package")
def server(serve, engine):
    limits = ("--engine-arg", f"max_num_seqs={MAX_NUM_SEQS}", "--engine-arg", "max_model_len=2048")
    with serve(MODEL, *limits) as server:
        # No --engine is given, so this also checks what `auto` chooses.
        assert f"loading on the {engine} engine" in server.output
        yield server


class Reference:
    """The same model under plain transformers."""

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
    def logprobs(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.fixture(scope="package")
def reference():
    return Reference()
