"""The example, with a short training, and a catalogue replaced under it."""

from examples.retrieval import train
from tests.e2e.harness import Server, eventually, llmserve


def test_the_example(tmp_path):
    train.main(tmp_path, steps=200)
    where = ("--name", "shop", "--model-repository", tmp_path / "models")
    files = ("--catalog", tmp_path / "catalog.csv", "--prompt-template", tmp_path / "prompt.jinja")
    llmserve("package", "transformers", tmp_path / "weights", *where, *files)

    with Server(*where[2:]) as server:

        def retrieve():
            features = {"basket": ["7_2_0", "7_2_4", "7_3_1"]}
            body = {"model": "shop", "features": features, "partition": "north", "limit": 5}
            return server.http.post("/v1/retrieve", json=body).raise_for_status().json()["data"]

        found = retrieve()
        assert [item["item_id"][:5] for item in found] == ["north"] * 5
        assert found[0]["semantic_id"].startswith("7_")  # It has learned to stay in the aisle.

        (tmp_path / "new.csv").write_text("semantic_id;item_id;partition\n1_1_1;only")
        assert "line 2" in llmserve("package", "catalog", tmp_path / "new.csv", *where, status=1)
        (tmp_path / "new.csv").write_text("semantic_id;item_id;partition\n1_1_1;only;north")
        llmserve("package", "catalog", tmp_path / "new.csv", *where)
        eventually(lambda: [item["item_id"] for item in retrieve()] == ["only"])

    assert "no --catalog" in llmserve("package", "transformers", tmp_path / "weights", *where)
    llmserve("package", "transformers", tmp_path / "weights", *where, *files)
    said = llmserve("package", "catalog", tmp_path / "new.csv", *where)
    assert "keep the catalogue that they have: 3" in said
