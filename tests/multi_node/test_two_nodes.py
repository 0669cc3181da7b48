"""Runs one model on real vLLM as two nodes on this machine: a leader, and `llmserve headless`.

torch.distributed's store listens on every interface, so docs/deployment.md runs this in a network
namespace of its own.
"""

import pytest
import transformers

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.engine.test_native_formats import GRANITE
from tests.e2e.harness import KEY, Server, alive, eventually, free_port, llmserve, write_model
from tests.replies import chat_reply

ENVIRONMENT = VLLM_ENVIRONMENT | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
QUESTION = "What is the capital of France?"


class Headless(Server):
    command = ("headless", "--node-rank", "1", "--master-addr", "127.0.0.1")

    def __enter__(self):
        return self


@pytest.fixture
def where(pytestconfig, tmp_path):
    arguments = {"model": GRANITE, "dtype": "float32", "enforce_eager": True, "max_model_len": 512}
    arguments |= {"nnodes": 2, "tensor_parallel_size": 2, "master_port": free_port()}
    write_model(tmp_path / "m", arguments, "vllm", pytestconfig.getoption("engine_python"))
    return "--model-repository", tmp_path


def answer(server):
    reply = server.chat(QUESTION, temperature=0, max_tokens=16)
    return reply.is_success and chat_reply(reply).choices[0].message.content


def answer_of_transformers():
    generate = transformers.pipeline("text-generation", GRANITE, dtype="float32")
    (result,) = generate(
        [{"role": "user", "content": QUESTION}], max_new_tokens=16, do_sample=False
    )
    return result["generated_text"][-1]["content"]


def test_two_nodes_answer_as_one_and_form_again_after_the_leader_crashes(where):
    expected = answer_of_transformers()
    with Headless(*where, env=ENVIRONMENT) as node, Server(*where, env=ENVIRONMENT) as leader:
        assert answer(leader) == expected
        print(llmserve("check", "--url", leader.url, "--api-key", KEY))

        processes = node.descendants()
        leader.part_of("m", "llmserve.worker").kill()
        assert node.process.wait(60) == 1
        assert node.output.splitlines()[-1] == "error: the leader's engine has stopped"
        eventually(lambda: not alive(processes))

        with Headless(*where, env=ENVIRONMENT) as successor:
            assert eventually(lambda: leader.is_ready() and answer(leader), 600) == expected
            processes = successor.descendants()
            successor.process.terminate()
            assert successor.process.wait(30) == 0
            eventually(lambda: not alive(processes))
