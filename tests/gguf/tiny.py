"""The variants that a GGUF file can hold, each with its file."""

from tests.models.variants import VARIANTS
from tests.support.checkpoints import FULL, LINEAR, random_model, save
from tests.support.gguf_files import converted, take_decoded, with_distinct_values

CHANGES = {  # for what no key can say
    **{name: {"query_pre_attn_scalar": 16} for name in ("gemma2", "gemma3")},
    "cohere2": {"num_hidden_layers": 4, "layer_types": None},
    "granite3": {"mlp_bias": False},
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192},
    "starcoder2": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "nemotron-h": {"layers_block_type": [LINEAR, "moe", FULL, LINEAR]},
}
BLOCKS = {"hidden_size": 96, "intermediate_size": 64}  # so that most rows are of whole blocks


def tiny(folder, variant, **changes):
    """The model, and its file before that is written."""
    family, settings = VARIANTS[variant]
    model = random_model(family, **settings | CHANGES.get(variant, {}) | changes)
    return model, converted(save(with_distinct_values(model), folder))


def narrowed(model, file, folder, *types):
    """The model with the decoded weights, and the file that has them."""
    path = file.write(folder / "narrow.gguf", *types)
    return take_decoded(model, file.write(folder / "exact.gguf"), path), path
