"""Runs a real kube-apiserver and etcd on loopback, with no nodes and no controllers."""

import contextlib
import secrets
import ssl
import subprocess

import httpx

from tests.deploy.containers import TOOLS
from tests.e2e.harness import eventually, free_port

NAMESPACE = "inference"


@contextlib.contextmanager
def api_server(folder):
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    flags = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        },
        "kube-apiserver": {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # It refuses a loopback address.
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        },
    }
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for name, given in flags.items():
            command = [TOOLS / name, *(f"--{flag}={value}" for flag, value in given.items())]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)

        def connect():
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError, httpx.TransportError):
                client = httpx.Client(
                    base_url=f"https://127.0.0.1:{port}",
                    headers={"authorization": f"Bearer {token}"},
                    verify=ssl.create_default_context(cafile=folder / "apiserver.crt"),
                    timeout=30,
                )
                stack.callback(client.close)
                return client.get("/readyz").is_success and client

        client = eventually(connect, 120)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        for path, metadata in [
            ("namespaces", {"name": NAMESPACE, "labels": labels}),
            (f"namespaces/{NAMESPACE}/serviceaccounts", {"name": "default"}),
        ]:
            client.post(f"/api/v1/{path}", json={"metadata": metadata}).raise_for_status()
        yield client


def dry_run(client, resource):
    version = resource["apiVersion"]
    group = f"/apis/{version}" if "/" in version else f"/api/{version}"
    served = client.get(group).raise_for_status().json()["resources"]
    plural = next(entry["name"] for entry in served if entry["kind"] == resource["kind"])
    options = {"dryRun": "All", "fieldValidation": "Strict"}
    return client.post(f"{group}/namespaces/{NAMESPACE}/{plural}", json=resource, params=options)
