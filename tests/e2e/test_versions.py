"""Tests the versions of text models, on a Triton that llmserve starts."""

import json
import shutil

from huggingface_hub import snapshot_download

from tests.e2e.harness import (
    KEY,
    MODEL,
    Replica,
    Server,
    eventually,
    free_port,
    llmserve,
    write_model,
)
from tests.replies import chat_reply, error_reply


def write_versions(folder, policy):
    write_model(folder, {"model": MODEL, "text": "one", "step_ms": 0}, "synthetic")
    shutil.copytree(folder / "1", folder / "2")
    (folder / "2/model.json").write_text(json.dumps({"model": MODEL, "text": "two", "step_ms": 0}))
    with (folder / "config.pbtxt").open("a") as config:
        config.write(policy)


def reply_text(server, model):
    response = server.chat(model=model)
    return (
        chat_reply(response).choices[0].message.content
        if response.is_success
        else response.status_code
    )


def test_policies_and_pins(tmp_path):
    write_versions(tmp_path / "all", "version_policy { all {} }")
    write_versions(tmp_path / "latest", "version_policy { latest { num_versions: 1 } }")
    write_versions(tmp_path / "specific", "version_policy { specific { versions: 1 } }")
    files = snapshot_download(MODEL, allow_patterns=["*.json"])
    own = shutil.copytree(files, tmp_path / "all/2/own", ignore=shutil.ignore_patterns("*.saf*"))
    (own / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    (tmp_path / "all/2/model.json").write_text(json.dumps({"model": "own", "text": "two"}))

    with Server("--model-repository", tmp_path) as server:

        def models(*arguments, status=0):
            return llmserve(
                "models", *arguments, "--url", server.url, "--api-key", KEY, status=status
            )

        def replies(name):
            return [reply_text(server, name + pin) for pin in ("", "@1", "@2")]

        assert replies("all") == ["two", "one", "two"]
        assert replies("latest") == ["two", 404, "two"]
        assert replies("specific") == ["one", "one", 404]
        prompts = [chat_reply(server.chat(model=f"all@{v}")).usage.prompt_tokens for v in (1, 2)]
        assert prompts == [31, 1]

        models("load", "specific", "--version", 2)
        assert replies("specific") == ["one", "one", "two"]
        assert "has the traffic" in models("unload", "specific", "--version", 1, status=1)
        models("unload", "specific", "--version", 2)
        assert replies("specific") == ["one", "one", 404]

        assert "one replica" in models(
            "promote", "all", "--version", 1, "--strategy", "rolling", status=1
        )
        models("promote", "all", "--version", 1, "--step-seconds", 0)
        assert replies("all") == ["one", "one", "two"]
        assert "no version 9" in models("promote", "all", "--version", 9, status=1)
        assert "no earlier version" in models("rollback", "latest", status=1)


def test_a_replica_without_model_control_loads_the_promoted_version(tmp_path):
    write_versions(tmp_path / "m", "")
    (tmp_path / "m.rollout.json").write_text('{"format": 1, "live": 1}')
    port = free_port()
    with (
        Replica("--model-repository", tmp_path, "--grpc-port", port) as replica,
        Server("--triton-url", f"127.0.0.1:{port}") as server,
    ):
        assert reply_text(server, "m") == "one"
        assert (
            "--model-repository"
            in error_reply(server.http.post("/admin/models/m/promote"), 409).message
        )
        assert "explicit" in error_reply(server.http.post("/admin/models/m/unload"), 409).message

        replica.find("triton_python_backend_stub").kill()  # Only a new Triton can replace it.
        eventually(lambda: server.chat().status_code == 503)
        eventually(lambda: server.chat().is_success, 60)
        assert reply_text(server, "m") == "one"
