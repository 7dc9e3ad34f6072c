"""The names that vLLM and SGLang give to formats of tool calls and of reasoning."""

from stoker.settings import kinds

TOOL_CALL_PARSER = kinds.choice(
    *("auto", "hermes", "qwen3_xml", "llama3_json", "mistral", "gemma4", "openai"),
    qwen="hermes",
    qwen25="hermes",
    qwen3_coder="qwen3_xml",
    llama3="llama3_json",
    **{"gpt-oss": "openai"},
)
REASONING_PARSER = kinds.choice(
    *("auto", "none", "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss"),
    **{"deepseek-r1": "deepseek_r1", "qwen3-thinking": "deepseek_r1", "gpt-oss": "openai_gptoss"},
)
