"""A tokenizer small enough to build in memory, and a backend that says what it is told to."""

import asyncio
import struct
import zlib
from collections import ChainMap

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.backends.loaded import LoadedModel
from llmserve.backends.tensors import TensorBackend
from llmserve.protocol.card import ALL_FEATURES, ModelCard, TokenizerCard
from llmserve.protocol.delta import Delta, Logprobs, Prefill
from llmserve.protocol.tasks import Embed, Sampling
from llmserve.repository.layout import family_of
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.table import (
    ReplicaState,
    RepositoryState,
    RoutingTable,
    VersionState,
    build_routes,
)
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import PromptOptions, TextModel
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.triton.base import ModelVersion

CHATML = (
    "{{ bos_token }}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
BOS, START, END = 258, 259, 260


def byte_tokenizer(special=(), ordinary=()):
    """One token per byte, plus `EN` and `ab`. Like Llama's, it adds a BOS."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "EN", "ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("E", "N"), ("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<|start|>", "<|end|>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


_PLAIN = byte_tokenizer()


def toy_card(template=CHATML, tokenizer=_PLAIN, special_tokens=None, **changes):
    card = ModelCard(
        names=["toy"],
        engine="scripted",
        context_length=2048,
        vocab_size=tokenizer.get_vocab_size(),
        end_tokens=[END],
        defaults=Sampling(),
        features=ALL_FEATURES,
        tokenizer=TokenizerCard(
            zlib.compress(tokenizer.to_str().encode()),
            special_tokens or {"bos_token": "<s>", "eos_token": "<|end|>"},
            template,
        ),
    )
    return msgspec.structs.replace(card, **changes)


def json_schema(schema, **rest):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, **rest}}


def hermes(*calls):
    """Writes calls, each a name and its JSON arguments, in the generic format."""
    bodies = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def decoded(vocabulary, tokens):
    return b"".join(map(vocabulary.piece, tokens)).decode()


def served(*backends, balancing=None, prompt_options=None, version=1):
    options = prompt_options or PromptOptions(), balancing or BalancerOptions()
    model = TextModel(backends[0].card, version, *options)
    for number, backend in enumerate(backends):
        model.pool.add(f"replica{number}", backend)
    return model


def loaded(name, number=1, **state):
    """Returns a version as a replica reports it. Without any `state`, it is a tensor model's."""
    key, tensor = ModelVersion(name, str(number)), TensorModel(family_of(name), number)
    backend = TensorBackend("replica", None, LoadedModel(key, ModelConfig()), 1)
    backend.has_text = bool(state)
    tensor.pool.add("replica", backend)
    return {key: VersionState(tensor, bool(state), **state)}


def routes_to(*models, rollout=None):
    versions = ChainMap(*(loaded("toy", model.version, text=model) for model in models))
    repository = RepositoryState({"toy": rollout} if rollout else {})
    return build_routes([ReplicaState("replica", [], versions)], repository, RoutingTable(), 0)


class ScriptedBackend:
    """Replies with `replies` in turn, then repeats the last. Serves as an engine too."""

    healthy = True

    def __init__(self, card=None):
        self.card = card or toy_card()
        self.vocabulary = Vocabulary(self.card)
        self.replies = ["Hello"]
        self.ending = Delta(self.card.end_tokens[:1] or [END], "stop")
        self.requests = []
        self.cancelled = 0

    def start(self, request, emit):
        text = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        if isinstance(request, Embed):
            vector = struct.pack("<3f", 3, 4, len(request.prompt))
            prefill = Prefill(len(request.prompt), embedding=vector)
            return self._play([Delta([], "stop", prefill=prefill)], emit)
        tokens = self.vocabulary.encode_rendered(text)
        deltas = [*(Delta([token]) for token in tokens), msgspec.structs.replace(self.ending)]
        if len(tokens) >= request.max_tokens > 0:
            deltas = deltas[: request.max_tokens]
            deltas[-1].finish = "length"
        if request.logprobs is not None:
            for delta in deltas:
                top_logprobs = [(65, -0.25), (66, float("-inf"))][: request.logprobs]
                delta.logprobs = [Logprobs(-0.5, top_logprobs) for _ in delta.tokens]

        if self.card.max_logprobs and request.max_tokens == 1 and request.sampling.greedy:
            deltas = [Delta([0], "length", [Logprobs(0, self._next_tokens(request))])]
        if request.prompt_logprobs:
            deltas[0].prefill = Prefill(
                len(request.prompt), [Logprobs(-1, [])] * len(request.prompt[1:])
            )
        return self._play(deltas, emit)

    def _play(self, deltas, emit):
        async def play():
            while deltas:
                emit(deltas.pop(0))
                await asyncio.sleep(0)

        def cancel():
            self.cancelled += bool(deltas)
            deltas.clear()

        self._playing = asyncio.create_task(play())
        return cancel

    def _next_tokens(self, request):
        """Ending comes second, so that where a beam ends depends on the length penalty."""
        end = self.ending.tokens[0]
        tokens = request.logprob_token_ids or [0, end, *range(1, (request.logprobs or 2) - 1)]
        return [(token, -1.2 if token == end else -1 - min(token, 1) / 2) for token in tokens]

    async def is_ready(self):
        return self.healthy

    def close(self):
        pass
