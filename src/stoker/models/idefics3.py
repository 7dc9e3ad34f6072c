"""Idefics3 and SmolVLM: Llama behind SigLIP, with each cell's rows joined side by side."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Pool
from stoker.models import llama, text_config
from stoker.models.layers import siglip
from stoker.models.layers.common import linear
from stoker.models.multimodal import Tower, text_only, tower_graph

# Published configs leave out keys that have these values.
TEXT_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**TEXT_DEFAULTS)
    if config.text("model_type", "llama") != "llama":
        raise config.invalid("model_type", "llama")
    return text_only(llama.build(config), whole, "model.text_model.")


def build_tower(whole: Config) -> Tower:
    config = whole.section("vision_config").with_defaults(**siglip.DEFAULTS | VISION_DEFAULTS)
    across, cell = siglip.patches_per_side(config), whole.count("scale_factor", 2)
    if across % cell:
        raise whole.invalid("scale_factor", f"a divisor of the {across} patches along a tile")
    joined = Pool(siglip.encode(config, ("model.vision_model",)), "joined", cell**2)
    width = text_config(whole).with_defaults(**TEXT_DEFAULTS).count("hidden_size")
    vectors = linear(joined, "model.connector.modality_projection.proj", width)
    return Tower(
        "idefics3",
        tower_graph(vectors, across**2),
        config.count("patch_size"),
        cell,
        stride=across,
        side=config.count("image_size"),
        colours_first=True,
    )
