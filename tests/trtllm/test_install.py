"""Runs the installer offline, on empty wheels that have TensorRT-LLM's conflicting pin."""

import sys
import zipfile

import pytest

from llmserve.worker.engines.tensorrt_llm.install import main


def write_wheel(folder, name, version, *requirements):
    metadata = [
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requirements),
    ]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_it_overrides_the_pin_of_llguidance(tmp_path, monkeypatch, capsys):
    write_wheel(tmp_path, "tensorrt_llm", "1.2.1", "llguidance==0.7.29")
    for wheel in ("llguidance-0.7.29", "llguidance-1.7.6", "msgspec-1", "prometheus_client-1"):
        write_wheel(tmp_path, *wheel.split("-"))
    offline = {"OFFLINE": 1, "NO_CACHE": 1, "FIND_LINKS": tmp_path, "PYTHON": sys.executable}
    for name, value in offline.items():
        monkeypatch.setenv(f"UV_{name}", str(value))
    folder = tmp_path / "an environment"
    monkeypatch.setattr(sys, "argv", ["install", str(folder)])
    main()
    installed = {path.stem for path in folder.glob("lib/*/site-packages/*.dist-info")}
    assert installed == {
        "tensorrt_llm-1.2.1",
        "llguidance-1.7.6",
        "msgspec-1",
        "prometheus_client-1",
    }
    assert f"--engine-python '{folder}/bin/python'" in capsys.readouterr().out


def test_without_the_extra_it_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "uv", None)
    monkeypatch.setattr(sys, "argv", ["install", "unused"])
    with pytest.raises(SystemExit, match="'tensorrt-llm' extra"):
        main()
