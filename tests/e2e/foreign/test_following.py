"""Checks that a frontend follows a remote Triton through loads, unloads and a restart."""

import pytest

from tests.e2e.foreign.conftest import RunningTriton
from tests.e2e.harness import Server, eventually
from tests.replies import chat_reply, error_reply
from tests.standins import layout


@pytest.fixture(scope="module")
def triton(image, tmp_path_factory):
    triton = RunningTriton(tmp_path_factory.mktemp("triton"), image)
    layout.write_vllm(triton.repository / "m", "25.09")
    layout.write_core(triton.repository / "core")
    triton.start()
    yield triton
    triton.stop()


def listed(server):
    return [model["id"] for model in server.http.get("/v1/models").json().get("data", ())]


def test_a_model_that_lacks_something_says_what(triton):
    with Server(*triton.flags) as server:
        assert "needs a tokenizer" in error_reply(server.chat(), 503).message
        assert (
            "needs a context_length" in error_reply(server.http.get("/v1/models/core"), 503).message
        )
        assert "Not serving m: it needs a tokenizer" in server.output
        error_reply(server.http.get("/health/ready"), 503)


@pytest.mark.parametrize(
    ("flags", "reason"), [(4, "restricted"), (2, "keep trying")], ids=["header", "tls"]
)
def test_without_its_credentials_the_log_says_why(triton, flags, reason):
    with Server(*triton.flags[:flags]) as server:
        assert reason in server.output
        assert "cannot be reached" in error_reply(server.chat(), 503).message
        assert server.http.get("/health/live").status_code == 200


def test_models_are_followed_through_loads_and_a_restart(triton, tokenizer, journal):
    def constraint_is_enforced():
        response = server.chat(guided_choice=["yes"])
        return response.is_success and chat_reply(response).choices[0].message.content == "yes"

    with Server(
        "--tokenizer", tokenizer, *triton.flags[2:], env={"TRITON_URL": triton.url}
    ) as server:
        assert constraint_is_enforced()
        layout.write_custom(triton.repository / "new")
        layout.write_custom(triton.repository / "odd", "stream:STRING")
        triton.control("Load", "odd")  # A model that cannot be served stops no other.
        triton.control("Load", "new")
        eventually(lambda: listed(server) == ["m", "new"])
        triton.control("Unload", "new")
        eventually(lambda: listed(server) == ["m"])
        error_reply(server.chat(model="new"), 404)

        triton.stop()
        error_reply(server.chat(), 503)
        error_reply(server.http.get("/health/ready"), 503)
        config = triton.repository / "m/config.pbtxt"
        config.write_text(config.read_text().replace("25.09", "25.11"))
        triton.start()
        eventually(constraint_is_enforced)  # This release takes the constraint under another key.
