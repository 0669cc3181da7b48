"""Prints the released version's commands, settings and errors as JSON.

It runs on the released code, so these imports stay as they are when the present modules move.
"""

# isort: skip_file

import json

import typer
from llmserve.cli.settings import ReplicaSettings, Settings
from llmserve.generation.errors import ServingError

import llmserve
from llmserve.cli.main import app
from llmserve.repository.profile import Profile


def commands(command, *words):
    options = [
        {
            "name": option.name,
            "flags": option.opts,
            "negative_flags": option.secondary_opts,
            "is_switch": option.is_flag,
            "default": option.default,
        }
        for option in command.params
        if option.param_type_name == "option"
    ]
    yield " ".join(words), options
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, *words, name)


def errors(base):
    for error in base.__subclasses__():
        yield error.status, error.type, error.code
        yield from errors(error)


if __name__ == "__main__":
    models = {"serve": Settings, "triton": ReplicaSettings, "profile": Profile}
    description = {
        "file": llmserve.__file__,
        "version": llmserve.__version__,
        "commands": dict(commands(typer.main.get_command(app))),
        "settings": {name: m.model_json_schema()["properties"] for name, m in models.items()},
        "errors": list(errors(ServingError)),
    }
    print(json.dumps(description))
