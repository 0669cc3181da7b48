"""Tests reading a catalogue's file, and indexing it."""

import csv
import io
import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers import Tokenizer, models, normalizers

from llmserve.errors import RepositoryError
from llmserve.retrieval import bulk_encoding
from llmserve.retrieval.catalogue_file import Rows, read_catalogue
from llmserve.retrieval.item_index import ItemIndex
from llmserve.tokenization.vocabulary import Vocabulary
from tests.unit.toys import END, byte_tokenizer, toy_card

EXPECTED = Rows(["007_1", "2"], ["0042", "17"], ["café", "café"])
CLEAN = "semantic_id,item_id,partition\n007_1,0042,café\n2,17,café\n"
JSON_LINES = (
    '{"Semantic_ID":"007_1","item_id":"0042","partition":"café"}\n\n'
    '{"partition":"café","item_id":17,"semantic_id":2,"price":1.5}'
)
VOCABULARY = Vocabulary(toy_card())
IDS = st.text("abEN_é1", min_size=1, max_size=4)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalogue") / "items"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_catalogue(path)

    return read


def as_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nStock\n\n Partition ;Note;Item ID;SEMANTIC-ID;\n"
        "café;x; 0042 ;007_1;\n;;;\ncafé;;17;2",
        CLEAN.replace("\n2,", "\nsemantic_id,item_id,partition\n2,"),
        CLEAN.replace("\n2,17,café", "\n\ufeffItem_ID,Partition,Semantic_ID\n17,café,2"),
        JSON_LINES,
        as_parquet(semantic_id=["007_1", "2"], Item_Id=["0042", "17"], partition=["café"] * 2),
    ],
    ids=["excel", "unicode-text", "untidy", "joined", "reordered", "json-lines", "parquet"],
)
def test_every_way_of_saving_it_gives_the_same_rows(read, content):
    assert read(content) == read(CLEAN) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "bom"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")],
)
@pytest.mark.parametrize(
    "text",
    [CLEAN, JSON_LINES, "商品\n" + CLEAN, "\0\0\0\0\n" + CLEAN, "a\0b\0\n" + CLEAN],
    ids=["csv", "json-lines", "title", "leading-nuls", "title-like-utf-16"],
)
def test_only_the_bom_decides_the_encoding(read, text, encoding, bom):
    assert read((bom + text).encode(encoding)) == EXPECTED


def test_a_byte_that_is_not_utf_8_is_harmless_in_an_unused_column(read):
    content = b"semantic_id,item_id,name\n1,2,caf\xe9\n"
    assert read(content) == Rows(["1"], ["2"], [""])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: expected a header"),
        ("semantic_id,item_id\n", "no items"),
        ("semantic_id,item_id,Item ID\n1,2,3", "item_id is given twice"),
        (CLEAN + "3,,café", "line 4: it has no item_id"),
        (CLEAN + "3,4,", "line 4: some rows have a partition"),
        (CLEAN + "3,4", "line 4: it has 2 cells"),
        (CLEAN + "3,4,5,café", "line 4: it has 4 cells"),
        (CLEAN + '3,"4,café', "line 4"),
        (CLEAN + "3,4.01E+12,café", "line 4: .* spreadsheet"),
        (CLEAN + "3,1e+05,café", "line 4: .* spreadsheet"),
        (CLEAN + '3,"a,north\n4,b",south', "line 5: .* check its quotes"),
        (CLEAN + "3,4,café\u200b", "line 4: .* invisible"),
        (CLEAN + '3,"4,café\n5,6,café\n7,8,café', "line 4: .* check its quotes"),
        ('a\tb\tsemantic_id\titem_id\tc\n"Big\t12"\t1\t2\t3', "line 2: .* check its quotes"),
        ('{"semantic_id": 1, "item_id": NaN}', "line 1: it has no item_id"),
        ('{"semantic_id": 1, "item_id": Infinity}', "line 1: inf is neither"),
        ('{"semantic_id": 1, "item_id": "\\ud83d"}', "line 1: it is not UTF-8"),
        ('{"semantic_id": 1, "item_id": 1}\n[NaN]', "line 2: expected one JSON object"),
        (CLEAN.encode("cp1252"), "line 2: it is not UTF-8"),
        ('{"semantic_id": 1, "item_id": 1.0}', "line 1: 1.0 is neither"),
        ('{"semantic_id": 1, "item_id": 1}\n{"sem', "line 2"),
        (as_parquet(semantic_id=["1", None], item_id=[1, 2]), "row 2: it has no semantic_id"),
        (as_parquet(semantic_id=["1"], item_id=[1])[:-9], "items: "),
        (b"PK\3\4", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_error_says_where_it_is(read, content, message):
    with pytest.raises(RepositoryError, match=message):
        read(content)


def table(delimiter, position, ids, notes):
    rows = [["semantic_id", "item_id"], *([text, f"item{n}"] for n, text in enumerate(ids))]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(position, note)
    return "".join(delimiter.join(row) + "\r\n" for row in rows)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("ids", ["1_1,1_2,2_1,2_2", "1 1,1 2,2 1,2 2", "a,b,c,d", "1,1_2,a3,<4>"])
@pytest.mark.parametrize("notes", ['"Big hat,x,12",y', 'x,"Big hat,12",y', '",x,y,"'])
def test_stray_quotes_never_swallow_rows(read, delimiter, position, ids, notes):
    with pytest.raises(RepositoryError, match=r"line [23] to line [45]: .* check its quotes"):
        read(table(delimiter, position, ids.split(","), notes.split(",")))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "note",
    ['12" hat', '"A\nB"', '"Hat\n\nred, wool, 12"""', '"Sizes:\nS,M,L"', '"Soft\n1,000 threads"'],
)
def test_a_cell_may_have_quotes_and_several_lines(read, delimiter, position, note):
    content = table(delimiter, position, ["1_1", "1_2", "2_1"], [note, "x", note])
    assert read(content).item_ids == ["item0", "item1", "item2"]


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e999", "[NaN]", '"\\ud83d"', "9" * 30])
def test_whatever_python_writes_is_harmless_in_an_unused_column(read, value):
    assert read(JSON_LINES.replace("1.5", value)) == EXPECTED


