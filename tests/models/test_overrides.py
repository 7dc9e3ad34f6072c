"""An override does what writing it into the config would, or says that it does nothing."""

import pytest

from tests.models.variants import GEMMA3_ROPE, TOLERANCE, VARIANTS, YARN, errors, rope
from tests.support.checkpoints import FULL, as_published, random_model
from tests.support.running import start

THETA_50 = GEMMA3_ROPE | {FULL: GEMMA3_ROPE[FULL] | {"rope_theta": 50.0}}
OLDER_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    ("variant", "keywords", "settings"),
    [
        ("llama", {"rope_theta": 50}, rope(rope_type="default", rope_theta=50.0)),
        ("llama-rope-llama3", {"rope_scaling": OLDER_YARN}, rope(**YARN)),
        ("llama-rope-yarn", {"rope_scaling": {"factor": 2.0}}, rope(**YARN | {"factor": 2.0})),
        ("llama-rope-yarn", {"hf_overrides": {"rope_scaling": None}}, rope(rope_type="default")),
        ("gemma3", {"rope_theta": 50}, {"rope_parameters": THETA_50}),
        ("gemma3", {"hf_overrides": {"sliding_window": 7}}, {"sliding_window": 7}),
        ("gemma3", {"hf_overrides": {"text_config": {"sliding_window": 7}}}, {"sliding_window": 7}),
    ],
)
def test_an_override_does_its_job(variant, keywords, settings, published, editable, caplog):
    _, folder = editable(variant)
    if published:
        as_published(folder)
    family, stored = VARIANTS[variant]
    assert errors(random_model(family, **stored | settings), folder, **keywords).max() < TOLERANCE
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("variant", "overrides", "idle"),
    [
        ("llama", {"rms_norm_esp": 0.1, "rms_norm_eps": 0.1, "eos_token_id": 5}, ["rms_norm_esp"]),
        ("qwen2", {"sliding_window": 8}, ["sliding_window"]),
        ("gpt2", {"rope_theta": 50}, ["rope_theta"]),
        ("gemma3", {"text_config": {"window": 8, "sliding_window": 8}}, ["text_config.window"]),
    ],
)
def test_an_override_without_effect_says_so(variant, overrides, idle, checkpoint, caplog):
    start(checkpoint(variant)[1], hf_overrides=overrides)
    assert [line.split("'")[1] for line in caplog.messages if "no effect" in line] == idle
