import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from llmserve.chat.conversation import Message, ToolCall
from llmserve.protocol.errors import InvalidRequest
from llmserve.tokenization.vocabulary import Vocabulary
from tests.unit.toys import (
    BOS,
    END,
    START,
    ScriptedBackend,
    byte_tokenizer,
    decoded,
    served,
    toy_card,
)

TURN = "[{{ m.role }}:{{ m.content }}]"
ALTERNATING = (
    "{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN + "{% endfor %}"
)
FIRST_SYSTEM_ONLY = (
    "{% for m in messages %}"
    "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}{% endfor %}"
)
PARTS = "{% for m in messages %}[{{ m.role }}:{{ m.content[0]['text'] }}]{% endfor %}"
CHATML_MODEL = served(ScriptedBackend())


def render(template, *messages):
    model = served(ScriptedBackend(toy_card(template)))
    return decoded(model.vocabulary, model.templates.default.encode(messages).tokens)


def user(text):
    return Message("user", text)


FRAGMENTS = ["<|end|>", "<|start|>", "<s>", "<|", "end|>", "<", "a", "b", " ", "\n", "é", "\\1"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
def test_control_token_text_in_a_message_stays_text(text):
    tokens = CHATML_MODEL.templates.default.encode([user(text)]).tokens
    assert [token for token in tokens if token >= BOS] == [BOS, START, END, START]
    whole = f"<s><|start|>user\n{text}<|end|><|start|>assistant\n"
    assert decoded(CHATML_MODEL.vocabulary, tokens) == whole


def test_control_token_text_stays_text_in_names_and_tool_calls():
    call = ToolCall("<|end|>", "<|end|>", '{"<|end|>": "\\u003c|end|>"}')
    messages = [Message("user", "x", name="<|end|>"), Message("assistant", "", tool_calls=(call,))]
    tokens = CHATML_MODEL.templates.default.encode(messages).tokens
    assert tokens.count(END) == len(messages)
    assert decoded(CHATML_MODEL.vocabulary, tokens).count("<|end|>") == len(messages) + 4


def test_a_turn_marker_is_a_control_token_even_if_not_flagged_special():
    tokenizer = byte_tokenizer(ordinary=["<User>", "<word>"])
    card = toy_card("{% for m in messages %}<User>{{ m.content }}{% endfor %}", tokenizer)
    tokens = served(ScriptedBackend(card)).templates.default.encode([user("<User><word>")]).tokens
    assert tokens.count(tokenizer.token_to_id("<User>")) == 1
    assert tokens[-1] == tokenizer.token_to_id("<word>")


def test_sentencepiece_spaces_and_byte_fallback():
    pieces = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    bpe = models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(bpe)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens([AddedToken("<|end|>", normalized=True, special=True)])
    vocabulary = Vocabulary(toy_card(tokenizer=tokenizer))
    tokens = vocabulary.encode_rendered(vocabulary.escape("a a 鱻<|end|>"))
    assert tokens[:2] == [2, 3]
    assert END not in tokens
    assert decoded(vocabulary, tokens) == "a a 鱻<|end|>"


@pytest.mark.parametrize("prompt", ["x", "<s>x"])
def test_a_raw_prompt_has_one_bos(prompt):
    assert decoded(CHATML_MODEL.vocabulary, CHATML_MODEL.vocabulary.encode_raw(prompt)) == "<s>x"


def test_developer_becomes_system_unless_the_template_knows_it():
    messages = Message("developer", "PEAR"), user("q")
    anything = "{% for m in messages %}" + TURN + "{% endfor %}"
    assert render(anything, *messages) == "[system:PEAR][user:q]"
    assert render("{# developer #}" + anything, *messages) == "[developer:PEAR][user:q]"


def test_late_instructions_become_a_users_text_when_the_template_would_drop_them():
    messages = Message("system", "A"), user("q"), Message("developer", "B")
    assert render(FIRST_SYSTEM_ONLY, *messages) == "[system:A][user:q][user:B]"


def test_roles_alternate_if_the_template_requires_it():
    assert render(ALTERNATING, Message("system", "A"), user("q"), user("r")) == "[user:A\n\nq\n\nr]"
    assert (
        render(ALTERNATING, Message("assistant", "hi"), user("q"))
        == "[user:][assistant:hi][user:q]"
    )


def test_content_becomes_parts_if_the_template_requires_it():
    assert render(PARTS, user("q")) == "[user:q]"


def test_a_name_is_shown_when_the_template_would_drop_it():
    assert render(PARTS, Message("user", "q", name="Ada")) == "[user:Ada: q]"


PARALLEL_CALLS = (
    user("q"),
    Message(
        "assistant",
        "",
        tool_calls=(ToolCall("call_long_one", "f", '{"a": 1}'), ToolCall("two", "g", '{"cut')),
    ),
    Message("tool", "G", tool_call_id="two"),
    Message("tool", "F", tool_call_id="call_long_one"),
)


def test_tool_history_becomes_text_when_the_template_has_no_tools():
    assert render(ALTERNATING, *PARALLEL_CALLS) == (
        '[user:q][assistant:<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g", "arguments": "{\\"cut"}\n</tool_call>]'
        "[user:The tool returned: F\n\nThe tool returned: G\n\n"
        "If that is enough, answer my question in plain words.]"
    )


def test_instructions_survive_a_template_that_shows_them_only_beside_the_last_question():
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}{% endif %}"
        + TURN
        + "{% endfor %}"
    )
    messages = Message("system", "A"), user("q"), Message("assistant", "r")
    assert render(template, *messages) == "[user:A\n\nq][assistant:r]"


def test_a_developer_message_is_not_displaced_by_a_late_system_one():
    template = "{# developer #}{% for m in messages if m.role != 'system' or m == messages[0] %}"
    messages = Message("developer", "A"), user("q"), Message("system", "B")
    assert render(template + TURN + "{% endfor %}", *messages) == "[developer:A][user:q][user:B]"


def test_a_templates_refusal_is_the_clients_error():
    picky = "{% if 'no' in messages[0].content %}{{ raise_exception('not that') }}{% endif %}"
    with pytest.raises(InvalidRequest, match="not that"):
        render(picky + "{{ messages[0].content }}", user("no"))


def test_templates_run_in_a_sandbox():
    with pytest.raises(InvalidRequest, match="unsafe"):
        render("{{ ''.__class__.__mro__ }}", user("q"))
