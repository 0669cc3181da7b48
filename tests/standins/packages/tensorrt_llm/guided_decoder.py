import torch
from llguidance import LLMatcher, LLTokenizer

HAS_PINNED_LLGUIDANCE = False
"""A test sets this to get llguidance 0.7.29's reading of JSON separators, as literal text."""


class GuidedDecoder:
    def __init__(self, args, vocab_size):
        self._backend = args.guided_decoding_backend
        # Trap: a matcher knows only the tokenizer's end token, and not the request's.
        source, end = args.tokenizer.backend_tokenizer.to_str(), args.tokenizer.eos_token_id
        self._tokenizer = LLTokenizer(source, n_vocab=vocab_size, eos_token=end)

    def mask(self, request, logits):
        if not (request.params.guided_decoding and self._backend):  # Trap: nothing is said.
            return
        if self._backend != "llguidance":
            raise ValueError("Guided decoding error: xgrammar reads EBNF, and not Lark")
        if request.matcher:
            request.matcher.consume_token(request.tokens[-1])
        else:
            request.matcher = self._matcher(request.params.guided_decoding.grammar)
        allowed = bytearray(request.matcher.compute_logit_bias())
        if request.matcher.is_error():
            raise ValueError(f"Guided decoding error: {request.matcher.get_error()}")
        logits[torch.frombuffer(allowed, dtype=torch.uint8)[: len(logits)] == 0] = -torch.inf

    def _matcher(self, grammar):
        if HAS_PINNED_LLGUIDANCE:
            grammar = grammar.replace(' ?"', r' \\?"')
        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
