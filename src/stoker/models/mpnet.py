"""MPNet: RoBERTa with no token types, and a learned bias of each score by the tokens' distance."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Weight
from stoker.models import xlm_roberta
from stoker.models.bert import Names, encoder
from stoker.models.layers.common import require

NAMES = Names(
    "mpnet.",
    projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
# transformers fixes these, whatever the config says. The last buckets begin at a distance of 91.
PAD_TOKEN_ID, NUM_BUCKETS, REACH = 1, 32, 128

classifier = xlm_roberta.classifier


def build(config: Config) -> Graph:
    require(config, relative_attention_num_buckets=NUM_BUCKETS)
    heads, buckets = config.count(NAMES.heads_key), tuple(map(_bucket, range(-REACH, REACH + 1)))
    bias = Weight(
        "model.encoder.relative_attention_bias.weight",
        (heads * len(buckets),),
        stored_as=(NUM_BUCKETS, heads),
        picked_rows=buckets,
    )
    return encoder(
        config, NAMES, first_position=PAD_TOKEN_ID + 1, has_token_types=False, distance_bias=bias
    )


def unplaced_token_id(config: Config) -> int:
    return PAD_TOKEN_ID


def _bucket(distance: int) -> int:
    """Each direction has 16: one for each distance below 8, and then two for each doubling."""
    size = abs(distance)
    return 16 * (distance > 0) + (size if size < 8 else min((size * size).bit_length() + 1, 15))
