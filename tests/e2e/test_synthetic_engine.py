import asyncio
import json

from llmserve.protocol.tasks import Generate
from llmserve.worker.engines.synthetic import Options, SyntheticEngine
from tests.compatibility import untrue_cells
from tests.e2e.harness import MODEL, SYNTHETIC, Server
from tests.replies import chat_reply, error_reply


def test_the_compatibility_table_is_true():
    with Server(*SYNTHETIC, "--engine-arg", "step_ms=0") as server:
        assert untrue_cells(server, "synthetic", embedder="m") == []


async def test_waiting_sequences_start_by_priority_and_stop_no_running_one():
    engine = SyntheticEngine(Options(model=MODEL, served_model_name=["m"], max_num_seqs=1))
    steps = asyncio.Queue()

    def start(priority):
        return engine.start(
            Generate([1], 2, priority=priority), lambda _: steps.put_nowait(priority)
        )

    start(9)
    assert await steps.get() == 9
    start(5), start(1), start(0)()
    assert [await steps.get() for _ in range(5)] == [9, 1, 1, 5, 5]
    engine.close()


def test_a_replayed_text_is_parsed_and_verified_under_the_operators_settings():
    text = '{"name": "f", "parameters": {"a": 1}}'
    flags = ("--tool-call-parser", "llama3", "--no-schema-in-prompt", "--ignore-unknown-fields")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"required": ["a"]}}}]
    with Server(*SYNTHETIC, "--engine-arg", f"text={json.dumps(text)}", *flags) as server:
        (call,) = chat_reply(server.chat(tools=tools, unheard_of=1)).choices[0].message.tool_calls
        assert call.function.arguments == '{"a": 1}'
        plain = chat_reply(server.chat()).usage
        assert chat_reply(server.chat(guided_json={"required": ["name"]})).usage == plain
        error_reply(server.chat(guided_json={"type": "array"}), 422)
