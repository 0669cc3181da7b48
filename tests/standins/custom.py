"""Somebody's own Python model: text in, text out, and no settings."""

import itertools

import toy


class TritonPythonModel:
    def execute(self, requests):
        def reply(request):
            tokens = toy.generate(toy.encode(toy.values(request)["text_input"]))
            said = itertools.takewhile(lambda token: token != toy.END_OF_TURN, tokens)
            return toy.response(text_output=toy.strings(toy.decode(list(said))))

        return list(map(reply, requests))
