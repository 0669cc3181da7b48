import base64
import random

import pytest

from llmserve.errors import UsageError
from llmserve.inference.keys import KeyLimits, digest_of
from llmserve.logs import log
from llmserve.runtime.keys import read_keys
from llmserve.runtime.settings import Settings


def digests(*texts):
    return ["", *(digest_of(text.encode()) for text in texts)]


def keys(tmp_path, content, **settings):
    (tmp_path / "keys").write_bytes(content)
    return read_keys(Settings(models="m", api_key_file=tmp_path / "keys", **settings))


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_of_keys(tmp_path, encoding, byte_order_mark):
    text = byte_order_mark + "# Équipe\r\n\r\n secret#1 \r\nsecret2\tconcurrency=8  # Search\r\n"
    found = keys(tmp_path, text.encode(encoding), api_key="flag", admin_key="a", key_concurrency=2)
    assert [key.digest for key in found] == digests("flag", "secret#1", "secret2", "a")
    assert [key.limits for key in found] == [KeyLimits(concurrency=n) for n in (2, 2, 2, 8, None)]
    assert "secret" not in repr(found)


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"# none\n", "holds no key"),
        (b"a\nsecret1 secret2", "line 2"),
        (b"secret concurrency=0", "line 1"),
        (b"secret1,secret2", "commas"),
        (b"secret\nsecret", "earlier line"),
        (b"secret\xff", "ASCII"),
        (b"secret-admin", "admin key"),
        (b"secret name=secret", "name must not be a key"),
        (b"secret name=a name=b", "name is set twice"),
        *[
            (b"secret " + option, "after the key, expected")
            for option in (b"models=", b"models=a,", b"models=a@2", b'name=a"', b"priority=high")
        ],
    ],
)
def test_a_mistake_is_reported_without_the_key(tmp_path, content, advice):
    with pytest.raises(UsageError, match=advice) as raised:
        keys(tmp_path, content, admin_key="secret-admin")
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("kind", "lines"),
    {
        "a limit": "concurrency=8 concurency=8 rpm=60 tpm:1e6 Tokens-Per-Minute=2M concurrency:8"
        " concurrency --key-concurrency=8 sk-4f1c|concurrency=8",
        "an assignment": "API_KEY=sk-4f1c LLMSERVE_API_KEY= token=sk-4f1c api_key:sk-4f1c",
        "a column's name": "key Key KEYS api_key api-keys ApiKey token admin_keys",
        "a heading": "Search: team-2: [prod] [[keys.eu]] (old) **Search** ==prod== </keys>",
        "a separator": "--- === ... - * { ] // ``` ```text //old /*old*/ 1. 2) --verbose",
        "a missing value": "null None undefined TODO REPLACE_ME sk-... <KEY_1>",
        "a placeholder": "${API_KEY} sk-${SUFFIX} $API_KEY $(cat) %KEY% {{key}} <key> YOUR_API_KEY",
    }.items(),
)
@pytest.mark.parametrize("setting", ["api_key_file", "admin_key_file"])
def test_a_line_that_is_plainly_no_key_is_refused(tmp_path, setting, kind, lines):
    file = tmp_path / "keys"
    for line in lines.split():
        for text in (line, f"  {line}  # Note", f"{line} tokens_per_minute=9"):
            file.write_text(f"sk-9a27\n{text}\n")
            with pytest.raises(UsageError, match=f"line 2: .* this is {kind}") as raised:
                read_keys(Settings(models="m", **{setting: file}))
            assert "sk-" not in str(raised.value).replace(str(file), "")


def test_a_limit_that_is_set_twice_is_refused(tmp_path):
    with pytest.raises(UsageError, match="line 1: a limit is set twice"):
        keys(tmp_path, b"sk-4f1c concurrency=1 concurrency=9")


def test_real_keys_of_any_length_and_alphabet_work(tmp_path):
    generator = random.Random(0)
    real = ["a", "k1", "1234", "secret", "EMPTY", "admin-key", "token-abc123", "team:4f1c", "YQ=="]
    real += ["$2b$12$R9h/cIPz0gi.", "p@ss=w0rd!", "$ecret", "[x9$k}", "//4Af+9z", "-Zx_9", "monkey"]
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.b32encode, base64.b16encode):
        real += [encode(generator.randbytes(size)).decode() for size in [*range(8, 33)] * 20]
    assert [key.digest for key in keys(tmp_path, "\n".join(real).encode())] == digests(*real)


def test_a_plain_word_works_but_may_be_a_heading(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda text, *values: warnings.append(text % values))
    assert [key.digest for key in keys(tmp_path, b"sk-4f1c\nSearch")] == digests(
        "sk-4f1c", "Search"
    )
    [warning] = warnings
    assert "line 2 is a plain word" in warning
    assert "Search" not in warning


def test_a_released_key_that_looks_like_an_option_works_unless_it_is_a_wrapped_line(
    tmp_path, caplog
):
    assert [key.digest for key in keys(tmp_path, b"name=x7Qp\n")] == digests("name=x7Qp")
    assert "works as a key" in caplog.text
    with pytest.raises(UsageError, match="this is an option"):
        keys(tmp_path, b"sk-1\n  models=chat\n")
