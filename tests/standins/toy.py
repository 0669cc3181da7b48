"""This is the model behind every stand-in. It runs in Triton's stub, where there is only numpy.

Its tokenizer is a SentencePiece one in miniature: it adds a BOS, encodes text as bytes, and drops a
leading space when it decodes. The model says what its prompt tells it to, after `say:`.
"""

import contextlib
import ctypes
import json
import os
import random
import re
import threading
import time

import numpy as np
import triton_python_backend_utils as triton

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "<|start|>", "[TOOL_CALLS]"]
BOS, EOS, END_OF_TURN = 1, 2, 3
SPACE = len(SPECIAL) + 256
FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def encode(text, add_special_tokens=True):
    tokens = [BOS] * add_special_tokens
    for part in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text):
        as_bytes = [SPACE if byte == 32 else len(SPECIAL) + byte for byte in part.encode()]
        tokens += [SPECIAL.index(part)] if part in SPECIAL else as_bytes
    return tokens


def decode(tokens, skip_special_tokens=True, strip=True):
    def piece(token):
        if token < len(SPECIAL):
            return b"" if skip_special_tokens else SPECIAL[token].encode()
        return b" " if token == SPACE else bytes([token - len(SPECIAL)])

    text = b"".join(map(piece, tokens)).decode(errors="replace")
    return text.removeprefix(" ") if strip else text


def generate(prompt, seed=None, forced=None):
    """Yields tokens for ever, also past the end of its turn. Without a `seed`, it is greedy."""
    scripts = re.findall(r"say:(.*?)(?:<\|end\|>|$)", decode(prompt, False), re.DOTALL)
    text = forced or (scripts[-1] if scripts else "Hello")
    if text == "dice":
        text = "0" if seed is None else str(random.Random(seed).random())
    if text == "fail":
        yield from encode("abc", False)
        raise RuntimeError('Traceback (most recent call last): File "/opt/secret/model.py"')
    if text != "forever":
        yield from encode(text.replace("CALLS", "[TOOL_CALLS]"), False)
        yield from [] if text.endswith("</s>") else [END_OF_TURN]
    while True:
        time.sleep(0.01)
        yield from encode("x", False)


def record(model, **facts):
    with open(os.environ["STANDIN_JOURNAL"], "a") as journal:  # noqa: PTH123
        journal.write(json.dumps({"model": model, **facts}) + "\n")


def values(request):
    """Returns the request's inputs by name: a flat list, or a bare value for a scalar input."""
    found = {}
    for tensor in request.inputs():
        flat = as_numpy(tensor).flatten().tolist()
        flat = [value.decode() if isinstance(value, bytes) else value for value in flat]
        is_list = re.search("ids|words|bias|weights|config", tensor.name())
        found[tensor.name()] = flat if is_list else flat[0]
    return found


def as_numpy(tensor):
    """Returns a tensor's array. Triton gives bfloat16 only through DLPack, and this widens it."""
    with contextlib.suppress(triton.TritonModelException):
        if (array := tensor.as_numpy()) is not None:
            return array
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = tensor.to_dlpack()
    described = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    data = ctypes.POINTER(ctypes.c_uint16).from_address(described)
    bits = np.ctypeslib.as_array(data, tuple(tensor.shape()))
    return (bits.astype(np.uint32) << 16).view(np.float32)


def response(**arrays):
    return triton.InferenceResponse([triton.Tensor(*pair) for pair in arrays.items()])


def strings(*texts):
    return np.array([text.encode() for text in texts], object)


def failure(message):
    return triton.InferenceResponse(error=triton.TritonError(message))


class Decoupled:
    """Answers each request on a thread of its own."""

    error_prefix = ""

    def initialize(self, args):
        self.name = args["model_name"]
        self.folder = f"{args['model_repository']}/{args['model_version']}"
        config = json.loads(args["model_config"])
        self.parameters = {k: v["string_value"] for k, v in config["parameters"].items()}

    def execute(self, requests):
        for request in requests:
            given = values(request), request.request_id(), request.get_response_sender()
            threading.Thread(target=self._answer, args=given, daemon=True).start()

    def _answer(self, given, request_id, sender):
        try:
            last = self.answer(given, request_id, sender)
        except Exception as error:
            last = failure(f"{self.error_prefix}{error}")
        sender.send(last, FINAL)
