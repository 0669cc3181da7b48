"""Embeds text with models in sentence-transformers' layout."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModel

from llmserve.protocol.delta import Prefill
from llmserve.protocol.tasks import Embed
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.pooling import PoolingEngine, attention_mask, padded
from llmserve.worker.spec import LoadError

# Each function pools one text's token vectors. A mode has a newer and an older name.
_POOLING: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **dict.fromkeys(["mean", "mean_tokens"], lambda vectors: vectors.mean(0)),
    **dict.fromkeys(["max", "max_tokens"], lambda vectors: vectors.amax(0)),
    **dict.fromkeys(["cls", "cls_token"], lambda vectors: vectors[0]),
    "lasttoken": lambda vectors: vectors[-1],
}


class EmbeddingEngine(PoolingEngine[Embed]):
    def __init__(self, options: Options) -> None:
        self._pool, self._normalised = _read_modules(options)
        settings = options.read_json("sentence_bert_config.json")
        if settings.get("do_lower_case"):
            raise LoadError("the transformers engine cannot honour this model's 'do_lower_case'")
        self._model = options.load_model(AutoModel)
        size = self._model.config.get_text_config().hidden_size
        length = settings.get("max_seq_length")
        self.card = options.card_for(self._model, length, embedding_size=size)
        super().__init__(options.max_num_seqs, options.max_num_batched_tokens)

    @torch.inference_mode()
    def _forward(self, tasks: list[Embed]) -> list[Prefill]:
        prompts = [task.prompt for task in tasks]
        output = self._model(input_ids=padded(prompts), attention_mask=attention_mask(prompts))
        results = []
        for prompt, vectors in zip(prompts, output.last_hidden_state, strict=True):
            vector = self._pool(vectors[: len(prompt)].float())
            if self._normalised:
                vector = torch.nn.functional.normalize(vector, dim=0)
            results.append(Prefill(len(prompt), embedding=vector.numpy().astype("<f4").tobytes()))
        return results


def _read_modules(options: Options) -> tuple[Callable[[torch.Tensor], torch.Tensor], bool]:
    modules = {step["type"].rpartition(".")[2]: step for step in options.read_json("modules.json")}
    if modules.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
        raise LoadError(f"the transformers engine cannot run this pipeline: {', '.join(modules)}")
    config: dict[str, Any] = options.read_json(f"{modules['Pooling']['path']}/config.json")
    modes = [
        value if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in config.items()
        if key.startswith("pooling_mode") and value
    ]
    if len(modes) != 1 or str(modes[0]) not in _POOLING:
        raise LoadError(f"the transformers engine cannot pool by {modes}")
    return _POOLING[modes[0]], "Normalize" in modules
