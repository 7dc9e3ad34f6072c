"""A decoder, its encoder and its draft are planned together, each from its own settings."""

import pytest

from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.loader.start import plan_model
from tests.media.conftest import tiny  # noqa: F401


def plan(folder, **draft):
    settings = {"threads": 1, "dtype": "bfloat16", "kv_cache_dtype": "fp8", "enable_lora": True}
    return plan_model(EngineArgs(folder, speculative_config={"model": folder, **draft}, **settings))


def test_each_component_has_its_own_settings(tiny):  # noqa: F811
    decoder, encoder, draft = parts = plan(tiny("gemma3").folder, quantization="int8").components
    assert [part.model.role for part in parts] == ["decoder", "encoder", "draft"]
    assert [bool(part.model.binding.quantizations) for part in parts] == [False, False, True]
    assert [part.limits.max_adapters for part in parts] == [1, 0, 0]
    assert decoder.spec.cache_dtype == draft.spec.cache_dtype != encoder.spec.cache_dtype
    assert encoder.cache.num_pages == encoder.cache.pages_needed(*[encoder.limits.max_tokens] * 2)


def test_the_quantization_of_a_draft_is_read_like_the_flag(tiny):  # noqa: F811
    assert plan(tiny("gemma3").folder, quantization="auto").draft.model.source.quantization is None
    with pytest.raises(StartError, match="The draft model: quantization must be"):
        plan(tiny("gemma3").folder, quantization="int3")
