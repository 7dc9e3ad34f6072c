"""A whole encoder on the device runner, against the reference."""

import pytest
from transformers import AutoModelForSequenceClassification

from tests.pooling.tiny import TEXTS, assert_close, embed, score, start, text, write
from tests.support.tiers import full


@pytest.mark.parametrize(
    ("gpu", "family"),
    [
        pytest.param("triton", "mpnet", marks=pytest.mark.slow),
        pytest.param("triton", "modernbert", marks=full),
    ],
    indirect=["gpu"],
)
def test_a_bias_by_distance_and_two_way_windows(gpu, tmp_path, family):
    write(tmp_path, family, num_hidden_layers=1 + (family != "mpnet"), num_attention_heads=2)
    texts, tokens = [text(150), text(9)], {"pooler_config": {"task": "token_embed"}}
    found, expected = (
        start(tmp_path, **device, **tokens).encode(texts, use_tqdm=False)
        for device in (gpu, {"device": "cpu", "backend": "torch"})
    )
    for ours, plain in zip(found, expected, strict=True):
        assert_close(ours.outputs.data, plain.outputs.data)


def test_bert_scores_and_embeds(gpu, tmp_path):
    write(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=1, num_hidden_layers=2)
    texts, mean = TEXTS[:3], {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}
    devices = gpu, {"device": "cpu", "backend": "torch"}
    assert_close(*(score(start(tmp_path, **device), "cd", texts) for device in devices))
    assert_close(*(embed(start(tmp_path, **device, **mean), texts) for device in devices))
