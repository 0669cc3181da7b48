"""Runs the real Claude Code against the real application, with scripted replies."""

import asyncio
import json
from itertools import pairwise
from pathlib import Path

from tests.agents.serving import listening
from tests.formats.corpus import card_for
from tests.formats.families import source_of
from tests.replies import total
from tests.unit.conftest import Api
from tests.unit.toys import decoded

PACKAGES = Path(__file__).parent / "node_modules/@anthropic-ai"
KEY = "dummy"


def call(name, **arguments):
    """Writes a call as Qwen3-Coder does."""
    lines = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(lines)}</function>\n</tool_call>"


async def claude(url, folder, prompt):
    # `.bin/claude` is only a placeholder unless npm ran the install script.
    binary = min(PACKAGES.glob("claude-code-*/claude"))
    (home := folder / "home").mkdir()
    environment = {
        "HOME": str(home),
        "CLAUDE_CODE_TMPDIR": str(home),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    options = "--model toy --permission-mode acceptEdits --output-format json"
    process = await asyncio.create_subprocess_exec(
        *(binary, "--print", prompt, *options.split()),
        cwd=folder,
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), 90)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output.decode()
    return json.loads(output)


async def test_claude_code_edits_a_file_and_each_prompt_extends_the_last(tmp_path):
    (note := tmp_path / "note.txt").write_text("The sky is green.\n")
    api = Api(card_for(source_of("Qwen3-Coder"), context_length=200_000), keys=[KEY])
    api.backend.replies = [
        call("Read", file_path=note),
        call("Edit", file_path=note, old_string="green", new_string="blue"),
        call("ToolSearch", query="select:TaskStop"),  # Claude Code defers this tool.
        call("TaskStop", task_id="none"),
        "It is fixed.",
    ]
    async with listening(api.app) as url:
        outcome = await claude(url, tmp_path, "Fix the colour in note.txt.")

    assert note.read_text() == "The sky is blue.\n"
    assert outcome["result"] == "It is fixed."
    assert total(api.metrics.expose(), "llmserve_requests_total", outcome="refused") == 0
    prompts = [decoded(api.backend.vocabulary, task.prompt) for task in api.backend.requests]
    assert len(prompts) == 5
    for (before, after), reply in zip(pairwise(prompts), api.backend.replies, strict=False):
        assert after.startswith(before + reply.partition("<parameter")[0])
    assert "x-anthropic-billing-header" not in prompts[0]
    assert "The sky is green." in prompts[1]
    assert ['{"name": "TaskStop"' in prompt for prompt in prompts] == [False] * 3 + [True] * 2
    assert "<tool_response>\nError: " in prompts[4].removeprefix(prompts[3])


async def test_claude_code_compacts_a_conversation_that_outgrows_the_context(tmp_path):
    # Each byte is a token here. The first prompt has about 55,000, and each file adds 30,000.
    api = Api(card_for(source_of("Qwen3-Coder"), context_length=130_000), keys=[KEY])
    notes = [tmp_path / f"{number}.txt" for number in range(3)]
    for note in notes:
        note.write_text(f"{'word ' * 60}\n" * 100)
    reads = [call("Read", file_path=note) for note in notes]
    api.backend.replies = [*reads, "<summary>Three notes were read.</summary>", "Done."]
    async with listening(api.app) as url:
        outcome = await claude(url, tmp_path, "Read the notes.")

    assert outcome["result"] == "Done."
    assert total(api.metrics.expose(), "llmserve_requests_total", outcome="refused") > 0
    assert "Three notes were read." in api.prompt
