"""Downloads the vision example's networks, and packages each that REPOSITORY lacks as ONNX."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from transformers import (
    AutoModelForImageClassification,
    DetrConfig,
    DetrForObjectDetection,
    PreTrainedModel,
    ResNetConfig,
    logging,
)

RESNET, DETR = "microsoft/resnet-50", "facebook/detr-resnet-50"

# DETR's checkpoint names its backbone's weights as timm does. This spares installing timm.
_OLD, _NEW = r"^model\.backbone\.conv_encoder\.model\.", "model.backbone.model."
_BLOCK = _NEW + r"encoder.stages.{}.layers.\1."
_PARTS = {
    **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(3)},
    **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(3)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}
_RENAMED = {
    _OLD + "conv1": _NEW + "embedder.embedder.convolution",
    _OLD + "bn1": _NEW + "embedder.embedder.normalization",
    **{
        rf"{_OLD}layer{stage + 1}\.(\d+)\.{old}": _BLOCK.format(stage) + new
        for stage in range(4)
        for old, new in _PARTS.items()
    },
}


def resnet() -> PreTrainedModel:
    return AutoModelForImageClassification.from_pretrained(RESNET)


def detr() -> PreTrainedModel:
    settings, _ = DetrConfig.get_config_dict(DETR)
    backbone = ResNetConfig(out_features=["stage4"])
    config = DetrConfig(**settings | {"backbone": None, "backbone_config": backbone})
    model, report = DetrForObjectDetection.from_pretrained(
        DETR, config=config, key_mapping=_RENAMED, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"error: the checkpoint has no weights for {min(report['missing_keys'])}")
    return model


NETWORKS = {"resnet": (resnet, 224, ["logits"]), "detr": (detr, 640, ["logits", "pred_boxes"])}


class Outputs(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.model(pixels)
        return tuple(outputs[name] for name in self.names)


def export(name: str, repository: Path) -> None:
    load, size, outputs = NETWORKS[name]
    model = load()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        torch.onnx.export(
            Outputs(model, outputs).eval(),
            (torch.zeros(1, 3, size, size),),
            file := Path(folder, "model.onnx"),
            input_names=["pixel_values"],
            output_names=outputs,
            dynamic_axes={tensor: {0: "batch"} for tensor in ["pixel_values", *outputs]},
            dynamo=False,
        )
        package = [sys.executable, "-m", "llmserve", "package", "onnx", file, "--name", name]
        subprocess.run(
            [*package, "--model-repository", repository, "--max-batch-size", "4"], check=True
        )
    labels = model.config.id2label
    (repository / name / "labels.txt").write_text("".join(f"{labels[n]}\n" for n in sorted(labels)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The tracer warns of sizes that are meant to be fixed.
    logging.set_verbosity_error()
    for network in sys.argv[2:] or NETWORKS:
        if not Path(sys.argv[1], network).exists():
            export(network, Path(sys.argv[1]))
