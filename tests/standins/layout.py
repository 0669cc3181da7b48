"""Writes the stand-ins to disk: a Triton that has their backends, and their models."""

import base64
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import prometheus_client
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.installation import install_bundled

HERE = Path(__file__).parent
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "<|start|>", "[TOOL_CALLS]"]
BOS, END_OF_TURN = 1, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>"
    "{% endfor %}<|start|>assistant\n"
)

# Each tensor is NAME:TYPE, then its dims unless they are [1]. A `!` makes an input required.
_SAMPLING = """end_id:INT32 pad_id:INT32 temperature:FP32 repetition_penalty:FP32 beam_width:INT32
    presence_penalty:FP32 frequency_penalty:FP32 min_tokens:INT32 seed:UINT64 return_log_probs:BOOL
    num_return_sequences:INT32 exclude_input_in_output:BOOL guided_decoding_guide_type:STRING
    guided_decoding_guide:STRING lora_task_id:UINT64 lora_weights:FP16:-1,-1
    lora_config:INT32:-1,3"""
_CORE = f"""input_ids:INT32:-1 !input_lengths:INT32 !request_output_len:INT32 streaming:BOOL
    stop:BOOL runtime_top_k:INT32 runtime_top_p:FP32 len_penalty:FP32 embedding_bias:FP32:-1
    stop_words_list:INT32:2,-1 bad_words_list:INT32:2,-1 {_SAMPLING}"""
_CORE_OUTPUTS = """output_ids:INT32:-1,-1 sequence_length:INT32:-1 cum_log_probs:FP32:-1
    output_log_probs:FP32:-1,-1"""
_PIPELINE = f"""!text_input:STRING !max_tokens:INT32 stream:BOOL stop_words:STRING:-1 top_k:INT32
    bad_words:STRING:-1 top_p:FP32 length_penalty:FP32 {_SAMPLING}"""
_ENCODED = "input_ids:INT32:-1 input_lengths:INT32 stop_words_list:INT32:2,-1"
_LLM_API = """!text_input:STRING:-1 streaming:BOOL stop:BOOL sampling_param_max_tokens:INT32
    sampling_param_top_k:INT32 sampling_param_best_of:INT32 sampling_param_temperature:FP32
    sampling_param_top_p:FP32 sampling_param_frequency_penalty:FP32 sampling_param_seed:UINT64
    sampling_param_presence_penalty:FP32 sampling_param_stop:STRING:-1 return_stop_reason:BOOL
    sampling_param_exclude_input_from_output:BOOL return_finish_reason:BOOL
    return_cumulative_logprob:BOOL"""
_LLM_API_ADAPTERS = "lora_id:UINT64 lora_name:STRING lora_path:STRING"
_TEXT = "text_output:STRING:-1"


def write_triton(root):
    """Lays out the bundled Triton like NVIDIA's image, and returns the variables that select it."""
    bundled = install_bundled()
    (root / "backends").mkdir(parents=True)
    (root / "backends/python").symlink_to(bundled.backends_dir / "python")
    for backend, source in (("vllm", "vllm"), ("tensorrtllm", "core")):
        _copy_code(source, root / "backends" / backend)
    (root / "backends/vllm/prometheus_client").symlink_to(Path(prometheus_client.__file__).parent)
    variables = [f"{name}={value}" for name, value in bundled.environment.items()]
    write_script(root / "bin/tritonserver", "env", *variables, str(bundled.executable))
    return {
        "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "STANDIN_JOURNAL": str(root / "journal"),
    }


def write_script(path, *command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)


def write_mpirun(folder):
    write_script(folder / "mpirun", sys.executable, str(HERE / "mpirun.py"))


