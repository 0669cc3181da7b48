"""On TensorRT-LLM, beams are filtered after decoding."""

from concurrent.futures import ThreadPoolExecutor

from tests.e2e.harness import Server, llmserve
from tests.replies import completion_reply, error_reply
from tests.standins import layout


def test_beams_are_filtered_and_widths_take_turns(image, tokenizer, tmp_path):
    (tmp_path / "items.csv").write_text("semantic_id,item_id,partition\n1_2,a,p\n1,b,p\n3,c,q\n")
    engine = layout.write_engine(tmp_path / "engine", max_beam_width=4)
    flags = ("--name", "m", "--tokenizer", tokenizer, "--catalog", tmp_path / "items.csv")
    llmserve("package", "tensorrt-llm", engine, *flags, "--model-repository", tmp_path / "models")

    with Server("--model-repository", tmp_path / "models", env=image) as server:

        def ask(path, **fields):
            return server.http.post(path, json={"model": "m", "prompt": "1_2 3 9 1"} | fields)

        assert ask("/v1/retrieve", partition="p").json()["data"] == [
            {"item_id": "b", "semantic_id": "1", "score": -1},
            {"item_id": "a", "semantic_id": "1_2", "score": -4},
        ]
        assert server.metric("llmserve_retrieval_beams_total", outcome="wasted") == 2
        assert server.metric("llmserve_retrieval_beams_total") == 4

        choices = completion_reply(
            ask("/v1/completions", beam_width=3, n=2, length_penalty=0)
        ).choices
        assert [(c.text, c.score, c.finish_reason) for c in choices] == [
            ("9", -1, "stop"),
            ("3", -2, "stop"),
        ]
        assert "widest beam is 4" in error_reply(ask("/v1/completions", beam_width=5), 400).message
        with ThreadPoolExecutor(12) as pool:
            replies = pool.map(lambda n: ask("/v1/completions", beam_width=2 + n % 3), range(12))
        assert {reply.status_code for reply in replies} == {200}
