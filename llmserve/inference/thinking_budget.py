"""Limits a job's reasoning, on any backend that takes token ids.

When the budget is spent, the task is cancelled. Another continues from the same tokens and the
marker that ends reasoning, so the engine needs no support for this, and its prefix cache has all
but the marker.
"""

from dataclasses import replace

from llmserve.decoding.budget import ThinkingBudget
from llmserve.inference.job import Job
from llmserve.protocol.errors import Unsupported


def with_thinking_budget(job: Job, tokens: int, param: str) -> Job:
    model, output, task = job.model, job.decoding.output, job.tasks[0]
    reply = output.format
    # Even where the prompt has ended the reasoning, some models start it again.
    if not reply.reasoning or (model.card.text_input and not output.may_reason):
        return job
    if model.card.text_input:
        raise Unsupported(param, "this backend takes text, and ending reasoning needs token ids")
    # In the middle of a line, SmolLM3 takes the marker for the end of its turn.
    closing = "\n" + reply.reasoning.close.lstrip("\n")
    if reply.content_open and not output.tools:  # Or the model could just start to reason again.
        closing += reply.content_open[0]
    start = reply.start_after(closing)
    answer = replace(output, start="body" if start == "start" else start)
    budget = ThinkingBudget(
        tokens,
        model.vocabulary.encode_rendered(closing),
        task.grammar and model.grammar(answer),
        model.card.context_length,
    )
    return replace(job, decoding=replace(job.decoding, thinking_budget=budget))
