"""Asks the vision example at ADDRESS about IMAGE, or else about a sample photograph of a cat."""

import json
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput

address, *given = sys.argv[1:]
image = (Path(given[0]) if given else files("skimage.data") / "chelsea.png").read_bytes()
for task in ("classify", "detect"):
    inputs = [
        InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value], object))
        for name, value in (("image", image), ("task", task))
    ]
    result = InferenceServerClient(address).infer("vision", inputs).as_numpy("result")
    print(json.dumps(json.loads(result[0]), indent=2))
