"""A whole encoder on the device runner, against the reference."""

from transformers import AutoModelForSequenceClassification

from tests.pooling.tiny import TEXTS, assert_close, embed, score, start, write


def test_bert_scores_and_embeds(gpu, tmp_path):
    write(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=1, num_hidden_layers=2)
    texts, mean = TEXTS[:3], {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}
    devices = gpu, {"device": "cpu", "backend": "torch"}
    assert_close(*(score(start(tmp_path, **device), "cd", texts) for device in devices))
    assert_close(*(embed(start(tmp_path, **device, **mean), texts) for device in devices))
