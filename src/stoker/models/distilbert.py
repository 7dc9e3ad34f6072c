"""DistilBERT: BERT under other names, with no token types."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Activate, Activation, Graph, Node
from stoker.models.bert import Names, dense, encoder
from stoker.models.layers.common import require, spelling

NAMES = Names(
    "distilbert.",
    layers="transformer.layer",
    projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
    activation_key="activation",
    inner_width_key="hidden_dim",
)


def build(config: Config) -> Graph:
    require(config, layer_norm_eps=1e-12)
    names = NAMES._replace(  # transformers takes BERT's keys first
        width_key=spelling(config, NAMES.width_key, "dim"),
        heads_key=spelling(config, NAMES.heads_key, "n_heads"),
        layers_key=spelling(config, NAMES.layers_key, "n_layers"),
    )
    return encoder(config, names, has_token_types=False)


def classifier(x: Node, config: Config, num_labels: int) -> Node:
    pooled = Activate(dense(x, "pre_classifier", x.width), Activation("relu"))
    return dense(pooled, "classifier", num_labels)
