"""Every config key of the installed libraries is read by stoker, or is listed here as inert.

When a new version of one fails these tests, find out what its key does. If that changes the
maths, follow it or refuse it by name. Otherwise add it below, under the reason.
"""

import dataclasses
import inspect
import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
import transformers

from stoker import StartError
from stoker.checkpoint.config import Config
from stoker.loader.lora.peft import PeftConfig
from stoker.models import ALIASES, FAMILIES, build_graph, check_direction
from stoker.models.multimodal import build_tower, has_tower
from stoker.weights.formats import stored_format
from tests.models.variants import VARIANTS
from tests.support.checkpoints import FAMILY_SETTINGS, SIZES
from tests.support.quantized import WRITERS

MODEL_KEYS = {
    "for training": r""".*dropout.* .*_pdrop initializer_\w+ router_aux_loss_coef
        router_jitter_noise output_router_logits rescale_prenorm_residual
        time_step_(min|max|floor)""",
    "the same sums, in another order or precision": """pretraining_tp chunk_size_feed_forward
        reorder_and_upcast_attn use_cache _attn_implementation (mamba_)?chunk_size
        use_mamba_kernels mamba_ssm_cache_dtype residual_in_fp32 moe_shared_expert_overlap""",
    "what transformers returns or records": """output_(hidden_states|attentions) return_dict
        label2id transformers_version is_encoder_decoder num_logits_to_keep""",
    "read beside the graph": r"""architectures dtype id2label num_labels problem_type
        \w+_token_(id|index) audio_config""",
    "for heads and towers that are not loaded": r"""summary_\w+ vision_use_head out_hidden_size
        spatial_merge_size vision_feature_layer \w*projector_\w+""",
    "a tensor's shape shows any other value": """num_channels num_experts output_proj_dims
        embedding_size""",
    "spelled out as a list": "no_rope_layer_interval sliding_window_pattern",
    "made from other keys": """num_mtp_layers kv_sharing_modes model_patch_size get_text_config
        _rope_type_labels""",
}
FAMILY_KEYS = {
    **dict.fromkeys(["bert", "xlm_roberta", "mpnet"], "tie_word_embeddings"),  # they have no head
    "embedding_gemma2": "tie_word_embeddings",
    "distilbert": "tie_word_embeddings sinusoidal_pos_embds",  # the table is stored all the same
    # For pre-training and for flash attention. The last are read with a classifier.
    "modernbert": r"""tie_word_embeddings decoder_bias sparse_pred\w+ deterministic_flash_attn
        classifier_(pooling|bias|activation)""",
    "gemma4": "vision_config.attention_bias",  # the tower's layers never have one
    # No layer reads the first four, and the rest are the draft head's.
    "nemotron_h": r"""attention_bias mamba_proj_bias expand num_hidden_layers
        num_nextn_predict_layers mtp_\w+""",
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite", "mistral4"], "head_dim"),  # made of the parts
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], "head_dim"),
    # transformers has folded the first two into others, and the last is the draft head's.
    "deepseek_v4": "compress_rope_theta intermediate_size num_nextn_predict_layers",
    "glm5_next": "head_dim",
    # Those of n-gram embeddings, which are refused, of the draft head, and of no layer.
    "qwen4_moe": r"""\w*ngram\w* ple_\w+ seed number_of_conv_states mtp_layer_types
        intermediate_size""",
    "kimi_k25": r"projection_\w+",  # the tower's
    "llama4": "patch_size",  # the tower's
    "qwen2_5_vl": r"(vision_config.)?tokens_per_second",  # which the processor reads
    "minimax_m3": "merged_hidden_size",  # the tower's
    "qwen3_vl": "layer_types",  # which its attention keeps and never uses
    "qwen3_vl_moe": "layer_types intermediate_size",  # the last is read where a layer is dense
}
QUANTISATION_KEYS = {
    "for the quantiser": """tokenizer dataset damp_percent act_group_aware true_sequential meta
        model_seqlen block_name_to_quantize module_name_preceding_first_block batch_size
        pad_token_id cache_block_outputs observer observer_kwargs global_compression_ratio""",
    "the choice of kernels": """backend max_input_length dequantize run_compressed
        use_optimized_inference bnb_4bit_compute_dtype""",
    "for 8 bits, which are refused": r"llm_int8_\w+",
    "for codebooks, which are refused": "sub_block_structure",
    "activations are not rounded": "activation_scheme output_activations kv_cache_scheme",
    "the tensors show it": """modules_in_block_to_quantize modules_to_convert scale_fmt scale_dtype
        zp_dtype quantization_status bnb_4bit_quant_storage bnb_4bit_use_double_quant""",
}
ADAPTER_KEYS = {
    "for training": """lora_dropout inference_mode megatron_core runtime_config
        (astra|corda|eva|loftq|lora_ga|megatron)_config""",
    "what peft records": "auto_mapping base_model_name_or_path peft_version revision task_type",
    "judged by the tensors that it leads to": "modules_to_save",
    "for the base layer alone": "fan_in_fan_out",
    "for features that are refused": "ensure_weight_tying qalora_group_size",
}
TOWER = {"image_size": 256, "out_hidden_size": SIZES["hidden_size"]}


def unclassified(keys, read, *inert):
    patterns = "|".join(word for text in inert for word in text.split())
    return sorted(key for key in set(keys) - read if not re.fullmatch(patterns, key))


