"""Trains a tiny decoder to continue made-up shopping baskets, and writes its catalogue.

An item's semantic ID is `aisle_shelf_slot`. Shoppers mostly stay on a shelf, or move to the next.
"""

import csv
import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

AISLES, SHELVES, SLOTS = 12, 8, 10
RETAILERS = ("north", "south", "corner")
STEPS, BATCH = 500, 48
TEMPLATE = '{{ basket | join(" ") }}>'

Place = tuple[int, int, int]


def format_id(place: Place) -> str:
    return "_".join(map(str, place))


def basket(rng: random.Random, length: int) -> list[Place]:
    aisle, shelf, places = rng.randrange(AISLES), rng.randrange(SHELVES), []
    for _ in range(length):
        if rng.random() < 0.05:
            aisle = rng.randrange(AISLES)
        shelf = (shelf + (rng.random() < 0.3)) % SHELVES
        places.append((aisle, shelf, min(rng.randrange(SLOTS), rng.randrange(SLOTS))))
    return places


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Returns a tokenizer with a token for every byte and for each number from 10 to 99."""
    merges = [(str(tens), str(ones)) for tens in range(1, 10) for ones in range(10)]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def train(tokenizer: PreTrainedTokenizerFast, steps: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model, rng = LlamaForCausalLM(config), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(1, steps + 1):
        length = rng.randint(2, 6)
        baskets = [list(map(format_id, basket(rng, length))) for _ in range(BATCH)]
        texts = [f"{' '.join(before)}>{last}<end>" for *before, last in baskets]
        tokens = torch.tensor(tokenizer(texts)["input_ids"])
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.2f}", file=sys.stderr)
    return model


def write_catalogue(path: Path) -> None:
    """Each retailer stocks about a third of the items."""
    rng = random.Random(1)
    places = [(a, b, c) for a in range(AISLES) for b in range(SHELVES) for c in range(SLOTS)]
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["semantic_id", "item_id", "partition"])
        for retailer in RETAILERS:
            for place in rng.sample(places, len(places) // 3):
                rows.writerow([format_id(place), f"{retailer}-{places.index(place):04}", retailer])


def main(folder: Path, steps: int = STEPS) -> None:
    tokenizer = make_tokenizer()
    train(tokenizer, steps).save_pretrained(folder / "weights")
    tokenizer.save_pretrained(folder / "weights")
    write_catalogue(folder / "catalog.csv")
    (folder / "prompt.jinja").write_text(TEMPLATE)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
