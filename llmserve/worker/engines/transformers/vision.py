"""Runs image models without batching, since continuous batching takes only token ids."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from llmserve.protocol.delta import Cancel, Delta, Emit, Prefill, refused
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Generate, Image
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.worker.engines.base import start_generator
from llmserve.worker.engines.transformers.options import Options
from llmserve.worker.engines.transformers.sampler import Sampler, score_prompt
from llmserve.worker.images import decode, fitted

ARCHITECTURES = ("idefics3",)  # SmolVLM has this architecture.

_Result = TypeVar("_Result")


class VisionEngine:
    healthy = True

    def __init__(self, options: Options) -> None:
        self._options = options
        self._model = options.load_model(AutoModelForImageTextToText)
        self._processor = AutoProcessor.from_pretrained(
            options.model, revision=options.revision, **options.mm_processor_kwargs
        )
        self.card = options.card_for(self._model, takes_images=True)
        self._vocabulary = Vocabulary(self.card)
        self._slots = asyncio.Semaphore(options.max_num_seqs)
        self._thread = ThreadPoolExecutor(1)

    def start(self, task: Generate, emit: Emit) -> Cancel:
        return start_generator(self._deltas(task), emit)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _deltas(self, task: Generate) -> AsyncGenerator[Delta]:
        async with self._slots:
            try:
                prompt, pixels = await self._in_thread(self._expand, task)
                task = fitted(task, len(prompt), self.card.context_length)
            except InvalidRequest as error:
                yield refused(error, "messages")
                return
            if task.prompt_logprobs:
                prefill = await self._in_thread(score_prompt, self._model, prompt, task.logprobs)
            else:
                prefill = Prefill(len(prompt))
            prefill.cached_tokens = 0  # This engine has no prefix cache.
            yield Delta([], prefill=prefill)

            sampler = await asyncio.to_thread(Sampler, task, self._vocabulary)
            delta, cache = await self._in_thread(self._step, sampler, prompt, pixels)
            yield delta
            while not delta.is_last:
                delta, cache = await self._in_thread(self._step, sampler, delta.tokens, cache)
                yield delta

    async def _in_thread(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _expand(self, task: Generate) -> tuple[list[int], dict[str, torch.Tensor]]:
        """Returns the prompt with each image's placeholder expanded, and the pixels."""
        if not task.images:
            return task.prompt, {}
        placeholder = self._model.config.image_token_id
        if task.prompt.count(placeholder) != len(task.images):
            raise InvalidRequest("The model's chat template has no place for one of these images.")
        processed = [self._process(image, number) for number, image in enumerate(task.images, 1)]
        runs = (image["input_ids"][0].tolist() for image in processed)
        prompt: list[int] = []
        for token in task.prompt:
            prompt += next(runs) if token == placeholder else [token]
        names = ("pixel_values", "pixel_attention_mask")
        pixels = {name: torch.cat([image[name] for image in processed], dim=1) for name in names}
        return prompt, pixels

    def _process(self, image: Image, number: int) -> Any:
        return self._processor(
            text=str(self._processor.image_token),
            images=[decode(image.data, number)],
            add_special_tokens=False,
            return_tensors="pt",
            **({"do_image_splitting": False} if image.low_detail else {}),
        )

    @torch.inference_mode()
    def _step(
        self, sampler: Sampler, tokens: list[int], state: dict[str, Any]
    ) -> tuple[Delta, dict[str, Any]]:
        output = self._model(
            input_ids=torch.tensor([tokens]), use_cache=True, logits_to_keep=1, **state
        )
        delta = sampler.next(output.logits[0, -1].float())
        return delta, {"past_key_values": output.past_key_values}
