"""These tests run the tensorrt-llm engine on a stand-in, and never on TensorRT-LLM itself."""

import sys

from tests.e2e.engine.conftest import STAND_INS

sys.path.insert(0, str(STAND_INS))
