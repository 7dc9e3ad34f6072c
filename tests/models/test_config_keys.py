"""Keys that few configs have, against what transformers makes of the same file."""

import json

import numpy as np
import pytest
import transformers

from stoker import StartError
from stoker.checkpoint.config import Config, merged
from stoker.graph.ops import Attention
from stoker.models import build_graph
from stoker.models.multimodal import build_tower
from tests.models.variants import LLAMA3, TOLERANCE, YARN, errors, rope
from tests.support.checkpoints import FULL, SIZES, SLIDING, edit_config
from tests.support.running import start

TRAINED = "original_max_position_embeddings"
ON_TOP = {TRAINED: 32}
GEMMA_YARN = {FULL: {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1000.0}}
GEMMA_YARN[SLIDING] = {"rope_type": "default", "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama", ON_TOP | rope(rope_type="yarn", factor=4.0)),
        ("llama", ON_TOP | rope(**YARN)),
        ("llama", ON_TOP | rope(**LLAMA3)),
        ("llama", rope(**YARN | {"factor": None})),
        ("llama", ON_TOP | rope(rope_type="yarn", factor=None)),
        ("llama", rope(**YARN, truncate=None, beta_fast=None, attention_factor=None)),
        ("llama", rope(**YARN, mscale=2.0, mscale_all_dim=0.5)),
        ("llama-rope-yarn-tuned", {"rope_scaling": YARN}),
        ("gpt-oss", {"rope_parameters": None, "rope_scaling": {}}),
        ("gemma3-text", ON_TOP | {"rope_parameters": GEMMA_YARN}),
        ("mistral", {"layer_types": [FULL, SLIDING, FULL]}),
        ("mixtral", {"layer_types": [FULL, SLIDING, FULL]}),
        ("qwen3-moe-partly-dense", {"layer_types": [FULL] * 4}),
        ("gpt2", {"num_attention_heads": 3}),
        ("llama", {"hidden_act": "relu2"}),
        ("lfm3", {"rms_norm_eps": 0.01}),
    ],
    ids=str,
)
def test_a_key_is_followed(variant, changes, editable):
    _, folder = editable(variant)
    edit_config(folder, **changes)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False, **options)
    assert errors(model, folder).max() < TOLERANCE


def test_the_gate_of_a_delta_net_may_be_a_sigmoid(editable):
    """transformers has the maths, but reads no key for it."""
    _, folder = editable("qwen3-next")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers[::2]:
        layer.linear_attn.norm.activation = "sigmoid"
    edit_config(folder, output_gate_type="sigmoid")
    assert errors(model, folder).max() < TOLERANCE


def test_a_hybrid_cannot_attend_both_ways(checkpoint):
    with pytest.raises(StartError, match="is_causal must be true in a model with recurrent"):
        start(checkpoint("lfm2")[1], runner="pooling", hf_overrides={"is_causal": False})


def test_an_override_of_the_scaling_wins_over_the_top_of_the_config(editable):
    model, folder = editable("llama-rope-yarn")
    edit_config(folder, **ON_TOP)
    assert errors(model, folder, rope_scaling=YARN).max() < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "changes", "sentence"),
    [
        ("llama", {"is_causal": False}, "is_causal must be true, except to embed"),
        ("gemma3", {"is_causal": False}, "is_causal must be true"),
        ("gemma3", {"text_config": {"is_causal": False}}, "is_causal must be true"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config must be"),
        ("llama", {"modeling_overrides": {"n_slots": 26}}, "modeling_overrides must be absent"),
        ("gemma3", {"baseten_modeling_overrides": {}}, "baseten_modeling_overrides must be absent"),
        ("qwen2", {"rope_parameters": {FULL: YARN}}, "rope_parameters must be one object"),
    ],
    ids=str,
)
def test_a_key_is_refused(variant, changes, sentence, editable):
    _, folder = editable(variant)
    edit_config(folder, **merged(json.loads((folder / "config.json").read_text()), changes))
    with pytest.raises(StartError, match=sentence):
        start(folder)


def test_an_encoder_cannot_be_made_causal(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "bert"}))
    with pytest.raises(StartError, match="is_causal must be false"):
        start(tmp_path, hf_overrides={"is_causal": True})


@pytest.mark.parametrize(
    ("family", "vision"), [("gemma4", {"rope_theta": 7.0}), ("gemma4", {}), ("gemma4_unified", {})]
)
def test_a_tower_takes_what_transformers_fills_in(family, vision):
    def described(values):
        tower = build_tower(Config(values))
        layers = build_graph(Config(values)).of_type(Attention)
        turns = tower.place_inputs(np.arange(3), np.arange(3))
        return [each.tolist() for each in turns.values()], [
            bool(tower.bidirectional and tower.bidirectional(x)) for x in layers
        ]

    given = {"text_config": {"num_hidden_layers": 6}, "vision_config": vision}
    spelled_out = json.loads(transformers.AutoConfig.for_model(family, **given).to_json_string())
    assert described({"model_type": family, **given}) == described(spelled_out)
