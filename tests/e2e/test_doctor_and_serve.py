"""Holds `doctor` to what real Triton does with a text model's files."""

from tests.e2e.harness import MODEL, Server, llmserve, write_model
from tests.replies import chat_reply, error_reply


def write(folder, line, **arguments):
    write_model(folder, {"model": MODEL, "step_ms": 1} | arguments, "synthetic")
    with (folder / "config.pbtxt").open("a") as config:
        config.write(line)


def test_what_doctor_passes_loads_and_what_it_refuses_does_not(tmp_path):
    harmless = "max_batch_size: 0 dynamic_batching { max_queue_delay_microseconds: 100 }"
    write(tmp_path / "m", harmless, disable_log_requests=True)
    llmserve("doctor", "--model-repository", tmp_path)

    write(tmp_path / "batched", "max_batch_size: 8")
    message = "batched: remove max_batch_size from config.pbtxt"
    assert message in llmserve("doctor", "--model-repository", tmp_path, status=1)
    with Server("--model-repository", tmp_path) as server:
        chat_reply(server.chat(max_tokens=2))
        error_reply(server.chat(model="batched"), 503)
        assert f"Not serving {message}" in server.output
