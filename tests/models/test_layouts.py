"""The other ways in which one model's config and tensors are written, and what is refused."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from stoker.checkpoint.config import Config, merged
from stoker.errors import StartError
from stoker.graph.ops import Scale
from stoker.models import ALIASES, FAMILIES, LACKS, build_graph
from tests.models import family_table
from tests.models.variants import TOLERANCE, errors
from tests.support.checkpoints import (
    CONV,
    FULL,
    SIZES,
    SLIDING,
    as_published,
    edit_config,
    random_model,
    rewrite_tensors,
    save,
    split_gpt_oss_experts,
)
from tests.support.running import start

CONFIGS = Path(__file__).parent / "configs"


def read(path):
    return json.loads(path.read_text())


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): value for name, value in tensors.items()}


def split_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, stored = name.rpartition(".")
        parts = ["gate", "up"] if "gate" in stored else ["down"]
        for number, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{number}.{part}_proj.weight"] = rows
    return tensors


def with_unused(*names):
    return lambda tensors: tensors | {name: torch.ones(3) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        *("qwen3-moe", "mixtral", "gpt-oss", "gemma3", "gemma4", "gemma4-edge"),
        *("qwen3-next", "lfm2-tuned", "nemotron-h-tuned", "granite", "olmo3", "llama4"),
    ],
)
def test_the_published_spelling_of_the_config(variant, editable):
    model, folder = editable(variant)
    before = read(folder / "config.json")
    assert read(as_published(folder) / "config.json") != before
    assert errors(model, folder).max() < TOLERANCE


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        "mixtral",
        "gpt_oss",
        "gemma3_text",
        "gemma4_text",
        "gemma4_unified_text",
        "gpt2",
        *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe", "lfm3"),
        *("nemotron_h", "granitemoehybrid", "cohere2", "exaone4", "gemma2", "glm4_moe", "granite"),
        *("llama4_text", "minimax_m2", "ministral3", "muse_glimmer_text", "olmo2", "olmo3", "phi3"),
        *("qwen2_moe", "smollm3", "starcoder2"),
    ],
)
def test_absent_keys_take_the_familys_defaults(family):
    sizes = SIZES | {"num_hidden_layers": 8, "num_attention_heads": 8, "hidden_size": 64}
    del sizes["num_key_value_heads"], sizes["max_position_embeddings"]
    if family == "gpt2":
        sizes = {"vocab_size": 301, "n_embd": 72, "n_head": 6, "n_layer": 2}
    sizes |= {  # what a config of the family cannot do without
        "exaone4": {"num_key_value_heads": 8},
        "qwen2_moe": {"num_key_value_heads": 8},
        "lfm2_moe": {"layer_types": [CONV, FULL] * 4},
        "nemotron_h": {"hybrid_override_pattern": "M*E-"}
        | dict.fromkeys(["moe_intermediate_size", "moe_shared_expert_intermediate_size"], 8),
    }.get(family, {})
    spelled_out = json.loads(transformers.AutoConfig.for_model(family, **sizes).to_json_string())

    def described(values):
        graph = build_graph(Config(values))
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        return graph.max_context, [
            {
                key: numbers.get(value, value)
                for key, value in vars(node).items()
                if key not in ("serial", "inputs")
            }
            for node in graph.nodes
        ]

    assert described({"model_type": family, **sizes}) == described(spelled_out)


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("gpt-oss", split_gpt_oss_experts),
        ("gpt-oss", lambda tensors: split_gpt_oss_experts(tensors, "experts.experts")),
        ("gemma4-moe", split_experts),
        ("gemma4-edge", with_unused("model.language_model.layers.4.self_attn.k_proj.weight")),
        ("gemma4", with_unused("model.audio_tower.output_proj.bias")),
        ("gemma3-text", renamed("model.", "model.language_model.")),
        ("gpt2", renamed("transformer.", "")),
        ("gpt2", with_unused("transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias")),
        ("qwen3.5", with_unused("mtp.fc.weight")),
        ("qwen3.5-text-tuned", with_unused("model.visual.pos_embed.weight")),
        ("nemotron-h", with_unused("mtp.layers.0.eh_proj.weight")),
        ("nemotron-h", renamed(".embeddings.", ".embedding.")),
    ],
)
def test_other_layouts_of_the_tensors(variant, change, editable):
    model, folder = editable(variant)
    assert errors(model, rewrite_tensors(folder, change)).max() < TOLERANCE


@pytest.mark.parametrize(
    "variant",
    [
        *("qwen3-moe", "mixtral", "gemma3"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("qwen3.5-moe", "qwen3-next", "lfm2-moe", "lfm3", "nemotron-h", "granite")
        ),
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("glm4-moe", "llama4", "minimax-m2", "ministral3", "qwen2-moe")
        ),
    ],
)
def test_a_raw_state_dict(variant, editable):
    model, folder = editable(variant)
    assert errors(model, rewrite_tensors(folder, lambda _: model.state_dict())).max() < TOLERANCE


@pytest.mark.slow
def test_granites_experts_as_a_quantiser_parts_them(editable):
    model, folder = editable("granite")
    rewrite_tensors(folder, lambda _: split_experts(model.state_dict()))
    assert errors(model, folder).max() < TOLERANCE


def test_a_multimodal_model_with_a_head_of_its_own(tmp_path):
    model = random_model("gemma3")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert errors(model, save(model, tmp_path)).max() < TOLERANCE


def test_a_v_proj_stored_for_a_layer_that_has_none_is_an_error(editable):
    _, folder = editable("gemma4")
    rewrite_tensors(folder, with_unused("model.language_model.layers.2.self_attn.v_proj.weight"))
    with pytest.raises(StartError, match=r"layers\.2\.self_attn\.v_proj"):
        start(folder)


@pytest.mark.parametrize(
    ("variant", "said"),
    [("gemma3", True), ("gemma4", True), ("qwen3.5", True), ("gemma3-text", False)]
    + [(name, True) for name in ("llama4", "ministral3", "muse-glimmer", "qwen3-vl")],
)
def test_a_multimodal_checkpoint_says_that_it_runs_as_text(variant, said, checkpoint, caplog):
    start(checkpoint(variant)[1])
    assert ("runs as a text model" in caplog.text) == said


def test_gpt2_has_no_position_beyond_its_table(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(StartError, match="128"):
        start(checkpoint("gpt2")[1], max_model_len=129)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_gemma_rounds_its_embedding_scale_to_the_type_that_it_runs_in(dtype):
    graph = build_graph(Config(read(CONFIGS / "gemma-4-31B.json")), dtype)
    scale = next(node for node in graph.nodes if isinstance(node, Scale))
    assert scale.factor == torch.tensor(5376**0.5).to(getattr(torch, dtype)).item()


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_published_config_has_the_parameters_that_transformers_counts(path):
    values = read(path)
    graph = build_graph(Config(values))
    values = values.get("text_config", values)
    values.pop("quantization_config", None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**values)
        )
    parameters = [w for w in graph.weights if w.default is None and "scalar" not in w.name]
    count = sum(torch.Size(weight.shape).numel() * (weight.experts or 1) for weight in parameters)
    assert count == model.num_parameters()
    assert graph.max_context == values["max_position_embeddings"]


def test_gemma_3s_context_already_counts_its_scaling(checkpoint):
    assert build_graph(Config(read(checkpoint("gemma3")[1] / "config.json"))).max_context == 4096


@pytest.mark.parametrize(
    ("variant", "changes", "sentence"),
    [
        ("mixtral", {"hidden_act": "mish"}, 'hidden_act must be one of .* but is "mish"'),
        ("mixtral", {"num_experts_per_tok": 6}, "at most the number of experts, 5, but is 6"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts must be at most 1024"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 512"),
        ("llama", {"head_dim": 10**9}, "head_dim must be at most 4096"),
        ("gemma4", {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 512"),
        ("gpt2", {"n_layer": 10**9}, "n_layer must be at most 512"),
        ("mixtral", {"hidden_size": 2 * 10**9}, "head_dim .* the other sizes make it 333333333"),
        ("llama", {"rms_norm_eps": 10**400}, "rms_norm_eps must be between"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ("gpt-oss", {"rope_parameters": {"factor": 1e300}}, "factor must be between"),
        ("qwen3-moe", {"mlp_only_layers": "0"}, "mlp_only_layers must be a list"),
        ("gpt-oss", {"hidden_act": "gelu_new"}, 'hidden_act must be silu.* but is "gelu_new"'),
        ("gpt-oss", {"layer_types": [SLIDING]}, "for each of the 3 layers"),
        ("gpt2", {"activation_function": "mish"}, 'activation_function must be .* is "mish"'),
        ("gpt2", {"add_cross_attention": True}, "encoders are not supported"),
        ("gpt2", {"n_head": 7}, "n_head must be a divisor of n_embd"),
        ("gemma3", {"hidden_activation": "mish"}, r"\(text_config\), hidden_activation must be"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping must be null"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention must be"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "an object for full_attention and"),
        ("gemma3", {"sliding_window": None}, "lacks sliding_window"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention must be"),
        ("gemma4", {"layer_types": [FULL, "linear_attention", FULL]}, "layer_types must be"),
        ("gemma4", {"num_kv_shared_layers": 1}, "leave a layer of each type"),
        ("gemma4", {"per_layer_config": {"1": {"hidden_size": 8}}}, "head_dim and KV heads only"),
        ("gemma4", {"per_layer_config": {"2": {"head_dim": 7}}}, "layer 2, head_dim must be even"),
        ("gemma4", {"enable_moe_block": True}, "lacks num_experts"),
        ("gemma4-edge", {"per_layer_config": {"5": {"head_dim": 8}}}, "layers that share a cache"),
        ("gemma4-edge", {"vocab_size_per_layer_input": 300}, "at least vocab_size"),
        ("qwen3.5", {"layer_types": [FULL, SLIDING, FULL]}, "linear_attention or full_attention"),
        ("qwen3.5", {"layer_types": [FULL]}, "a type for each of the 3 layers"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "a divisor of the 6 value heads"),
        ("qwen3.5", {"linear_conv_kernel_dim": 17}, "linear_conv_kernel_dim must be at most 16"),
        ("qwen3.5", {"output_gate_type": "tanh"}, "output_gate_type must be one of"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate must be true"),
        ("qwen3.5", {"rope_parameters": {"partial_rotary_factor": 2}}, "from 1/24 to 1"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob must be true"),
        ("lfm2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "factor must be 1"),
        ("lfm2-moe", {"layer_types": None}, "layer_types must be conv or full_attention"),
        ("lfm3", {"sliding_window": None}, "lacks sliding_window"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "MA"}, "signs M"),
        ("nemotron-h", {"layers_block_type": ["mlp"]}, "a layer of Mamba or of attention"),
        ("nemotron-h", {"n_groups": 3}, "n_groups must be a divisor of the 4 Mamba heads"),
        ("nemotron-h", {"n_group": 4}, "n_group must be a divisor of the 6 experts"),
        ("nemotron-h", {"n_group": 3, "num_experts_per_tok": 3}, "topk_group must be .* from 2"),
        ("nemotron-h", {"n_shared_experts": 2}, "n_shared_experts must be 1"),
        ("nemotron-h", {"sliding_window": 20}, "sliding_window must be null"),
        ("nemotron-h", {"time_step_limit": [2, 1]}, "time_step_limit must be a lower and"),
        ("llama4", {"num_experts_per_tok": 2}, "num_experts_per_tok must be 1"),
        ("llama4", {"no_rope_layers": [1]}, "a number for each of the 3 layers"),
        ("llama4", {"rope_parameters": {"rope_type": "yarn"}}, "use_qk_norm must be false where"),
        ("minimax-m2", {"scoring_func": "softmax"}, 'scoring_func must be "sigmoid"'),
        ("mistral3", {"model_type": "llama"}, "model_type must be one of mistral"),
        ("muse-glimmer", {"layer_rope_theta": [0, 5, 0]}, "must be 0 or 10000 for each layer"),
        ("phi3", {"rope_parameters": {"long_factor": [1]}}, "long_factor must be 3 positive"),
        ("phi3", {"rope_parameters": {"long_mscale": 1.2}}, "long_mscale must be absent"),
        ("granite", {"mamba_d_head": 8}, "mamba_d_head must be 36"),
        ("granite", {"mamba_n_heads": 7}, "mamba_n_heads must be a divisor of 144"),
        ("granite", {"position_embedding_type": "alibi"}, "must be rope or nope"),
    ],
)
def test_an_unsupported_variant_ends_in_a_sentence(variant, changes, sentence, editable):
    _, folder = editable(variant)
    config = read(folder / "config.json")
    edit_config(
        folder, **merged(config, {"text_config": changes} if "text_config" in config else changes)
    )
    with pytest.raises(StartError, match=sentence):
        start(folder)


def test_the_manuals_table_of_families_is_current():
    page = family_table.PAGE.read_text()
    assert family_table.with_current_table(page) == page, "run python -m tests.models.family_table"


def test_a_well_known_family_is_refused_with_what_it_needs():
    assert LACKS.keys().isdisjoint([*FAMILIES, *ALIASES])
    with pytest.raises(StartError, match="'deepseek_v41' are not supported, as stoker lacks hash"):
        build_graph(Config({"model_type": "deepseek_v41"}))
