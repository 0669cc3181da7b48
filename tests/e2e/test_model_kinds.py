"""Checks that every command refuses a model of the wrong kind with the same sentence."""

import pytest

from llmserve.doctor.model_kind import kind_error
from tests.e2e.harness import MODEL, Server, llmserve, write_model


def test_package_doctor_and_serve_say_the_same(tmp_path):
    source = "openai/whisper-tiny"
    sentence = kind_error("transformers", {"model": source})
    assert sentence.startswith(f"{source} is an encoder-decoder model")
    package = ["package", "vllm", source, "--name", "m", "--model-repository", tmp_path]
    assert llmserve(*package, status=1) == f"error: {sentence}\n"
    assert Server(source).failure() == f"error: {sentence}"
    write_model(tmp_path / "m", {"model": source}, "transformers")
    assert sentence in llmserve("doctor", "--model-repository", tmp_path, status=1)
    assert Server("--model-repository", tmp_path).failure().endswith(sentence)


def test_tensorrt_llm_refuses_a_reranker():
    error = kind_error("tensorrt-llm", {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"})
    assert error.endswith("use the vllm or transformers engine")


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("google-t5/t5-small", "an encoder-decoder model"),
        ("facebook/wav2vec2-base-960h", "a speech recognition model"),
        ("facebook/detr-resnet-50", "an object detector"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", None),
        ("google-bert/bert-base-uncased", "a masked language model"),
        ("sentence-transformers/all-mpnet-base-v2", None),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", None),
        (MODEL, None),
    ],
)
def test_real_checkpoints_are_told_apart(source, kind):
    error = kind_error("transformers", {"model": source})
    assert kind in error if kind else error is None
