import compileall
import json
import re
import socket
import tarfile

import pytest

from tests.release.upgrade.repository import package_all, write_sources
from tests.release.upgrade.versions import HERE, REPLICA_HOSTS, Version


@pytest.fixture(scope="package")
def released(tmp_path_factory):
    source = tmp_path_factory.mktemp("released")
    with tarfile.open(HERE / "cefabc4.tar.xz") as archive:
        archive.extractall(source, filter="data")
    compileall.compile_dir(source, quiet=1)
    with Version(source) as version:
        yield version


@pytest.fixture(scope="package")
def present():
    with Version(HERE.parents[2]) as version:
        yield version


@pytest.fixture(scope="package")
def release(released):
    """What the released code says of its own commands, settings and errors."""
    description = json.loads(released.python(HERE / "describe_release.py"))
    assert description["file"].startswith(str(released.source))
    return description


@pytest.fixture(scope="package")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_sources(folder)
    return folder


@pytest.fixture(scope="package")
def folder(released, sources, tmp_path_factory):
    """A deployment's folder, with a repository called `models` that the release has packaged."""
    folder = tmp_path_factory.mktemp("deployment")
    package_all(released, sources, folder / "models")
    return folder


@pytest.fixture(scope="package")
def replicas(released, present, folder):
    """Each version's `llmserve triton` on its default ports. They may still be loading."""

    def start(version, host):
        command = ("triton", "--host", host, "--model-control-mode", "explicit")
        env = {"TRITON_MODEL_REPOSITORY": folder / "models", "LLMSERVE_LOAD_MODEL": "*"}
        return version.server(f"http://{host}:8002", *command, env=env)

    with (
        start(released, REPLICA_HOSTS["released"]) as old,
        start(present, REPLICA_HOSTS["present"]) as new,
    ):
        yield old, new


@pytest.fixture(scope="package", autouse=True)
def _start_replicas_early(request):
    """The replicas load their models while the tests that need no server run."""
    here = (test for test in request.session.items if test.path.parent == HERE)
    if any("replicas" in test.fixturenames for test in here):
        request.getfixturevalue("replicas")


@pytest.fixture(scope="package")
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture(scope="package")
def accepts(taken_port):
    """Tells whether a server accepts its settings, without starting it.

    A server checks its settings and then listens. Given the taken port, it names that port only
    if its settings were valid.
    """

    def accepts(version, *arguments, env=None):
        status, output = version.attempt(*arguments, env=env)
        print(version.source, arguments, env, output)
        assert status in (1, 2), output
        return bool(re.search(rf"\b{taken_port}\b", output))

    return accepts
