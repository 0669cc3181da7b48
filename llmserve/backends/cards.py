"""Builds a model card from a tokenizer's files, for a backend that cannot describe its model."""

from transformers import PreTrainedTokenizerFast

from llmserve.backends.base import CannotServe
from llmserve.logs import log
from llmserve.protocol.card import ModelCard
from llmserve.repository.profile import Profile
from llmserve.worker.checkpoint import CheckpointOptions, make_card
from llmserve.worker.spec import LoadError

# transformers gives a tokenizer without a limit one of 10**30.
_MAX_CONTEXT_LENGTH = 10**8


def card_from_files(profile: Profile, engine: str) -> ModelCard:
    if not profile.tokenizer:
        raise CannotServe("it needs a tokenizer, from --tokenizer or the config file")
    files = CheckpointOptions(
        model=profile.tokenizer, served_model_name=[], revision=profile.tokenizer_revision
    )
    try:
        tokenizer = files.load_tokenizer(PreTrainedTokenizerFast)
        config, generation_config = files.read_json("config.json"), files.read_generation_config()
    except LoadError as error:
        raise CannotServe(str(error)) from error
    except Exception as error:  # The hub lets its HTTP library's errors through too.
        log.warning("Cannot load the tokenizer %s: %s", profile.tokenizer, error)
        raise CannotServe("its tokenizer cannot be loaded") from error
    config = config.get("text_config") or config
    positions = config.get("max_position_embeddings")
    length = profile.context_length or positions or tokenizer.model_max_length
    if length > _MAX_CONTEXT_LENGTH:
        raise CannotServe("it needs a context_length, as its tokenizer's files give none")
    return make_card(
        files,
        engine=engine,
        names=profile.names,
        tokenizer=tokenizer,
        generation_config=generation_config,
        context_length=length,
        vocab_size=config.get("vocab_size") or len(tokenizer),
        features=frozenset(),
    )