def test_nan_is_a_missing_partition(read):
    lines = '{"semantic_id": 1, "item_id": 2, "partition": NaN}'
    columns = as_parquet(semantic_id=[1], item_id=[2], partition=[float("nan")])
    assert read(lines) == read(columns) == Rows(["1"], ["2"], [""])


@given(
    st.lists(st.text('a0,;"\t| ', min_size=1).map("<{}>".format), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_item_id_survives(read, item_ids, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [["item_id", "semantic_id"], *([i, "1"] for i in item_ids)]
    )
    lines = "\n".join(json.dumps({"item_id": item, "semantic_id": "1"}) for item in item_ids)
    assert read(text.getvalue()).item_ids == read(lines).item_ids == item_ids


@given(st.lists(st.tuples(IDS, st.sampled_from("pq")), min_size=1))
def test_the_trie_holds_exactly_each_partitions_items(rows):
    ids, partitions = zip(*rows, strict=True)
    index = ItemIndex(VOCABULARY, ids, list(map(str, range(len(rows)))), partitions)

    def walk(partition, tokens):
        assert index.items(partition, [*tokens, 0]) == []
        for token in index.next_tokens(partition, tokens):
            if token == END:
                for item in index.items(partition, tokens):
                    assert VOCABULARY.encode_batch([item.semantic_id]) == [tokens]
                    yield int(item.item_id), (item.semantic_id, partition)
            else:
                yield from walk(partition, [*tokens, token])

    found = [row for partition in set(partitions) for row in walk(partition, [])]
    assert sorted(found) == list(enumerate(rows))


@pytest.mark.parametrize("has_prefix", [False, True])
def test_encoding_in_bulk_gives_the_tokenizers_ids(monkeypatch, has_prefix):
    monkeypatch.setattr(bulk_encoding, "_SAMPLE_SIZE", 2)
    tokenizer = byte_tokenizer(ordinary=["<a_1>"])
    if has_prefix:  # As SentencePiece adds, which makes a piece differ from the same text in place.
        tokenizer.normalizer = normalizers.Prepend(" ")
    vocabulary = Vocabulary(toy_card(tokenizer=tokenizer))

    @given(st.lists(IDS))
    def check(texts):
        texts = ["1_ab", *texts, "<a_1>é<a_1>"]
        expected = [t for ids in vocabulary.encode_batch(texts) for t in (*ids, bulk_encoding.END)]
        assert bulk_encoding.encode_many(vocabulary, texts).tolist() == expected

    check()


@pytest.mark.parametrize("vocabulary", [{"1": 0, "<unk>": 1}, {"1": 0}])
def test_ids_that_the_tokenizer_cannot_tell_apart_are_refused(vocabulary):
    card = toy_card(tokenizer=Tokenizer(models.WordLevel(vocabulary, "<unk>")))
    card.tokenizer.special_tokens["unk_token"] = "<unk>"
    with pytest.raises(ValueError, match="cannot encode"):
        ItemIndex(Vocabulary(card), ["1", "300", "999"], ["a", "b", "c"], [""] * 3)
