"""Trains the retrieval example briefly, serves it, and replaces its catalogue while it runs."""

import csv

from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.retrieval import train
from tests.e2e.harness import Server, eventually, llmserve
from tests.e2e.scoring import assert_are_the_best, score_exhaustively

BASKET = ["7_2_0", "7_2_4", "7_3_1"]


def score_partition(folder, partition):
    """Returns the score of each of the partition's IDs, as the item that follows the basket."""
    with (folder / "catalog.csv").open() as file:
        ids = [row["semantic_id"] for row in csv.DictReader(file) if row["partition"] == partition]
    model = AutoModelForCausalLM.from_pretrained(folder / "weights")
    tokenizer = AutoTokenizer.from_pretrained(folder / "weights")
    return score_exhaustively(model, tokenizer, " ".join(BASKET) + ">", ids)


def test_the_example(tmp_path):
    train.main(tmp_path, steps=200)
    where = ("--name", "shop", "--model-repository", tmp_path / "models")
    files = ("--catalog", tmp_path / "catalog.csv", "--prompt-template", tmp_path / "prompt.jinja")
    llmserve("package", "transformers", tmp_path / "weights", *where, *files)

    with Server(*where[2:]) as server:

        def retrieve(**fields):
            body = {"model": "shop", "features": {"basket": BASKET}, "partition": "north"}
            response = server.http.post("/v1/retrieve", json=body | {"limit": 5} | fields)
            return response.raise_for_status().json()["data"]

        assert [item["item_id"][:5] for item in retrieve()] == ["north"] * 5
        # A beam this wide holds all 96 shelves, so the search cannot miss the best items.
        found = {item["semantic_id"]: item["score"] for item in retrieve(beam_width=128)}
        assert_are_the_best(found, score_partition(tmp_path, "north"), 5)
        assert min(found.values()) > -12  # An untrained model gives an ID about -35.

        (tmp_path / "new.csv").write_text("semantic_id;item_id;partition\n1_1_1;only")
        assert "line 2" in llmserve("package", "catalog", tmp_path / "new.csv", *where, status=1)
        (tmp_path / "new.csv").write_text("semantic_id;item_id;partition\n1_1_1;only;north")
        llmserve("package", "catalog", tmp_path / "new.csv", *where)
        eventually(lambda: [item["item_id"] for item in retrieve()] == ["only"])

    assert "no --catalog" in llmserve("package", "transformers", tmp_path / "weights", *where)
    llmserve("package", "transformers", tmp_path / "weights", *where, *files)
    output = llmserve("package", "catalog", tmp_path / "new.csv", *where)
    assert "keep the catalogue that they have: 3" in output
