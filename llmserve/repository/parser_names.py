"""Lists the values of `--tool-call-parser` and `--reasoning-parser`: llmserve's own, and vLLM's."""

import difflib
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter, ValidationError

VLLM_TOOL_CALL_PARSERS = """
    apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4
    deepseek_v41 dots ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc
    granite4 granite_toolcall_parser hermes hf hunyuan_a13b hy_v3 hy_v4 inkling internlm jamba
    k2_horizon kimi_k2 kimi_k3 lfm2 ling3 llama3_json llama4_json llama4_pythonic longcat mimo
    minicpm5 minimax_m2 minimax_m3 mistral muse muse_glimmer musespark olmo3 openai phi4_mini_json
    plamo3 poolside_v1 pythonic qwen3_coder qwen3_json qwen3_xml ripple seed_oss step3 step3p5
    step5 xlam zaya zaya_xml
""".split()  # noqa: SIM905

VLLM_REASONING_PARSERS = """
    beam cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45
    gemma4 glm45 glm47 granite granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling
    k2_horizon kimi_k2 kimi_k3 ling3 mimo minicpmv minimax_m2 minimax_m2_append_think minimax_m3
    mistral muse muse_glimmer musespark nemotron_v3 olmo3 openai_gptoss plamo3 poolside_v1 qwen3
    ripple seed_oss step3 step3p5 step5 zaya
""".split()  # noqa: SIM905


def _one_of(own: list[str], vllm: list[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name in own or name in vllm:
            return name
        hint = "".join(
            f" (did you mean {n}?)" for n in difflib.get_close_matches(name, own + vllm, 1)
        )
        raise ValueError(
            f"expected {', '.join(map(repr, own))} or one of vLLM's parser names{hint}"
        )

    return AfterValidator(check)


ToolCallParser = Annotated[
    str, _one_of(["auto", "hermes", "llama3", "mistral", "generic"], VLLM_TOOL_CALL_PARSERS)
]
ReasoningParser = Annotated[
    str, _one_of(["auto", "think", "mistral", "none"], VLLM_REASONING_PARSERS)
]


def reasoning_parser_error(name: str | None) -> str | None:
    """Says what is wrong with the `reasoning_parser` of a `model.json`, if anything is."""
    try:
        TypeAdapter(ReasoningParser).validate_python(name or "auto")
    except ValidationError as error:
        return f"'reasoning_parser' in model.json: {error.errors()[0]['ctx']['error']}"
    return None
