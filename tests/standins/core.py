"""Stands in for TensorRT-LLM's C++ backend."""

import json
import re
import time
from pathlib import Path

import numpy as np
import toy

_ENGINE_LIMIT = 2048
_TYPES = {"float16": "TYPE_FP16", "bfloat16": "TYPE_BF16"}


class TritonPythonModel(toy.Decoupled):
    def initialize(self, args):
        super().initialize(args)
        for key in ("gpt_model_type", "tokenizer_dir", "guided_decoding_backend"):
            self.parameters[key]  # The original reads these without a default.
        self._stopped, self._widths = set(), []
        self._cached_adapter = None
        engine = Path(self.parameters["gpt_model_path"], "config.json")
        built = json.loads(engine.read_text())["pretrained_config"] if engine.exists() else {}
        types = {i["name"]: i["data_type"] for i in json.loads(args["model_config"])["input"]}
        self._adapters_fit = types["lora_weights"] == _TYPES[built.get("dtype", "float16")]
        toy.record(self.name, loaded=args["model_instance_name"])

    def answer(self, given, request_id, sender):
        if given.get("stop"):
            self._stopped.add(request_id)
            return toy.response()
        toy.record(self.name, prompt=given["input_ids"], inputs=given)
        self._admit(given)
        if given.get("beam_width", 1) > 1:
            return self._search(given)
        samples = given.get("runtime_top_k", 0) > 1 or (
            given.get("runtime_top_p", 0) > 0 and given.get("runtime_top_k") != 1
        )
        seed = given.get("seed", given.get("random_seed", 0)) if samples else None
        stop_words = _words(given.get("stop_words_list", []))
        limit = min(given["request_output_len"], _ENGINE_LIMIT - len(given["input_ids"]))

        tokens, sent = [], 0
        for token in toy.generate(given["input_ids"], seed, self._forced(given)):
            if sender.is_cancelled() or request_id in self._stopped:
                toy.record(self.name, cancelled=True)
                return self._response(given, tokens, sent)
            if token == given.get("end_id", -1):
                break  # It is left out, unlike a stop word.
            tokens.append(token)
            if len(tokens) == limit or any(tokens[-len(word) :] == word for word in stop_words):
                break
            if given.get("streaming"):
                sender.send(self._response(given, tokens, sent))
                sent = len(tokens)
        return self._response(given, tokens, sent)

    def _search(self, given):
        """Returns the words of the prompt as beams, with the likeliest last."""
        width = given["beam_width"]
        self._widths.append(width)
        try:
            time.sleep(0.05)
            if len(set(self._widths)) > 1 or given.get("streaming"):
                raise ValueError("All active requests must have same beam width")
        finally:
            self._widths.remove(width)
        words = (toy.decode(given["input_ids"]).split() * width)[:width]
        beams = [toy.encode(word)[1:][: given["request_output_len"]] for word in words]
        longest = max(map(len, beams))
        return toy.response(
            output_ids=np.array([[[*b, *[-1] * (longest - len(b))] for b in beams]], np.int32),
            sequence_length=np.array([list(map(len, beams))], np.int32),
            cum_log_probs=np.array([range(-width, 0)], np.float32),
            output_log_probs=np.zeros((1, width, longest), np.float32),
        )

    def _admit(self, given):
        if not 0 <= given.get("runtime_top_k", 0) <= 1024:
            raise ValueError("Assertion failed: topK")
        if "lora_weights" in given and "lora_config" in given:
            if not self._adapters_fit:
                raise ValueError("The LoRA weights do not have the data type of the base model")
            self._cached_adapter = given["lora_task_id"]  # It has room for one.
        if given.get("lora_task_id") not in (None, self._cached_adapter):
            task = given["lora_task_id"]
            raise ValueError(f"LoRA task {task} not found in cache. Please send LoRA weights")

    def _forced(self, given):
        kind = given.get("guided_decoding_guide_type")
        if kind not in ("json", "json_schema", "regex", "ebnf_grammar"):
            return None
        if self.parameters["guided_decoding_backend"] != "xgrammar":
            raise ValueError(
                "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup."
            )
        first = re.match(r"\(((?:\\.|[^|)])*)", given["guided_decoding_guide"])
        return re.sub(r"\\(.)", r"\1", first[1]) if kind == "regex" and first else None

    @staticmethod
    def _response(given, tokens, sent):
        echoes = not (given.get("streaming") or given.get("exclude_input_in_output"))
        new = given["input_ids"] * echoes + tokens[sent:]
        # Unlike the ids, these are sent from the start each time.
        scores = (
            [-(at + 1) / 8 for at in range(len(tokens))] if given.get("return_log_probs") else [0]
        )
        return toy.response(
            output_ids=np.array([[[*new, -1]]], np.int32),
            sequence_length=np.array([[len(new)]], np.int32),
            cum_log_probs=np.array([[sum(scores)]], np.float32),
            output_log_probs=np.array([[scores or [0]]], np.float32),
        )


def _words(flat):
    ids, ends = flat[: len(flat) // 2], [end for end in flat[len(flat) // 2 :] if end >= 0]
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]
