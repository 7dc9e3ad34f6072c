"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT, with positions that start after the pad token's id."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Activate, Activation, Graph, Node
from stoker.models.bert import Names, dense, encoder


def build(config: Config) -> Graph:
    return encoder(config, Names("roberta."), first_position=unplaced_token_id(config) + 1)


def unplaced_token_id(config: Config) -> int:
    """The pad token, which transformers skips as it counts positions. The graph skips none."""
    return config.count("pad_token_id", 1, minimum=0)


def classifier(x: Node, config: Config, num_labels: int) -> Node:
    pooled = Activate(dense(x, "classifier.dense", x.width), Activation("tanh"))
    return dense(pooled, "classifier.out_proj", num_labels)
