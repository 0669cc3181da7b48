"""Lists the model families that the docs name, and writes their table in docs/model-formats.md.

Run `.venv/bin/python -m tests.formats.families` to write it.
"""

import re
from pathlib import Path
from typing import NamedTuple

from tests.formats import corpus
from tests.unit.toys import ScriptedBackend, served

PAGE = Path(__file__).parents[2] / "docs/model-formats.md"


class Family(NamedTuple):
    name: str
    template: str
    tested_with: str = "template only"

    def __str__(self):
        return self.name


FAMILIES = [
    Family("DeepSeek V3.1", "llama.cpp/deepseek-ai-DeepSeek-V3.1"),
    Family("DeepSeek V3.2", "llama.cpp/deepseek-ai-DeepSeek-V3.2"),
    Family("DeepSeek V4", "llama.cpp/deepseek-ai-DeepSeek-V4"),
    Family("Gemma 4", "llama.cpp/google-gemma-4-31B-it"),
    Family("GLM 4.6", "llama.cpp/GLM-4.6"),
    Family("GLM 4.7", "llama.cpp/GLM-4.7-Flash"),
    Family("gpt-oss", "llama.cpp/openai-gpt-oss-120b"),
    Family("Granite 4", "ibm-granite/granite-4.0-350m", "**real weights** (350M), in CI"),
    Family("Kimi K2", "llama.cpp/Kimi-K2-Instruct"),
    Family("Kimi K2 Thinking", "llama.cpp/Kimi-K2-Thinking"),
    Family("Llama 3.3", "llama.cpp/meta-llama-Llama-3.3-70B-Instruct"),
    Family("Llama 4", "vllm/llama4_pythonic"),
    Family("MiniMax M2", "llama.cpp/MiniMax-M2"),
    Family("MiniMax M3", "llama.cpp/MiniMax-M3"),
    Family("Ministral 3", "llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512"),
    Family("Mistral Nemo", "llama.cpp/mistralai-Mistral-Nemo-Instruct-2407"),
    Family("Mistral Small 3.2", "llama.cpp/Mistral-Small-3.2-24B-Instruct-2506"),
    Family("Nemotron Nano 2", "llama.cpp/NVIDIA-Nemotron-Nano-v2"),
    Family("Nemotron 3 Nano", "llama.cpp/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    Family("Qwen3", "trl/qwen3"),
    Family("Qwen3-Coder", "llama.cpp/Qwen3-Coder"),
    Family("Qwen3.5", "llama.cpp/Qwen3.5-4B"),
]
# Its template renders no call, so there is no turn to replay.
SMOLLM3 = Family("SmolLM3", "HuggingFaceTB/SmolLM3-3B", "**real weights** (3B), outside CI")


def source_of(name):
    return corpus.template(next(f.template for f in [*FAMILIES, SMOLLM3] if f.name == name))


def page_with_table():
    rows = ["| Family | A call starts with | Arguments | Reasoning starts with | Tested with |"]
    rows += ["|---|---|---|---|---|", *map(_row, [*FAMILIES, SMOLLM3])]
    table = "".join(f"{row}\n" for row in rows)
    return re.sub(r"(?m)^\| Family \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text())


def _row(family):
    card = corpus.card_for(corpus.template(family.template))
    calls, reasoning = served(ScriptedBackend(card)).templates.default.choice.describe().values()
    arguments = {"json": "JSON"}.get(calls["arguments"], calls["arguments"])
    opened = _code(reasoning["starts_with"]) if reasoning else ""
    cells = family.name, _code(calls["starts_with"]), arguments, opened, family.tested_with
    return f"| {' | '.join(cells)} |"


def _code(pattern):
    text = re.sub(r"\$\{(\w+)\}", lambda found: found[1].upper(), " ".join(pattern.split()))
    return "`" + text.replace("|", "\\|") + "`"


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
