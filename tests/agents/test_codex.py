"""Runs the real Codex CLI, set up as the docs say, against a real template and scripted replies."""

import asyncio
import json
import os
import re
import shutil
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tests.agents.serving import listening
from tests.formats.families import FAMILIES, source_of
from tests.formats.reference import Model, Turn
from tests.formats.test_custom_tools import assert_enforced, written
from tests.formats.test_families import model_of

CODEX = Path(__file__).parent / "node_modules/.bin/codex"
PAGE = Path(__file__).parents[2] / "docs/custom-tools.md"
OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none", trace_exporter = "none" }
features.apps = false
features.plugins = false
features.remote_plugin = false
features.daemon_auto_start = false
features.daemon_updates = false
features.unbounded_connection_retries = false
"""
BEFORE, AFTER = 'print("Hello")\n', 'print("Hi <b>\\t</b> é")\n'
PATCH = f"*** Begin Patch\n*** Update File: greet.py\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"


@asynccontextmanager
async def serving(app, bodies):
    """Yields the address of `app` on loopback, and appends each request's body to `bodies`."""

    async def recorded(scope, receive, send):
        async def record():
            message = await receive()
            body.extend(message.get("body", b""))
            return message

        bodies.append(body := bytearray())
        await app(scope, record, send)

    async with listening(recorded) as url:
        yield url.removeprefix("http://")


def set_up(home, address):
    blocks = dict(
        re.findall(r"(?s)```(\w+)\n(.*?)```", PAGE.read_text().replace("my-model", "toy"))
    )
    config, count = re.subn(r"127\.0\.0\.1:\d+", address, blocks["toml"])
    assert count == 1
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/models.json").write_text(blocks["json"])
    (home / ".codex/config.toml").write_text(OFFLINE + config)


async def run_codex(home, folder, prompt):
    path = f"{Path(shutil.which('node')).parent}:{os.defpath}"
    process = await asyncio.create_subprocess_exec(
        *(CODEX, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", prompt),
        cwd=folder,
        env={"HOME": str(home), "PATH": path, "LLMSERVE_API_KEY": "dummy"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        answer, log = await asyncio.wait_for(process.communicate(), 90)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, log.decode()
    return answer.decode(), log.decode()


async def test_codex_edits_a_file_with_a_patch_that_every_family_is_held_to(tmp_path):
    model, bodies = Model(source_of("Qwen3"), context_length=2**17), []
    call = written(model, PATCH, "apply_patch")
    model.api.backend.replies = [call, model.writes(Turn("Done."), None)]
    (folder := tmp_path / "project").mkdir()
    (folder / "greet.py").write_text(BEFORE)

    async with serving(model.api.app, bodies) as address:
        set_up(tmp_path / "home", address)
        answer, log = await run_codex(tmp_path / "home", folder, "Change the greeting.")

    assert ((folder / "greet.py").read_text(), answer.strip()) == (AFTER, "Done."), log
    first, second = model.api.backend.requests
    assert first.grammar == second.grammar
    assert model.api.allows(call)
    assert not model.api.allows(call.replace("Update File", "Change File"))
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in model.api.prompt
    request = json.loads(bodies[-1])
    assert [item["type"] for item in request["input"][-2:]] == [
        "custom_tool_call",
        "custom_tool_call_output",
    ]

    (apply_patch,) = (tool for tool in request["tools"] if tool.get("name") == "apply_patch")
    added = "*** Begin Patch\n*** Add File: a b.md\n+\n+\tx\n*** Delete File: c\n*** End Patch"
    bad = [PATCH.replace("\n+", "\n"), PATCH.replace("*** End Patch\n", ""), PATCH + "\n"]
    for family in FAMILIES:
        await assert_enforced(model_of(family), apply_patch, [PATCH, added], bad)