def write_tokenizer(folder, template=TEMPLATE):
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
        "config": {
            "model_type": "llama",
            "max_position_embeddings": 4096,
            "vocab_size": len(pieces),
        },
        "generation_config": {"eos_token_id": [2, END_OF_TURN]},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_tiktoken(folder, tokens):
    """Writes a tokenizer in Kimi's layout. Its ranks are every byte, and then `tokens`."""
    ranked = [*(bytes([byte]) for byte in range(256)), *tokens]
    rows = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(ranked))
    added = {
        len(ranked) + number: {"content": text, "special": text != "<think>", "normalized": False}
        for number, text in enumerate(["[BOS]", "[EOS]", "<|start|>", "<|end|>", "<think>"])
    }
    settings = {
        "auto_map": {"AutoTokenizer": ["tiktoken_tokenizer.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    folder.mkdir(parents=True)
    (folder / "tiktoken.model").write_text("".join(rows))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(HERE / "tiktoken_tokenizer.py", folder)
    return folder


def write_engine(folder, version="1.2.1", world_size=1, dtype="float16", **build):
    """Writes the files that `trtllm-build` would, with empty weights."""
    plugins = {"paged_kv_cache": True, "use_paged_context_fmha": True, "lora_plugin": "auto"}
    usual = {"max_batch_size": 16, "max_seq_len": 2048, "plugin_config": plugins}
    config = {
        "version": version,
        "pretrained_config": {"dtype": dtype, "mapping": {"world_size": world_size}},
        "build_config": usual | build,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    for rank in range(world_size):
        (folder / f"rank{rank}.engine").write_text("")
    return folder


def write_vllm(folder, release=None, **arguments):
    _write(folder, backend="vllm", parameters={"release": release} if release else {})
    (folder / "1/model.json").write_text(json.dumps({"model": "unread"} | arguments))


def write_core(folder, *, guided=True, old=False):
    inputs = (
        _CORE.replace("seed", "random_seed").replace("min_tokens", "min_length") if old else _CORE
    )
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": "/engines/elsewhere",
        "tokenizer_dir": "${tokenizer_dir}",
        "normalize_log_probs": "${normalize_log_probs}" if old else "false",
        "guided_decoding_backend": "xgrammar" if guided else "${guided_decoding_backend}",
    }
    _write(folder, inputs, _CORE_OUTPUTS, parameters, backend="tensorrtllm", max_batch_size=16)


def write_pipelines(repository):
    """Wraps `tensorrt_llm` in ensembles, and in BLS models with and without `accumulate_tokens`."""
    batched = {"code": "wrappers", "max_batch_size": 16}
    coupled = batched | {"decoupled": False}
    words = "words:STRING:-1 bad:STRING:-1"
    _write(repository / "preprocessing", f"!QUERY:STRING {words}", _ENCODED, **coupled)
    _write(repository / "postprocessing", "!output_ids:INT32:-1,-1", "OUTPUT:STRING:-1", **coupled)
    for name, accumulates in (
        ("tensorrt_llm_bls", "true"),
        ("chunked_bls", "${accumulate_tokens}"),
    ):
        parameters = {"tensorrt_llm_model_name": "tensorrt_llm", "accumulate_tokens": accumulates}
        _write(repository / name, _PIPELINE, _TEXT, parameters, **batched)

    encoded = {name: f"_{name}" for name in _names(_ENCODED)}
    to_core = {name: name for name in _names(_SAMPLING)} | encoded
    to_core |= {"request_output_len": "max_tokens", "streaming": "stream"}
    to_core |= {"runtime_top_k": "top_k", "runtime_top_p": "top_p", "len_penalty": "length_penalty"}
    steps = [
        (
            "preprocessing",
            {"QUERY": "text_input", "words": "stop_words", "bad": "bad_words"},
            encoded,
        ),
        ("tensorrt_llm", to_core, {"output_ids": "_ids"}),
        ("postprocessing", {"output_ids": "_ids"}, {"OUTPUT": "text_output"}),
    ]
    fields = ("model_name", "input_map", "output_map")
    scheduling = [dict(zip(fields, step, strict=True)) | {"model_version": -1} for step in steps]
    for name in ("ensemble", "direct_ensemble"):
        _write(
            repository / name,
            _PIPELINE,
            _TEXT,
            decoupled=False,
            backend="",
            platform="ensemble",
            max_batch_size=16,
            ensemble_scheduling={"step": scheduling},
        )


def write_llm_api(folder, release="1.3.0"):
    inputs = _LLM_API if release == "1.2.1" else f"{_LLM_API} {_LLM_API_ADAPTERS}"
    outputs = f"{_TEXT} finish_reason:STRING:-1"
    _write(folder, inputs, outputs, {"release": release}, code="llm_api")


def write_custom(folder, more_inputs=""):
    _write(folder, f"!text_input:STRING {more_inputs}", _TEXT, code="custom", decoupled=False)


def _write(folder, inputs="", outputs="", parameters=None, code=None, decoupled=True, **fields):
    config = ModelConfig(**{"backend": "python"} | fields)
    for tensor in inputs.split():
        config.input.add(**_tensor(tensor.lstrip("!")), optional=not tensor.startswith("!"))
    for tensor in outputs.split():
        config.output.add(**_tensor(tensor))
    for key, value in (parameters or {}).items():
        config.parameters[key].string_value = value
    if decoupled:
        config.model_transaction_policy.decoupled = True
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(str(config))
    if code:
        _copy_code(code, folder / "1")


def _tensor(declaration):
    name, kind, dims = [*declaration.split(":"), "1"][:3]
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": map(int, dims.split(","))}


def _names(tensors):
    return [tensor.partition(":")[0] for tensor in tensors.split()]


def _copy_code(source, folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(HERE / f"{source}.py", folder / "model.py")
    shutil.copy(HERE / "toy.py", folder)
