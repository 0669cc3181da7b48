"""Checks what `llmserve triton` makes of its certificates before it starts a Triton."""

import pytest

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.loader import Replica
from llmserve.errors import UsageError
from llmserve.runtime.layers import load_settings
from llmserve.runtime.settings import ReplicaSettings, Settings
from llmserve.triton.errors import TritonRefused, TritonUnavailable
from llmserve.triton.security import ServerTls
from tests.certificates import write_certificate


@pytest.mark.parametrize(
    ("names", "expected"),
    [("DNS:*.example.com", "replica.example.com"), ("IP:127.0.0.1", "127.0.0.1")],
)
def test_the_supervisor_calls_triton_by_a_name_in_its_certificate(tmp_path, names, expected):
    own = write_certificate(tmp_path, "own", f"subjectAltName={names}")
    assert ServerTls.stage(tmp_path, *own, None).name == expected


def test_files_that_would_lock_the_supervisor_out_are_refused_by_flag(tmp_path):
    ca, other = write_certificate(tmp_path, "ca"), write_certificate(tmp_path, "other")
    own = write_certificate(tmp_path, "own", signed_by=ca)
    server_only = write_certificate(tmp_path, "only", "extendedKeyUsage=serverAuth", signed_by=ca)
    for files, flag in [
        ((own.file, other.key, None), "--grpc-tls-key"),
        ((*own, other.file), "--grpc-client-ca"),
        ((*server_only, ca.file), "--grpc-client-ca"),
    ]:
        with pytest.raises(UsageError, match=flag):
            ServerTls.stage(tmp_path, *files)


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (ReplicaSettings, {"triton_api_key": ""}, "--triton-api-key"),
        (ReplicaSettings, {"grpc_client_ca": __file__}, "need --grpc-tls-cert"),
        (Settings, {"triton_api_key": "k"}, "only with --triton-url"),
    ],
)
def test_a_setting_that_would_protect_nothing_is_refused(kind, flags, message):
    with pytest.raises(UsageError, match=message):
        load_settings(kind, flags | {"model_repository": "."}, {}, None)


async def test_a_refusal_is_logged_once_although_the_replica_was_down_at_first(monkeypatch):
    errors, logged = [TritonUnavailable("down"), TritonRefused("key"), TritonRefused("key")], []

    class Triton:
        async def index(self):
            raise errors.pop(0)

    monkeypatch.setattr("llmserve.logs.log.warning", lambda *parts: logged.append(str(parts[-1])))
    watcher = ReplicaWatcher(Replica("replica", Triton(), None), None, None)
    while errors:
        await watcher.refresh()
    assert logged == ["down", "key"]
