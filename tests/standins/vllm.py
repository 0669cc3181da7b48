"""Stands in for the stock vLLM backend, of the release that the `release` parameter names."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import toy
from prometheus_client import Counter

_PROMPT_TOKENS = Counter("vllm:prompt_tokens", "As vLLM counts them.", ["model_name"])
_RETURNS = (
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
)
_CASTS = {
    **dict.fromkeys(["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs"], int),
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], float),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], float),
    **dict.fromkeys(["ignore_eos", "skip_special_tokens", "spaces_between_special_tokens"], bool),
    "lora_name": str,
}


class TritonPythonModel(toy.Decoupled):
    error_prefix = "Error generating stream: "

    @staticmethod
    def auto_complete_config(config):
        def add(name, kind, length=1):
            tensor = {"name": name, "data_type": f"TYPE_{kind}", "dims": [length]}
            config.add_input(tensor | {"optional": name != "text_input"})

        add("image", "STRING", -1)
        for name in ("text_input", "sampling_parameters"):
            add(name, "STRING")
        for name in ("stream", "exclude_input_in_output", *(f"return_{r}" for r in _RETURNS)):
            add(name, "BOOL")
        if "release" not in config.as_dict()["parameters"]:
            add("embedding_request", "STRING")
        kinds = ("STRING", "STRING", "FP32", "STRING", "UINT32", "UINT32")
        for name, kind in zip(("text_output", *_RETURNS), kinds, strict=True):
            dims = [1 if name == "num_input_tokens" else -1]
            config.add_output({"name": name, "data_type": f"TYPE_{kind}", "dims": dims})
        config.set_max_batch_size(0)
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def answer(self, given, request_id, sender):
        arguments = json.loads(Path(self.folder, "model.json").read_bytes())
        task = "embed" if "embedding_request" in given else "generate"
        if (task == "embed") != (arguments.get("runner") == "pooling"):
            raise ValueError(f"Model {self.name} does not support '{task}' request")
        if task == "embed":
            tokens = json.loads(given["embedding_request"])["input"]
            return toy.response(text_output=toy.strings(json.dumps([3, 4, len(tokens)])))

        settings = self._parse(given["sampling_parameters"])
        adapter = settings.get("lora_name")
        if adapter and adapter not in json.loads(Path(self.folder, "multi_lora.json").read_bytes()):
            return toy.failure(f"LoRA {adapter} is not supported, we currently support []")
        prompt = toy.encode(given["text_input"])
        if arguments.get("tokenizer_mode") == "mistral":  # It reads no special token from text.
            prompt = [toy.BOS, *(t for c in given["text_input"] for t in toy.encode(c, False))]
        toy.record(self.name, prompt=prompt, settings=settings, request_id=request_id)
        _PROMPT_TOKENS.labels(arguments["model"]).inc(len(prompt))
        seed = settings.get("seed", id(given)) if settings.get("temperature", 1) else None
        forced = self._forced(settings.get("constraint", {}), arguments)

        tokens, sent = [], ""
        echo = (
            "" if given.get("exclude_input_in_output", given.get("stream")) else given["text_input"]
        )
        for token in toy.generate(prompt, seed, forced):
            if sender.is_cancelled():
                toy.record(self.name, cancelled=True)
                return toy.failure("Request was cancelled")
            tokens.append(token)
            ends = token in (toy.EOS, toy.END_OF_TURN) and not settings.get("ignore_eos")
            is_full = len(tokens) == settings.get("max_tokens", 16)
            reason = "stop" if ends else "length" if is_full else None
            if not (reason or given.get("stream")):
                continue
            skip = settings.get("skip_special_tokens", True)
            text = toy.decode(tokens[:-1] if ends else tokens, skip, strip=False)
            text = text if reason else text.rstrip("\ufffd")
            new = tokens[-1:] if given.get("stream") else tokens
            outputs = {
                "finish_reason": toy.strings(str(reason)),
                "logprobs": toy.strings(json.dumps(_scores(new, settings.get("logprobs")))),
                "num_input_tokens": np.asarray(len(prompt), np.uint32),
                "num_output_tokens": np.array([len(new)], np.uint32),
            }
            outputs = {
                name: array for name, array in outputs.items() if given.get(f"return_{name}")
            }
            reply = toy.response(text_output=toy.strings(echo + text[len(sent) :]), **outputs)
            sent = text
            if reason:
                return reply
            sender.send(reply)
        raise AssertionError("the model never ends")

    def _parse(self, encoded):
        release = self.parameters.get("release", "25.11")
        key = {"24.12": None, "25.09": "guided_decoding", "25.11": "structured_outputs"}[release]
        try:
            given = json.loads(encoded)
            constraint = {"constraint": json.loads(given.pop(key))} if key in given else {}
            if given.get("top_p") == 0 or "refuse me" in str(constraint):
                raise ValueError
            return {name: _CASTS[name](value) for name, value in given.items()} | constraint
        except (KeyError, TypeError, ValueError):
            raise AttributeError("'NoneType' object has no attribute 'lora_name'") from None

    @staticmethod
    def _forced(constraint, arguments):
        """A schema is taken on trust: the tests say what follows it, and check what was sent."""
        if "choice" in constraint:
            return constraint["choice"][0]
        if "%json" in constraint.get("grammar", ""):
            if arguments.get("structured_outputs_config") != {"backend": "guidance"}:
                raise ValueError("Failed to convert the grammar from Lark to EBNF.")
            return next(
                iter(re.findall(r'^start: %json {"const": (".*?")', constraint["grammar"])), None
            )
        return None


def _scores(tokens, alternatives):
    """The sampled token comes first, and is never the likeliest."""
    if alternatives is None:
        return None
    others = [(250 + rank, -0.1 * rank, rank) for rank in range(1, alternatives + 1)]
    return [
        {
            candidate: {"logprob": logprob, "rank": rank, "decoded_token": "?"}
            for candidate, logprob, rank in itertools.chain([(token, -5.0, 9)], others)
        }
        for token in tokens
    ]
