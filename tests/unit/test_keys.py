import pytest

from llmserve.errors import UsageError
from llmserve.inference.admission import KeyLimits
from llmserve.runtime.keys import read_keys
from llmserve.runtime.settings import Settings


def keys(tmp_path, content, **settings):
    (tmp_path / "keys").write_bytes(content)
    return read_keys(Settings(models="m", api_key_file=tmp_path / "keys", **settings))


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_of_keys(tmp_path, encoding, byte_order_mark):
    text = byte_order_mark + "# Équipe\r\n\r\n secret#1 \r\nsecret2\tconcurrency=8  # Search\r\n"
    found = keys(tmp_path, text.encode(encoding), api_key="flag", admin_key="a", key_concurrency=2)
    assert found.api == ["flag", "secret#1", "secret2"]
    assert found.key_limits == [KeyLimits(concurrency=n) for n in (2, 2, 2, 8, None)]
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
    ],
)
def test_a_mistake_is_reported_without_the_key(tmp_path, content, advice):
    with pytest.raises(UsageError, match=advice) as raised:
        keys(tmp_path, content, admin_key="secret-admin")
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")
