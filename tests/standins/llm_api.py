"""Stands in for TensorRT-LLM's LLM-API model.

With the parameter `release` set to 1.2.1, which the images up to 26.07 have, streaming fails, and
the default sampler ignores a request's seed and penalties.
"""

import itertools
import random
import re
from pathlib import Path

import toy

_MAX_NUM_TOKENS = 8192


class TritonPythonModel(toy.Decoupled):
    error_prefix = "Error generating request: "

    def initialize(self, args):
        super().initialize(args)
        file = Path(self.folder, "model.yaml")
        settings = file.read_text() if file.exists() else ""  # The stub has no YAML parser.
        if re.search(r"lora_dir:\n *- .*\n *- ", settings):
            raise AssertionError("With several adapters, lora_target_modules must be given")
        self._is_old = self.parameters.get("release") == "1.2.1"
        self._has_full_sampler = not self._is_old or "sampler_type: TRTLLMSampler" in settings
        self._chunks_prefill = "enable_chunked_prefill: true" in settings

    def _generate(self, prompt, given):
        seed = given.get("sampling_param_seed", 0) if self._has_full_sampler else random.random()
        if given.get("sampling_param_top_k") == 1:
            seed = None
        is_noise = seed is not None and given.get("sampling_param_temperature", 1) >= 2
        tokens = toy.generate(prompt, seed, "dice" if is_noise else None)
        penalty = sum(
            given.get(f"sampling_param_{p}_penalty", 0) for p in ("presence", "frequency")
        )
        return (
            itertools.repeat(next(tokens)) if penalty < -10 and self._has_full_sampler else tokens
        )

    def answer(self, given, request_id, sender):
        if given.get("streaming") and self._is_old:
            raise AttributeError("'bool' object has no attribute 'adapter_id'")
        prompt = toy.encode(given["text_input"])
        if len(prompt) > _MAX_NUM_TOKENS and not self._chunks_prefill:
            raise ValueError(f"The prompt should not exceed max_num_tokens ({_MAX_NUM_TOKENS})")
        toy.record(self.name, prompt=prompt, inputs=given)
        echo = "" if given.get("sampling_param_exclude_input_from_output") else given["text_input"]
        tokens = []
        for token in self._generate(prompt, given):
            if sender.is_cancelled():
                toy.record(self.name, cancelled=True)
                return toy.failure("Request cancelled by client")
            tokens.append(token)
            is_full = len(tokens) == given["sampling_param_max_tokens"]
            reason = (
                "stop" if token in (toy.EOS, toy.END_OF_TURN) else "length" if is_full else None
            )
            outputs = {"text_output": toy.strings(echo + toy.decode(tokens))}  # All of it so far.
            if given.get("return_finish_reason"):
                outputs["finish_reason"] = toy.strings(str(reason))
            if reason:
                return toy.response(**outputs)
            if given.get("streaming"):
                sender.send(toy.response(**outputs))
        raise AssertionError("the model never ends")
