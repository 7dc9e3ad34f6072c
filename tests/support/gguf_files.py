"""GGUF files of the tiny checkpoints, written with the `gguf` package and under its names.

`converted(folder)` does to a checkpoint what llama.cpp's converter does. The result can be edited
before it is written.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.support.checkpoints import adds_one
from tests.support.gguf_keys import ARCHITECTURES, architecture_keys

Type = gguf.GGMLQuantizationType
# What llama.cpp never quantises, beside vectors.
KEPT = re.compile(r"_norm|ffn_gate_inp|conv1d|\.conv\.|position_embd|token_types|(?<!\.weight)$")
ROPE_PAIRS = re.compile("llama$|granite|nemotron|mistral3|smollm3|muse")
TURNED = ("gpt_oss", "llama4")  # their experts are stacked as [in, out]
SUFFIXED = {  # transformers' names that the package's map knows only with another ending
    r"(sinks|layer_scalar|experts\.(down|gate_up)_proj)$": r"\1.weight",
    r"(experts\.(down|gate_up)_proj)_bias$": r"\1.bias",
    r"expert_bias$": "expert_bias.bias",
    r"correction_bias$": "correction.bias",
    r"(linear_attn|mamba)\.dt_bias$": r"\1.dt_proj.bias",
    r"mixer\.dt_bias$": "mixer.dt.bias",
    r"^(bert|roberta)\.|language_model\.": "",
}
# Those that the converter names by itself, or that are newer than the package.
OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
    **{f"{part}.weight": f"nextn.{part}.weight" for part in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm.weight": "nextn.shared_head_norm.weight",
}
MTP_NAMES = {  # of Qwen's head
    r"^mtp\.fc": "mtp.layers.0.eh_proj",
    r"^mtp\.pre_fc_norm_(e|h)\w+": r"mtp.layers.0.\1norm",
    r"^mtp\.norm": "mtp.layers.0.shared_head.norm",
    r"^mtp\.layers\.0\.": "model.layers.{}.",
}


@dataclass
class File:
    """What a GGUF file will hold. Keys are whole, and tensors are float32."""

    architecture: str
    keys: dict
    tensors: dict

    def set(self, **keys):
        """The architecture's own keys, with `__` for a dot. None removes one."""
        for key, value in keys.items():
            self.keys[f"{self.architecture}.{key.replace('__', '.')}"] = value
        return self

    def join(self, joined, *members):
        """Puts the rows of these tensors into one, in each layer that has them all."""
        for name in [name for name in self.tensors if f".{members[0]}." in name]:
            names = [name.replace(members[0], member) for member in members]
            if all(each in self.tensors for each in names):
                parts = [self.tensors.pop(each) for each in names]
                axis = int("_exps" in name)
                self.tensors[name.replace(members[0], joined)] = np.concatenate(parts, axis)
        return self

    def write(self, path, *types):
        """Matrices take these types in turn, but stay F32 where a row is not of whole blocks."""
        writer, types = gguf.GGUFWriter(path, self.architecture), types or ["F32"]
        for key, value in self.keys.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for number, (name, values) in enumerate(sorted(self.tensors.items())):
            kind = Type[types[number % len(types)]]
            if values.ndim == 1 or KEPT.search(name) or values.shape[-1] % _block(kind)[0]:
                kind = Type.F32
            writer.add_tensor(name, _stored(np.ascontiguousarray(values), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def converted(folder):
    """The checkpoint in this folder, which has the tokenizer of `byte_level`."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    family = config.model_type.removesuffix("_text")
    stored = {k: v.float().numpy() for k, v in load_file(folder / "model.safetensors").items()}
    keys, extra_tensors = architecture_keys(config)
    layers, architecture = keys["block_count"], ARCHITECTURES[family]
    if any(name.startswith("mtp.") for name in stored):
        keys |= {key: [*x, type(x[0])()] for key, x in keys.items() if isinstance(x, list)}
        keys |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    known = {"lfm3": "lfm2", "muse-glimmer": "gemma3"}.get(architecture, architecture)
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names, tensors = gguf.get_tensor_name_map(kind, layers + 1), {}
    for name, values in _stacked(_undone(stored, config, family, layers)).items():
        for pattern, new in SUFFIXED.items():
            name = re.sub(pattern, new, name)
        tensors |= _parts(name, values, names, config)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return File(architecture, keys | vocabulary(folder, config.vocab_size), tensors | extra_tensors)


def vocabulary(folder, size):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    unused = range(len(model["vocab"]), size)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(model["vocab"], key=model["vocab"].get), *(f"[PAD{i}]" for i in unused)],
        "token_type": [3] * 3 + [1] * (unused.start - 3) + [5] * len(unused),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    template = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": template}


def _undone(stored, config, family, layers):
    """The changes to values and to their order, still under transformers' names."""
    for name, values in stored.items():
        if re.search(r"vis(ual|ion)|projector|pooler", name):
            continue
        if adds_one(family, name):
            values = values + 1
        if ROPE_PAIRS.match(ARCHITECTURES[family]) and re.search(r"\.[qk]_proj", name):
            heads = config.num_attention_heads if ".q_" in name else config.num_key_value_heads
            values = _swapped(values, heads, 2, -1)
        if family.startswith("qwen3_5") and re.search(r"linear_attn\.(?!norm)", name):
            values = _tiled(name, values, config)
        if name.endswith("A_log"):
            values = -np.exp(values)
        if re.search(r"(mixer|mamba)\.(A_log|D)$", name):
            values = values[:, None]
        elif re.search(r"(mixer|mamba)\.norm", name):
            values = values.reshape(getattr(config, "n_groups", 0) or config.mamba_n_groups, -1)
        elif re.search(r"(conv1d|conv\.conv|shared_expert_gate)\.weight", name):
            values = values.squeeze()
        elif (family == "gpt2" and ".c_" in name) or (
            family in TURNED and re.search(r"experts.*proj$", name)
        ):
            values = values.swapaxes(-1, -min(2, values.ndim))
        elif "position_embeddings" in name and family != "bert":
            values = values[config.pad_token_id + 1 :]
        elif family == "muse_glimmer" and "q_proj" in name:
            for side, factor in (("q", config.qk_scale_factor), ("k", 1)):
                weight = np.full(config.head_dim, factor, np.float32)
                yield name.replace("q_proj", f"{side}_norm"), weight
        for pattern, new in MTP_NAMES.items():
            name = re.sub(pattern, new.format(layers), name)
        yield name, values


def _swapped(values, outer, one, other):
    """Rows that are indexed [outer, one, other] become [outer, other, one]."""
    order = np.arange(len(values)).reshape(outer, one, other).swapaxes(1, 2)
    return values[order.ravel()]


def _tiled(name, values, config):
    """Value heads take turns among the key heads."""
    if "out_proj" in name:
        return _tiled("", values.T, config).T
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    first = 2 * keys * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    by_head = values[first:].reshape(heads, -1)
    moved = _swapped(by_head, 1, keys, -1).reshape(values[first:].shape)
    return np.concatenate([values[:first], moved])


def _stacked(tensors):
    found, experts = {}, defaultdict(dict)
    for name, values in tensors:
        if match := re.fullmatch(r".*layers\.(\d+)\..*experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[3], match[3])
            experts[f"model.layers.{match[1]}.mlp.experts.{part}.weight"][int(match[2])] = values
        else:
            found[name] = values
    return found | {k: np.stack([each[i] for i in sorted(each)]) for k, each in experts.items()}


def _parts(name, values, names, config):
    """The tensors that one of transformers' becomes."""
    layer, suffix = re.search(r"\.(\d+)\.|$", name)[1], name.rpartition(".")[2]

    def in_layer(**parts):
        return {f"blk.{layer}.{part}.{suffix}": each for part, each in parts.items()}

    if own := next((own for end, own in OWN_NAMES.items() if name.endswith(f".{end}")), None):
        return {f"blk.{layer}.{own}": values}
    if "in_proj_qkvz" in name:
        key, heads = config.linear_key_head_dim, config.linear_num_key_heads
        by_head = values.reshape(heads, -1, values.shape[1])
        parts = np.split(by_head, [key, 2 * key, key + by_head.shape[1] // 2], axis=1)
        *qkv, gate = (part.reshape(-1, values.shape[1]) for part in parts)
        return in_layer(attn_qkv=np.concatenate(qkv), attn_gate=gate)
    if config.model_type == "gpt_oss" and "gate_up" in name:
        return in_layer(ffn_gate_exps=values[:, ::2], ffn_up_exps=values[:, 1::2])
    if re.search(r"(experts.gate_up_proj|input_linear|output_linear)\.weight", name):
        kind = "_exps" if values.ndim == 3 else "_shexp" * bool(config.num_local_experts)
        if "output" in name:
            return in_layer(**{f"ffn_down{kind}": values})
        gate, up = np.split(values, 2, axis=-2)
        return in_layer(**{f"ffn_gate{kind}": gate, f"ffn_up{kind}": up})
    new = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert new, name
    return {new: values}


def _block(kind):
    return gguf.GGML_QUANT_SIZES[kind]


def _stored(values, kind):
    """The package cannot quantise to these types, so they get random codes of the same spread."""
    if kind not in (Type.Q4_K, Type.Q6_K, Type.NVFP4):
        return gguf.quants.quantize(values, kind)
    size, width = _block(kind)
    random = np.random.default_rng(values.view(np.uint32).flat[0])
    blocks = random.integers(0, 256, (values.size // size, width), np.uint8)
    steps = random.uniform(0.7, 1.3, (len(blocks), 1)) * values.std()
    if kind == Type.Q4_K:
        blocks[:, :4] = np.float16(steps / 260 * [1, 7.5]).view(np.uint8)
    elif kind == Type.Q6_K:
        blocks[:, -2:] = np.float16(steps / 1370).view(np.uint8)
    else:  # with a spread of about 4, for a `.scale` tensor to mend
        blocks[:, :4] = random.integers(0x38, 0x40, (len(blocks), 4))
    return blocks.reshape(*values.shape[:-1], -1)


@torch.no_grad()
def with_distinct_values(model):
    """No two values in its matrices are equal, so each can be found again in a file."""
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    values = torch.cat([weight.flatten() for weight in matrices]).numpy()
    order, steps = values.view(np.int32).argsort(), np.arange(len(values), dtype=np.int64)
    values.view(np.int32)[order] = (
        np.maximum.accumulate(values.view(np.int32)[order] - steps) + steps
    )
    parts = torch.from_numpy(values).split([weight.numel() for weight in matrices])
    for weight, part in zip(matrices, parts, strict=True):
        weight.copy_(part.view(weight.shape))
    return model


@torch.no_grad()
def take_decoded(model, exact, narrow):
    """Gives the model the values of the file `narrow`, of which `exact` is the F32 original.

    Each weight is found by its value, so this knows nothing of names or of orders.
    """
    originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(exact).tensors}
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(narrow).tensors}

    def decoded(tensor):
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        scale = tensors.get(tensor.name.replace(".weight", ".scale"))
        is_scaled = scale is not None and scale.name not in originals
        return (values.T * scale.data).T if is_scaled else values

    changed = [each for each in tensors.values() if each.tensor_type != Type.F32]
    old = np.concatenate([originals[each.name].ravel() for each in changed])
    new = np.concatenate([decoded(each).ravel() for each in changed])
    old, new = old[order := old.argsort()], new[order]
    for values in (weight.numpy() for weight in model.parameters() if weight.ndim > 1):
        places = old.searchsorted(values).clip(max=len(old) - 1)
        values[:] = np.where(old[places] == values, new[places], values)
    return model
