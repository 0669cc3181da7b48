"""Runs tiny random classifiers, whose positions and padding differ from BERT's, in this process."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from llmserve.protocol.delta import last_delta
from llmserve.protocol.tasks import Score
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.scoring import ScoringEngine
from tests.unit.toys import byte_tokenizer

TINY = {"vocab_size": 261, "hidden_size": 8, "num_hidden_layers": 1, "initializer_range": 1.0}


@pytest.mark.parametrize(
    ("kind", "fields", "context"),
    [
        ("roberta", {"num_attention_heads": 2}, 30),  # Its positions start at 2.
        ("gpt2", {"n_head": 2, "pad_token_id": 260}, 32),  # It looks for the padding token.
        ("gpt2", {"n_head": 2}, 32),  # It has no padding token.
        ("fnet", {}, 32),  # It has no attention mask.
    ],
)
async def test_a_batch_changes_no_score(tmp_path, kind, fields, context):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, max_position_embeddings=32, **TINY, **fields)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).save_pretrained(tmp_path)
    engine = ScoringEngine(Options(model=str(tmp_path), served_model_name=["m"]))
    assert engine.card.context_length == context
    prompts = [list(range(10, 10 + length)) for length in (3, context)]
    tasks = [Score(prompt, bytes(len(prompt))) for prompt in prompts]
    deltas = await asyncio.gather(*(last_delta(engine.start, task) for task in tasks))
    engine.close()
    for prompt, delta in zip(prompts, deltas, strict=True):
        expected = model(torch.tensor([prompt])).logits[0].detach()
        np.testing.assert_allclose(np.frombuffer(delta.prefill.logits, "<f4"), expected, atol=1e-4)
