"""Hands a task's images to the processor that vLLM has for the model's architecture."""

import asyncio
from typing import Any

from vllm.model_executor.model_loader import get_model_cls
from vllm.v1.engine.async_llm import AsyncLLM

from llmserve.logs import log
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import MAX_IMAGES, Generate
from llmserve.worker.images import decode

_LOW_DETAIL = (512, 512)  # This is what `detail: low` means at OpenAI. vLLM ignores the field.


class ImageInput:
    def __init__(self, llm: AsyncLLM) -> None:
        self._renderer = llm.renderer
        processor = self._renderer.mm_processor
        limits = processor.info.allowed_mm_limits if processor else {}
        # A few architectures, such as Kimi K2.5, have one kind of input for images and video.
        self._modality = "vision_chunk" if "vision_chunk" in limits else "image"
        self.placeholders: tuple[str, ...] = ()
        """Holds the text that stands for each image. It is empty if the model takes none."""
        if count := min(limits.get(self._modality, 0), MAX_IMAGES):
            placeholder = get_model_cls(llm.model_config).get_placeholder_str
            self.placeholders = tuple(placeholder("image", n + 1) or "" for n in range(count))
        # vLLM processes one request's images at a time, and those that wait are better left small.
        self._decoding = asyncio.Semaphore(2)

    async def expand(self, task: Generate) -> Any:
        """Returns vLLM's input, whose `prompt_token_ids` have all the tokens of the images."""
        async with self._decoding:
            images = await asyncio.to_thread(self._decode, task)
            prompt = {"prompt_token_ids": task.prompt, "multi_modal_data": {self._modality: images}}
            try:
                # The skipped cache assumes that the engine will get each image that enters it. If a
                # request then ends early, later ones with that image are sent without its pixels.
                (expanded,) = await self._renderer.render_cmpl_async([prompt], skip_mm_cache=True)
            except Exception as error:  # Each architecture's processor has errors of its own.
                log.debug("Processing images failed", exc_info=True)
                reason = str(error).strip().partition("\n")[0][:300]
                raise InvalidRequest(f"vLLM could not process the images: {reason}") from error
        return expanded

    def _decode(self, task: Generate) -> list[Any]:
        images = []
        for number, given in enumerate(task.images, 1):
            images.append(decode(given.data, number))
            if given.low_detail:
                images[-1].thumbnail(_LOW_DETAIL)
        if self._modality == "image":
            return images
        return [{"type": "image", "image": image, "uuid": None} for image in images]
