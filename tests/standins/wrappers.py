"""Stands in for TensorRT-LLM's `preprocessing`, `postprocessing` or BLS model, by its name."""

import itertools

import numpy as np
import toy
import triton_python_backend_utils as triton

_FORWARDED = {
    "max_tokens": ("request_output_len", np.int32),
    "stream": ("streaming", bool),
    "top_k": ("runtime_top_k", np.int32),
    "top_p": ("runtime_top_p", np.float32),
    "seed": ("seed", np.uint64),
    "end_id": ("end_id", np.int32),
    "exclude_input_in_output": ("exclude_input_in_output", bool),
    "guided_decoding_guide_type": ("guided_decoding_guide_type", object),
    "guided_decoding_guide": ("guided_decoding_guide", object),
}


class TritonPythonModel(toy.Decoupled):
    def execute(self, requests):
        if self.name.endswith("preprocessing"):
            given = map(toy.values, requests)
            return [toy.response(**self._encoded(g["QUERY"], g.get("words"))) for g in given]
        if self.name.endswith("postprocessing"):
            # It decodes each chunk alone, which loses spaces and splits characters.
            chunks = (_tokens(toy.values(request)) for request in requests)
            return [toy.response(OUTPUT=toy.strings(toy.decode(chunk))) for chunk in chunks]
        return super().execute(requests)

    def answer(self, given, request_id, sender):
        """Answers as the BLS model, which ignores cancellation and ends with an empty response."""
        arrays = self._encoded(given["text_input"], given.get("stop_words"))
        for name, (renamed, kind) in _FORWARDED.items():
            arrays |= {renamed: np.array([[given[name]]], kind)} if name in given else {}
        request = triton.InferenceRequest(
            model_name=self.parameters["tensorrt_llm_model_name"],
            inputs=[triton.Tensor(*pair) for pair in arrays.items()],
            requested_output_names=["output_ids", "sequence_length"],
        )
        tokens = []
        for reply in request.exec(decoupled=True):
            if reply.has_error():
                raise RuntimeError(reply.error().message())
            if "say:fail" in given["text_input"] and len(tokens) == 2:
                # It raises the error itself, as this Triton's BLS loses one in mid-stream.
                raise RuntimeError('Traceback (most recent call last): File "/opt/secret/bls.py"')
            if outputs := {
                t.name(): t.as_numpy().flatten().tolist() for t in reply.output_tensors()
            }:
                kept = tokens if self.parameters.get("accumulate_tokens") == "true" else []
                tokens = kept + _tokens(outputs)
                sender.send(toy.response(text_output=toy.strings(toy.decode(tokens))))

    def _encoded(self, text, stop_words):
        tokens = toy.encode(text, self.parameters.get("add_special_tokens") != "false")
        words = [toy.encode(word, False) for word in stop_words or ()]
        ids = [token for word in words for token in word] or [0]
        ends = list(itertools.accumulate(map(len, words)))
        return {
            "input_ids": np.array([tokens], np.int32),
            "input_lengths": np.array([[len(tokens)]], np.int32),
            "stop_words_list": np.array([[ids, ends + [-1] * (len(ids) - len(ends))]], np.int32),
        }


def _tokens(outputs):
    return [token for token in outputs["output_ids"] if token >= 0]
