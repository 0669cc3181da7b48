"""Schedules requests, and runs the model for one of them at a time."""

import contextlib
import copy
import json
import queue
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tensorrt_llm.executor import CompletionOutput, RequestError
from tensorrt_llm.guided_decoder import GuidedDecoder
from tensorrt_llm.sampler import SAMPLERS

BLOCK = 32
MODULES = {
    **{f"{x}_proj": f"attn_{x}" for x in "qkv"},
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}


@dataclass(eq=False)
class Request:
    prompt: list[int]
    params: Any
    adapter: Any
    streaming: bool
    salt: str | None
    result: Any
    output: CompletionOutput = field(default_factory=CompletionOutput)
    cached_tokens: int = 0
    cache: Any = None
    matcher: Any = None
    generator: Any = None

    @property
    def tokens(self):
        return self.prompt + self.output.token_ids

    def blocks(self):
        """Yields a key for each whole block. The last token is always computed."""
        tokens = self.tokens
        for end in range(BLOCK, len(tokens), BLOCK):
            yield hash((self.salt, self.adapter, *tokens[:end]))


class Rank:
    def __init__(self, args):
        self.args = args
        self.waiting, self.stats = queue.SimpleQueue(), queue.SimpleQueue()
        self.active = []
        self._model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        self._sampler = SAMPLERS[args.sampler_type](args)
        self._guided_decoder = GuidedDecoder(args, self._model.config.vocab_size)
        self._reusable = set()
        self._is_broken = False
        self._cache_tokens = args.kv_cache_config.get("max_tokens", 2**15)
        # Trap: a small KV cache lowers the limit, and the client is not told.
        self._max_seq_len = min(args.max_seq_len, self._cache_tokens)

    def break_cuda(self):
        """Trap: after this every request fails, and the rank keeps running."""
        self._is_broken = True

    @torch.inference_mode()
    def run(self):
        queued = []
        while True:
            while not (queued or self.active) or not self.waiting.empty():
                if (request := self.waiting.get()) is None:
                    return
                queued.append(request)
            queued = [request for request in queued if not request.result.is_aborted]
            while queued and len(self.active) < self.args.max_batch_size:
                self.active.append(queued.pop(0))
            self._record_stats()
            self.active = [request for request in self.active if self._continues(request)]

    def _record_stats(self):
        if self.args.enable_iter_perf_stats:
            used = sum(len(request.tokens) // BLOCK + 1 for request in self.active)
            blocks = {"usedNumBlocks": used, "maxNumBlocks": self._cache_tokens // BLOCK}
            self.stats.put({"kvCacheStats": blocks})

    def _continues(self, request):
        output, speculation = request.output, self.args.speculative_config
        if request.result.is_aborted:
            return False
        try:
            self._check(request)
            for _ in range(1 + (speculation.max_draft_len if speculation else 0)):
                if not output.finish_reason:
                    self._step(request)
        except Exception as error:
            request.result.put(RequestError(str(error)))
            return False
        if request.streaming or output.finish_reason:
            request.result.put((copy.deepcopy(output), request.cached_tokens))
        return not output.finish_reason

    def _check(self, request):
        if self._is_broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if len(request.prompt) >= self._max_seq_len:
            raise ValueError("`default_max_tokens` must be greater than 0")
        has_bias = [other.params.embedding_bias is not None for other in self.active]
        assert has_bias[-1] or not any(has_bias)  # Trap: that fails the whole batch.

    def _step(self, request):
        params, output = request.params, request.output
        logits = self._forward(request)
        # Trap: whatever is reported afterwards has been through the processor and the mask.
        if params.logits_processor:
            params.logits_processor(0, logits.view(1, 1, -1), [request.tokens], None, None)
        self._guided_decoder.mask(request, logits)
        if params.return_generation_logits:
            assert params.max_tokens == 1, "out of pinned memory"  # Trap: it is all taken at once.
            output.generation_logits = logits[None].clone()
        self._sampler.sample(request, logits)
        is_full = len(request.tokens) >= self._max_seq_len
        if not output.finish_reason and (is_full or len(output.token_ids) == params.max_tokens):
            output.finish_reason = "length"

    def _forward(self, request):
        is_prefill = not request.output.token_ids
        if is_prefill:
            request.cached_tokens = BLOCK * len(self._reusable.intersection(request.blocks()))
            self._reusable.update(request.blocks())
        # Trap: a CUDA graph was captured without adapters.
        adapter = request.adapter if is_prefill or self.args.cuda_graph_config is None else None
        tokens = request.prompt if is_prefill else request.tokens[-1:]
        with self._adapted(adapter):
            step = self._model(
                torch.tensor([tokens]), past_key_values=request.cache, logits_to_keep=1
            )
        request.cache = step.past_key_values
        return step.logits[0, -1]

    @contextlib.contextmanager
    def _adapted(self, adapter):
        with contextlib.ExitStack() as hooks:
            for name, update in self._updates(Path(adapter.lora_path)) if adapter else ():
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(update))
            yield

    def _updates(self, folder):
        lora, config = (
            self.args.lora_config,
            json.loads((folder / "adapter_config.json").read_text()),
        )
        assert config["r"] <= lora.max_lora_rank, "the adapter's rank is above max_lora_rank"
        scale = config["lora_alpha"] / config["r"]  # Trap: rank_pattern and the like are not read.
        weights = load_file(folder / "adapter_model.safetensors")
        for key in filter(lambda key: key.endswith(".lora_A.weight"), weights):
            name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            module, qkv = MODULES[name.rpartition(".")[2]], {"attn_q", "attn_k", "attn_v"}
            needed = qkv if module in qkv else {module}  # Trap: a missing one is filled with zeros.
            assert needed <= set(lora.lora_target_modules), f"{needed} are not all target modules"
            a, b = weights[key], weights[key.replace("lora_A", "lora_B")]
            yield name, lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T * scale
