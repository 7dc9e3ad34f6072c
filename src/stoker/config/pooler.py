"""The keys of `--pooler-config`."""

from __future__ import annotations

from typing import Literal

from stoker.config import kinds
from stoker.config.flags import Refused, Settings, option
from stoker.config.kinds import ANY, SWITCH

_METHOD = kinds.choice("cls", "last", "mean", "max")
_ONE_VECTOR = "stoker gives one vector for each input"


class PoolerConfig(Settings):
    """What is absent is taken from the model's own files."""

    foreign = (
        Refused("task", ANY, "--convert chooses the task"),
        Refused("tok_pooling_type", ANY, _ONE_VECTOR),
        Refused("step_tag_id", ANY, _ONE_VECTOR),
        Refused("returned_token_ids", ANY, _ONE_VECTOR),
        Refused("enable_chunked_processing max_embed_len", ANY, "split long inputs yourself"),
        Refused("logit_bias logit_mean", ANY, "logits are the model's own", neutral="0 0.0"),
        Refused("logit_scale logit_sigma", ANY, "logits are the model's own", neutral="1 1.0"),
    )

    pooling_type: Literal["cls", "last", "mean", "max"] | None = option(
        _METHOD, None, "How an input's tokens become one vector.", also="seq_pooling_type"
    )
    use_activation: bool | None = option(
        SWITCH,
        None,
        "Normalise an embedding, or turn a classifier's logits into probabilities.",
        also="normalize activation softmax",
    )
    dimensions: int | None = option(kinds.COUNT, None, "Keep only the first values of embeddings.")
