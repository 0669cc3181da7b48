"""A model repository of tiny models with random weights, and the commands that package it."""

import json
import shutil
import zlib
from pathlib import Path

import msgspec
import numpy as np
import onnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HERE = Path(__file__).parent
WIDTH, VOCABULARY, END = 32, 257, 256
CONTEXT_LENGTH = 16_384
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
ITEMS = [
    *(("1_1", "café", "north"), ("1_2", "茶", "north"), ("2_1", "oats", "north")),
    ("3_3", "rice", "south"),
]
ADDER = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        sums = [request.inputs()[0].as_numpy() + {} for request in requests]
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in sums]
"""


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_weights(path, shapes):
    """Large weights keep the likeliest tokens far apart, so that rounding cannot reorder them."""
    random = np.random.default_rng(0)
    save_file({name: random.normal(0, 0.5, shapes[name]).astype("f") for name in shapes}, path)


def write_language_model(folder):
    """Writes a one-layer Llama with a token for each byte. It needs no torch, which is slow."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT_LENGTH,
        "bos_token_id": None,
        "eos_token_id": END,
    }
    write_json(folder / "config.json", config)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}.weight": (WIDTH, WIDTH) for name in matrices}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        shapes[f"model.{name}.weight"] = WIDTH
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, WIDTH))
    write_weights(folder / "model.safetensors", shapes)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})


def write_embedding_model(folder):
    write_language_model(folder)
    write_json(folder / "modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "p"}])
    write_json(folder / "p/config.json", {"pooling_mode": "mean"})


def write_adapter(folder):
    write_json(folder / "adapter_config.json", {"r": 2, "lora_alpha": 8})
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {f"{layer}.lora_A.weight": (2, WIDTH), f"{layer}.lora_B.weight": (WIDTH, 2)}
    write_weights(folder / "adapter_model.safetensors", shapes)


def write_scripted_replica(folder, tokenizer):
    write_json(folder / "site-packages.json", str(Path(msgspec.__file__).parents[1]))
    shutil.copy(HERE / "scripted_replica.py", folder / "model.py")
    card = {
        "names": ["scripted"],
        "engine": "scripted",
        "context_length": 1024,
        "vocab_size": VOCABULARY,
        "end_tokens": [END],
        "defaults": {"temperature": 0.7},
        "features": [
            *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos"),
            *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
            *("logprobs", "top_logprobs", "prompt_logprobs", "tools", "grammar", "special_tokens"),
        ],
        "tokenizer": {
            "compressed_json": zlib.compress(tokenizer.read_bytes()),
            "special_tokens": {"eos_token": "<end>"},
            "chat_template": TEMPLATE,
        },
        "takes_images": True,
    }
    (folder / "card.msgpack").write_bytes(msgspec.msgpack.encode(card))


def write_sources(folder):
    write_language_model(folder / "llama")
    write_embedding_model(folder / "embedder")
    write_adapter(folder / "adapter")
    write_scripted_replica(folder / "scripted", folder / "llama/tokenizer.json")
    rows = [("Semantic ID", "Item ID", "Partition"), *ITEMS]
    (folder / "items.csv").write_bytes("\r\n".join(map("\t".join, rows)).encode("utf-16"))
    (folder / "prompt.jinja").write_text('{{ basket | join(" ") }}>')
    for amount in (1, 2):
        (folder / f"add{amount}.py").write_text(ADDER.format(amount))
    graph = "double (float[N, 2] y) => (float[N, 2] z) { z = Add(y, y) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    onnx.save(model, folder / "double.onnx")
    steps = [{"model": "add", "version": 1}, {"model": "double"}]
    write_json(folder / "pipeline.yaml", {"inputs": ["x"], "steps": steps, "outputs": ["z"]})


def package_all(version, sources, repository):
    """`chat` and `add` get two versions each, and a rollout file that keeps the first live."""

    def package(kind, source, name, *flags):
        where = ("--name", name, "--model-repository", repository)
        version.run("package", kind, sources / source, *where, *flags)

    files = ("--catalog", sources / "items.csv", "--prompt-template", sources / "prompt.jinja")
    adapter = ("--adapter", f"poet={sources / 'adapter'}")
    package("transformers", "llama", "chat", "--copy-weights", *adapter, *files)
    package("transformers", "llama", "chat", "--context-length", 64, *files)
    package("transformers", "embedder", "embedder")
    tensors = ("--input", "llmserve_request:UINT8:-1", "--output", "llmserve_response:UINT8:-1")
    package("python", "scripted", "scripted", *tensors)
    tensors = ("--input", "x:FP32:-1,2", "--output", "y:FP32:-1,2", "--max-batch-size", 4)
    for source in ("add1.py", "add2.py"):
        package("python", source, "add", *tensors, "--version-policy", "all")
    package("onnx", "double.onnx", "double", "--max-batch-size", 4)
    package("ensemble", "pipeline.yaml", "pipeline")
