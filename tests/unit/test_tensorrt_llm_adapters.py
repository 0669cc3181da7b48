"""An adapter reaches the core model in the type and shape that it declares."""

import numpy as np
import pytest
import torch
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.backends.base import CannotServe
from llmserve.backends.tensorrt_llm.adapters import Adapter
from llmserve.triton.tensors import Signature

TYPES = {"FP16": torch.float16, "BF16": torch.bfloat16, "FP32": torch.float32}
# The last two lie halfway between two bfloat16 numbers.
WEIGHTS = torch.tensor([[[0.1, -3.14159, 1e-6, 0, 1 + 2**-8, 1 + 3 * 2**-8]]])


def as_bytes(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def read(folder, weights=WEIGHTS, row=(1, 0, 8, 0), datatype="FP16", columns=-1):
    is_bfloat16 = weights.dtype == torch.bfloat16
    array = weights.view(torch.int16).numpy().view("V2") if is_bfloat16 else weights.numpy()
    np.save(folder / "model.lora_weights.npy", array)
    np.save(folder / "model.lora_config.npy", np.array([[row]], np.int32))
    inputs = [
        {"name": "lora_weights", "data_type": f"TYPE_{datatype}", "dims": [-1, -1]},
        {"name": "lora_config", "data_type": "TYPE_INT32", "dims": [-1, columns]},
    ]
    return Adapter.read(str(folder), Signature(ModelConfig(max_batch_size=1, input=inputs))).inputs


@pytest.mark.parametrize("saved", TYPES)
@pytest.mark.parametrize("declared", TYPES)
def test_weights_are_rounded_as_torch_rounds_them(tmp_path, saved, declared):
    weights = WEIGHTS.to(TYPES[saved])
    sent = read(tmp_path, weights, datatype=declared)["lora_weights"]
    assert sent == (declared, (1, 1, 6), as_bytes(weights.to(TYPES[declared])))


def test_the_column_for_dora_is_dropped_only_if_that_loses_nothing(tmp_path):
    assert read(tmp_path, columns=3)["lora_config"].array().tolist() == [[[1, 0, 8]]]
    assert read(tmp_path, row=(1, 0, 8), columns=3)["lora_config"].values() == [1, 0, 8]
    assert read(tmp_path, row=(1, 0, 8, 1))["lora_config"].values() == [1, 0, 8, 1]
    with pytest.raises(CannotServe, match="DoRA"):
        read(tmp_path, row=(1, 0, 8, 1), columns=3)