@pytest.fixture
def asked(monkeypatch):
    """The keys that stoker looks up, by the object that it looks in."""
    found, create = defaultdict(set), Config.__init__

    class Watched(dict):
        def get(self, key, default=None):
            found[self.source].add(key)
            return super().get(key, default)

    def watched(config, values, source="config.json"):
        create(config, Watched(values), source)
        config.values.source = source

    monkeypatch.setattr(Config, "__init__", watched)
    return found


def declared_keys(config_class):
    fields = {field.name for field in dataclasses.fields(config_class)}
    return fields | config_class.attribute_map.keys()


def keys_in_code(config_class, but="Audio"):
    """A model may read a key that its config does not declare. `but` is a tower to leave out."""
    [path] = Path(inspect.getfile(config_class)).parent.glob("modeling_*.py")
    parts = re.split(r"\n(?=class )", path.read_text())
    code = "".join(part for part in parts if not re.match(rf"class \w+{but}", part))
    return set(re.findall(r'config(?:\.|, ")(\w+)', code))


def examples(model_type):
    """Whole configs that between them have every option turned on."""
    family = ALIASES.get(model_type, model_type)
    changes = [
        settings for name, settings in VARIANTS.values() if ALIASES.get(name, name) == family
    ]
    for settings in [{}, *changes]:
        own = SIZES | FAMILY_SETTINGS.get(model_type, {}) | {"pad_token_id": 1}
        if "vision_config" in declared_keys(transformers.CONFIG_MAPPING[model_type]):
            given = {"text_config": own | settings, "vision_config": TOWER}
        else:
            given = own | settings
        values = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(given)))
        yield Config(json.loads(values.to_json_string(use_diff=False)))


@pytest.mark.parametrize(
    "model_type", sorted({*FAMILIES, *ALIASES} & {*transformers.CONFIG_MAPPING.keys()})
)
def test_every_key_of_a_family(model_type, asked):
    for config in examples(model_type):
        check_direction(build_graph(config), config)
        build_tower(config)
    config.values.pop("time_step_limit", None)  # whose infinity is decoded only from a file
    whole = transformers.AutoConfig.for_model(**config.values)
    tower = asked.pop("config.json (vision_config)", set())
    read = {*asked["config.json"], *asked["config.json (text_config)"]}
    keys = declared_keys(type(whole)) | declared_keys(type(whole.get_text_config()))
    inert = [*MODEL_KEYS.values(), FAMILY_KEYS.get(ALIASES.get(model_type, model_type), "")]
    if hasattr(whole, "vision_config") and not has_tower(config):
        keys = (keys | keys_in_code(type(whole), but="Vision")) - {"vision_config"}
    elif vision := getattr(whole, "vision_config", None):
        keys |= keys_in_code(type(whole)) - tower
        keys |= {
            f"vision_config.{key}"
            for key in unclassified(declared_keys(type(vision)), tower, *inert)
        }
    elif not model_type.endswith("_text"):  # whose code is that of the whole model
        keys |= keys_in_code(type(whole))
    assert unclassified(keys, read, *inert) == []


def test_every_key_of_rope(asked):
    from transformers.modeling_rope_utils import RopeParameters

    for config in examples("llama"):
        build_graph(config)
    yarn = {"rope_type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": 1}
    build_graph(Config(SIZES | {"model_type": "llama", "rope_scaling": yarn}))
    for config, context in product(examples("phi3"), (16, 17)):  # short and long factors
        build_graph(config, context=context)
    read = asked["the RoPE settings of config.json"]
    assert (
        unclassified(RopeParameters.__annotations__, read, "mrope_section") == []
    )  # text is the same in each


def parameters(*classes):
    found = {name for each in classes for name in inspect.signature(each.__init__).parameters}
    return found - {"self", "kwargs"}


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("awq", "AwqConfig"),
        ("bitsandbytes", "BitsAndBytesConfig"),
        ("compressed-tensors", "CompressedTensorsConfig"),
        ("fp8", "FineGrainedFP8Config"),
        ("gptq", "GPTQConfig"),
        ("mxfp4", "Mxfp4Config"),
    ],
)
def test_every_key_of_a_quantisation_config(method, name, asked):
    keys = parameters(getattr(transformers, name))
    if method == "compressed-tensors":
        from compressed_tensors import quantization

        for kind in ("Config", "Scheme", "Args"):
            keys |= {*getattr(quantization, f"Quantization{kind}").model_fields}
    for writer in WRITERS.values():
        if writer.config["quant_method"] == method:
            settings = writer.config | {"checkpoint_format": None}  # so that `format` is asked for
            stored_format(Config({"quantization_config": settings}))
    assert unclassified(keys, set().union(*asked.values()), *QUANTISATION_KEYS.values()) == []


def test_every_key_of_an_adapter(asked):
    import peft

    def is_refused(key):
        with suppress(StartError):
            PeftConfig({key: [1]})
            return False
        return True

    choices = {"target_modules": ["q_proj"], "layers_to_transform": [0]}
    config = PeftConfig({"r": 1, "lora_alpha": 1} | choices)
    for use in (config.targets, config.scale):
        use("model.layers.0.self_attn.q_proj")
    keys = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    read = {*asked["adapter_config.json"]}
    assert unclassified(keys, read | {*filter(is_refused, keys)}, *ADAPTER_KEYS.values()) == []
