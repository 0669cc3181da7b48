"""Stands in for TensorRT-LLM's LLM-API model.

With the parameter `broken_streaming`, streaming fails as it does in the images up to 26.07.
"""

import toy


class TritonPythonModel(toy.Decoupled):
    error_prefix = "Error generating request: "

    def answer(self, given, request_id, sender):
        if given.get("streaming") and "broken_streaming" in self.parameters:
            raise AttributeError("'bool' object has no attribute 'adapter_id'")
        prompt = toy.encode(given["text_input"])
        toy.record(self.name, prompt=prompt, inputs=given)
        seed = (
            None if given.get("sampling_param_top_k") == 1 else given.get("sampling_param_seed", 0)
        )
        echo = "" if given.get("sampling_param_exclude_input_from_output") else given["text_input"]
        tokens = []
        for token in toy.generate(prompt, seed):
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
