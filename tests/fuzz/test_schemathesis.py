"""No request that can be derived from /openapi.json, valid or not, gets a 5xx."""

import json
import subprocess
from pathlib import Path

from tests.e2e.harness import KEY, SYNTHETIC, Server

SCHEMATHESIS = Path(__file__).parents[2] / ".venv-fuzz/bin/schemathesis"


def test_no_server_error(tmp_path):
    instant = ("--engine-arg", "step_ms=0", "--engine-arg", "text=one two", "--context-length", 256)
    with Server(*SYNTHETIC, *instant) as server:
        document = server.http.get("/openapi.json").json()
        for schema in document["components"]["schemas"].values():
            if "model" in schema.get("properties", ()):  # A random name would get a 404.
                schema["properties"]["model"] = {"const": "m"}
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        options = f"--url {server.url} --seed 1 --checks not_a_server_error --max-examples 40"
        options += " --phases fuzzing --max-redirects 0 --suppress-health-check all --no-color"
        command = [SCHEMATHESIS, "run", "openapi.json", "-H", f"Authorization: Bearer {KEY}"]
        result = subprocess.run(command + options.split(), cwd=tmp_path, capture_output=True)
        assert result.returncode == 0, result.stdout.decode()
        for route in ("chat", "completions", "responses"):
            for outcome in ("success", "refused"):
                assert server.metric("llmserve_requests_total", route=route, outcome=outcome)
        assert "Traceback" not in server.output
