"""Compares converted tokenizers with vLLM's own, on Mistral's real Tekken and a Kimi stand-in."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.standins import layout


@pytest.fixture(scope="module")
def found(pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    (folder / "mistral").mkdir()
    kimi = layout.write_tiktoken(folder / "kimi", [b"th", b"the"])
    python = pytestconfig.getoption("engine_python")
    run = subprocess.run(
        [python, "-m", "tests.vllm.convert_tokenizers", folder / "mistral", kimi],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_MODULES_CACHE": str(folder / "modules")},
    )
    return json.loads(run.stdout.splitlines()[-1])


def test_tekken_keeps_its_ids(found):
    assert (found["tekken"]["class"], found["tekken"]["differing"]) == ("MistralTokenizer", [])


def test_mistrals_template_is_the_checkpoints_or_renders_as_vllm_does(found):
    ours, theirs = found["tekken"]["prompts"]
    assert ours == theirs
    assert found["tekken"]["template"] == "its own"


def test_a_grammar_allows_the_same_tokens_with_vllms_tekken(found):
    assert found["tekken"]["accepted"]
    assert found["tekken"]["same masks"]


def test_vllm_is_given_a_tiktoken_tokenizer_in_a_form_that_llguidance_reads(found):
    for original, given in (found["tiktoken"]["ids"], found["tiktoken"]["end tokens"]):
        assert given == original
    assert found["tiktoken"]["template"] == layout.TEMPLATE
