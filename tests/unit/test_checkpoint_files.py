"""A checkpoint's chat templates are found wherever transformers finds them."""

import json

import pytest

from llmserve.backends.base import CannotServe
from llmserve.backends.cards import card_from_files
from llmserve.repository.profile import Profile
from tests.standins import layout

TEMPLATE = "{{ messages[0].content }} from elsewhere"


@pytest.fixture
def folder(tmp_path):
    return layout.write_tokenizer(tmp_path / "model", template=None)


def tokenizer_card(folder):
    return card_from_files(Profile(tokenizer=str(folder), context_length=64), "vllm").tokenizer


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_in_the_processors_files(folder, file):
    (folder / file).write_text(json.dumps({"chat_template": TEMPLATE}))
    assert tokenizer_card(folder).chat_template == TEMPLATE


def test_a_template_named_tool_use(folder):
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
    card = tokenizer_card(folder)
    assert (card.chat_template, card.tool_use_template) == ("plain", TEMPLATE)


@pytest.mark.parametrize("file", ["tekken.json", "tiktoken.model"])
def test_a_tokenizer_in_another_format_is_refused_with_the_way_out(folder, file):
    (folder / "tokenizer.json").unlink()
    (folder / file).write_text("{}")
    with pytest.raises(CannotServe, match=r"has the model's tokenizer\.json with --tokenizer"):
        tokenizer_card(folder)
