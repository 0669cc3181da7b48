"""Stands in for a user's own Python model, which maps text to text and has no settings."""

import itertools

import toy


class TritonPythonModel:
    def execute(self, requests):
        def reply(request):
            tokens = toy.generate(toy.encode(toy.values(request)["text_input"]))
            output = itertools.takewhile(lambda token: token != toy.END_OF_TURN, tokens)
            return toy.response(text_output=toy.strings(toy.decode(list(output))))

        return list(map(reply, requests))
