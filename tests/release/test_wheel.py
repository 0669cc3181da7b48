"""Installs a built wheel in a fresh environment, and runs it away from the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

from tests.e2e.harness import MODEL, Server
from tests.replies import chat_reply

ROOT = Path(__file__).parents[2]


def test_the_base_install_asks_for_an_extra_and_the_cpu_extra_serves(tmp_path):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)

    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    install = ("--python", tmp_path / "env/bin/python", "install", "--no-compile")
    elsewhere = {
        "executable": tmp_path / "env/bin/llmserve",
        "cwd": tmp_path,
        "env": {"LLMSERVE_CACHE_DIR": str(tmp_path / "cache")},
    }

    pip(*install, wheel)
    assert "needs torch: install llmserve's 'cpu' extra" in Server(MODEL, **elsewhere).failure()

    pip(*install, f"{wheel}[cpu]")
    with Server(MODEL, "--served-model-name", "m", **elsewhere) as server:
        assert "Installing Triton" not in server.output  # The first start has cached it.
        reply = chat_reply(
            server.chat("What is the capital of France?", temperature=0, max_tokens=12)
        )
    assert "Paris" in reply.choices[0].message.content
