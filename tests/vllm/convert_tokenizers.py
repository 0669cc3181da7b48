"""Runs in vLLM's environment, and prints how its tokenizers compare with their conversions.

Its arguments are an empty folder, and a checkpoint in Kimi's layout.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import llguidance.hf
import mistral_common
from llguidance import LLMatcher
from vllm.tokenizers import cached_tokenizer_from_config

from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.worker.checkpoint import make_card
from llmserve.worker.engines.vllm_tokenizer import files_of, tokenizer_for_grammars
from llmserve.worker.fast_tokenizer import as_fast

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Is it raining in São Paulo?"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]


def config_for(folder):
    """Returns what these tests read of a `ModelConfig`. A real one would need an architecture."""
    return SimpleNamespace(
        **dict.fromkeys(["model", "tokenizer"], str(folder)),
        **dict.fromkeys(["revision", "tokenizer_revision"]),
        tokenizer_mode="auto",
        runner_type="generate",
        trust_remote_code=True,
        skip_tokenizer_init=False,
    )


def masks(tokenizer, tokens):
    """Returns the allowed tokens at each step of a grammar that starts with a special token."""
    matcher = LLMatcher(tokenizer, f'start: <[{tokens[0]}]> %json {{"type": "array"}}')
    return [(matcher.compute_bitmask(), matcher.consume_token(token)) for token in tokens]


def tekken(folder):
    data = Path(mistral_common.__file__).with_name("data")
    shutil.copy(data / "tekken_240911.json", folder / "tekken.json")
    (folder / "consolidated.safetensors").touch()  # vLLM knows Mistral's repositories by this.
    config = config_for(folder)
    with tokenizer_for_grammars(config):
        theirs = cached_tokenizer_from_config(config)
    files = files_of(config, [])
    fast = as_fast(theirs, files.tokenizer_file)
    fields = {"names": [], "engine": "", "features": frozenset(), "context_length": 4096}
    ours = Vocabulary(make_card(files, fast, {}, vocab_size=len(theirs), **fields))

    draw = random.Random(0)
    texts = [theirs.decode(draw.choices(range(1000, len(theirs)), k=50)) for _ in range(500)]
    call = ours.encode_rendered('[TOOL_CALLS][{"name": "São 鱻"}]')
    steps = masks(theirs.llg_tokenizer, call)
    (folder / "tokenizer_config.json").write_text('{"chat_template": "its own"}')
    return {
        "class": type(theirs).__name__,
        "differing": [text for text in texts if ours.encode_raw(text) != theirs.encode(text)],
        "prompts": [
            ours.encode_rendered(fast.apply_chat_template(MESSAGES, TOOLS, tokenize=False)),
            theirs.apply_chat_template(MESSAGES, TOOLS),
        ],
        "accepted": all(accepted for _, accepted in steps),
        "same masks": steps == masks(ours.llguidance_tokenizer, call),
        # The transformers engine gets this class if mistral_common is installed.
        "template": as_fast(theirs.transformers_tokenizer, files.tokenizer_file).chat_template,
    }


def tiktoken(folder):
    config, text = config_for(folder), "<|start|>the 中文<think>"
    original = cached_tokenizer_from_config(config)
    with tokenizer_for_grammars(config):
        given = cached_tokenizer_from_config(config)
    grammars = llguidance.hf.from_tokenizer(given)  # This refuses a slow tokenizer.
    return {
        "ids": [original.encode(text), given.encode(text)],
        "end tokens": [original.eos_token_id, grammars.eos_token],
        "template": given.chat_template,
    }


if __name__ == "__main__":
    print(json.dumps({"tekken": tekken(Path(sys.argv[1])), "tiktoken": tiktoken(sys.argv[2])}))
