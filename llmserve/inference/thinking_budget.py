"""Limits a job's reasoning, on any backend that takes token ids.

When the budget is spent, the task is cancelled. Another continues from the same tokens and the
marker that ends reasoning, so the engine needs no support for this, and its prefix cache has all
but the marker.
"""

from dataclasses import replace

from llmserve.decoding.decoder import ThinkingBudget
from llmserve.inference.job import Job
from llmserve.protocol.errors import Unsupported

# A quarter of `max_tokens` is kept for the answer, up to this many tokens.
_MAX_RESERVED = 4096


def with_thinking_budget(job: Job, tokens: int, param: str) -> Job:
    model, output, task = job.model, job.decoding.output, job.tasks[0]
    reply = output.format
    if not (reply.reasoning and output.may_reason):
        return job
    if model.card.text_input:
        raise Unsupported(param, "this backend takes text, and ending reasoning needs token ids")
    closing = reply.reasoning.close
    if reply.content_open and not output.tools:  # Or the model could just start to reason again.
        closing += reply.content_open[0]
    start = reply.start_after(closing)
    answer = replace(output, start="body" if start == "start" else start)
    closing_tokens = model.vocabulary.encode_rendered(closing)
    reserved = len(closing_tokens) + min(_MAX_RESERVED, task.max_tokens // 4)
    budget = ThinkingBudget(
        max(0, min(tokens, task.max_tokens - reserved)),
        closing_tokens,
        task.grammar and model.grammar(answer),
    )
    return replace(job, decoding=replace(job.decoding, thinking_budget=budget))
