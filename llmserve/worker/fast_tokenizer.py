"""Makes a fast tokenizer, the only kind that a model card can carry, from one of another kind.

Mistral's checkpoints load with `mistral_common`, and Kimi's with their own code around tiktoken.
"""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers  # Its classes import torch, which `llmserve doctor` must not load.
from tokenizers import AddedToken, Tokenizer, processors

from llmserve.tokenization.samples import SAMPLES
from llmserve.worker.spec import LoadError
from llmserve.worker.tiktoken_conversion import convert, find_encoding

FindFile = Callable[[str], str | None]
"""Returns the path of the tokenizer's file of this name, or None if it has none."""

TOKENIZER_ADVICE = (
    "name a folder or Hugging Face id that has the model's tokenizer.json with --tokenizer, or as"
    " 'tokenizer' in model.json; for a Mistral model on vLLM, also set 'tokenizer_mode' to 'hf'"
)
_TEMPLATE_WRITER = "mistral_common.integrations.chat_templates.chat_templates"


def as_fast(tokenizer: Any, find: FindFile) -> Any:
    """Returns `tokenizer` if it is a fast one, and otherwise a fast one that gives the same ids.

    Raises `LoadError` if there is none, or if it disagrees with `tokenizer` on a sample of text.
    """
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    mistral = _mistral_common_tokenizer(tokenizer)
    # A conversion comes first, because some tokenizer.json files have the wrong split pattern.
    if encoding := find_encoding(mistral or tokenizer):
        backend = (
            _from_tekken(mistral, encoding) if mistral else _from_tiktoken(tokenizer, encoding)
        )
        _copy_bos(tokenizer, backend)
    elif path := find("tokenizer.json"):
        backend = Tokenizer.from_file(path)
    else:
        raise LoadError(f"the model's tokenizer cannot be converted: {TOKENIZER_ADVICE}")
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_mistral_template(mistral, find) if mistral else tokenizer.chat_template,
        **_named_tokens(tokenizer, backend),
    )
    if difference := _first_difference(tokenizer, fast.backend_tokenizer):
        raise LoadError(
            f"in Hugging Face's format, the model's tokenizer gives other ids for {difference!r}:"
            f" {TOKENIZER_ADVICE}"
        )
    return fast


def _mistral_common_tokenizer(tokenizer: Any) -> Any:
    """Returns the Tekken or SentencePiece tokenizer in vLLM's or transformers' wrapper, or None."""
    wrapper = getattr(tokenizer, "transformers_tokenizer", tokenizer)
    instruct = getattr(getattr(wrapper, "tokenizer", None), "instruct_tokenizer", None)
    return instruct and instruct.tokenizer


def _from_tekken(tekken: Any, encoding: Any) -> Tokenizer:
    """Converts Mistral's Tekken, whose special tokens come before the encoding's ranks."""
    count = tekken.num_special_tokens
    special = {token: _added_token(tekken.id_to_piece(token)) for token in range(count)}
    return convert(encoding, special, first_id=count)


def _from_tiktoken(tokenizer: Any, encoding: Any) -> Tokenizer:
    # Some of these, such as Kimi's `<think>`, are declared to be kept in a reply's text.
    kept = {token.content for token in tokenizer.added_tokens_decoder.values() if not token.special}
    added = encoding._special_tokens.items()
    return convert(encoding, {token: _added_token(text, text not in kept) for text, token in added})


def _added_token(text: str, special: bool = True) -> AddedToken:
    return AddedToken(text, special=special, normalized=False)


def _copy_bos(tokenizer: Any, backend: Tokenizer) -> None:
    bos = tokenizer.bos_token_id
    if tokenizer.encode("a", add_special_tokens=True)[0] == bos:
        backend.post_processor = processors.TemplateProcessing(
            "bos $A",
            special_tokens=[{"id": "bos", "ids": [bos], "tokens": [backend.id_to_token(bos)]}],
        )


def _named_tokens(tokenizer: Any, backend: Tokenizer) -> dict[str, str | None]:
    """Returns the texts of the tokens that a chat template may use by name."""
    names = ("bos_token", "eos_token", "unk_token", "pad_token")
    ids = {name: getattr(tokenizer, f"{name}_id", None) for name in names}
    # SentencePiece has the id -1 for a token that it lacks.
    return {name: backend.id_to_token(i) for name, i in ids.items() if i is not None and i >= 0}


def _mistral_template(mistral: Any, find: FindFile) -> Any:
    """Returns the checkpoint's template, or else the one that `mistral_common` writes for it."""
    if path := find("chat_template.jinja"):
        return Path(path).read_text("utf-8")
    for path in filter(None, map(find, ("tokenizer_config.json", "chat_template.json"))):
        if template := json.loads(Path(path).read_bytes()).get("chat_template"):
            return template
    try:
        writer = importlib.import_module(_TEMPLATE_WRITER)
        return writer.convert_tokenizer_to_chat_template(mistral.file_path)
    except (ImportError, ValueError):  # This release writes no templates, or none for this model.
        return None


def _first_difference(tokenizer: Any, backend: Tokenizer) -> str | None:
    """Returns a sample, or an added token's text, to which the two give different ids."""
    for text in SAMPLES:
        if backend.encode(text).ids != tokenizer.encode(text, add_special_tokens=True):
            return text
    # These are looked up by id, because `mistral_common` never reads a special token from text.
    for token_id, token in backend.get_added_tokens_decoder().items():
        if token_id >= len(tokenizer) or tokenizer.convert_ids_to_tokens([token_id]) != [
            token.content
        ]:
            return str(token.content)
    return None
