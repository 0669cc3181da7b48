"""Encodes a client's raw prompt, and truncates prompts for clients that ask for it."""

from dataclasses import replace

from llmserve.chat.template import Prompt
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.routing.text_model import TextModel


def encode_prompt(
    model: TextModel,
    prompt: str | list[int],
    *,
    add_special_tokens: bool = True,
    keep_last: int | None = None,
) -> Prompt:
    vocabulary, text_input = model.vocabulary, model.card.text_input
    if isinstance(prompt, list):
        check_token_ids(model, prompt, "prompt")
        encoded = with_tokens(model, Prompt([]), prompt[-keep_last:] if keep_last else prompt)
    elif text_input and add_special_tokens and not keep_last:
        text, tokens = vocabulary.to_text_input(prompt, text_input, raw=True)
        encoded = Prompt(tokens, text=text)
    else:
        if keep_last:
            tokens = vocabulary.encode_truncated(prompt, keep_last, "left", add_special_tokens)
        else:
            tokens = vocabulary.encode_raw(prompt, add_special_tokens=add_special_tokens)
        encoded = with_tokens(model, Prompt([]), tokens)
    if encoded.tokens:
        return encoded
    if vocabulary.bos is None:
        raise InvalidRequest("The prompt is empty.", param="prompt")
    return encode_prompt(model, [vocabulary.bos])


def with_tokens(
    model: TextModel, prompt: Prompt, tokens: list[int], param: str = "prompt"
) -> Prompt:
    """Replaces a prompt's tokens, and its text too if the backend takes only text."""
    if not (text_input := model.card.text_input):
        return replace(prompt, tokens=tokens)
    text, encoded = model.vocabulary.to_text_input(model.vocabulary.decode(tokens), text_input)
    if encoded != tokens:
        raise Unsupported(param, "this backend takes text, and no text gives these token ids")
    return replace(prompt, tokens=tokens, text=text)


def check_token_ids(model: TextModel, tokens: list[int], param: str) -> None:
    size = model.vocabulary.size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        outside = next(token for token in tokens if not 0 <= token < size)
        message = (
            f"'{param}' has the token id {outside}, but this model's run from 0 to {size - 1}."
        )
        raise InvalidRequest(message, param=param)
