"""Tiny models with draft heads, and each head once more in plain torch, from its description.

With `depth` below 1, all that the layers add is scaled by it. The next token then depends mostly on
the last, and the head is built to know how. At 0 it has the model's own logits.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from stoker import SamplingParams
from tests.support.checkpoints import (
    FULL,
    SLIDING,
    VOCAB_SIZE,
    edit_config,
    random_model,
    random_tokens,
    rewrite_tensors,
    save,
)
from tests.support.running import generate, start

WIDTH = 72
EYE, ONES = torch.eye(WIDTH), torch.ones(WIDTH)


class Pair(NamedTuple):
    folder: Path
    config: dict  # for `speculative_config`
    logits: Callable  # of the known tokens and the drafts so far: the head's, for the next draft


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def matrix(outputs, inputs):
    return torch.randn(outputs, inputs) * 1.3 * inputs**-0.5


def factors(width=WIDTH):
    return torch.rand(width) + 0.5


def shallow(model, depth):
    is_gemma = "gemma" in model.config.model_type
    last = r"post_(attention|feedforward)_layernorm" if is_gemma else r"(o|o_b|out|down)_proj"
    for name, weight in model.named_parameters():
        if re.search(last, name):
            weight *= depth
    return model


@torch.no_grad()
def mtp(folder, family, depth=1):
    """The head's layer and last norm are those of a one-layer model from transformers."""
    is_nemotron, is_qwen = family == "nemotron_h", family.startswith("qwen")
    model = shallow(random_model(family), depth)
    layers = {"layer_types": [FULL]} if is_qwen else {"first_k_dense_replace": 0}
    layers |= {"mlp_layer_types": ["sparse"]} if family in ("glm4_moe_lite", "glm5_next") else {}
    layers |= {"layer_types": [FULL]} if family == "glm5_next" else {}
    layers = {"layers_block_type": [FULL, "moe"]} if is_nemotron else layers
    inner = shallow(random_model(family, **layers, num_hidden_layers=1), depth)
    if family == "glm5_next":
        _with_one_stream(inner.get_decoder().layers[0])
    last_norm = "norm_f" if is_nemotron else "norm"
    eps = 1e-5 if is_nemotron else model.config.get_text_config().rms_norm_eps
    fc, norms = matrix(WIDTH, 2 * WIDTH), [factors(), factors()]
    if depth < 1:
        fc, norms[0] = torch.cat([EYE, 0 * EYE], 1) + depth * fc, ONES
        getattr(inner.get_decoder(), last_norm).weight[:] = getattr(
            model.get_decoder(), last_norm
        ).weight

    at, first = "mtp.", "mtp.layers.0."
    names = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    values = [
        fc,
        *(x - int(is_qwen) for x in norms),
        getattr(inner.get_decoder(), last_norm).weight,
    ]
    if is_nemotron:
        names = ["layers.0.eh_proj", "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"]
    elif not is_qwen:  # a fourth layer, with copies of the model's two ends
        at = first = f"model.{'language_model.' * (family == 'glm5_next')}layers.3."
        names = [
            "eh_proj",
            "enorm",
            "hnorm",
            "shared_head.norm",
            "shared_head.head",
            "embed_tokens",
        ]
        values += [model.lm_head.weight, model.get_input_embeddings().weight]
    own = {f"{at}{name}.weight": value for name, value in zip(names, values, strict=True)}
    for name, value in load_file(save(inner, folder / "inner") / "model.safetensors").items():
        if ".layers." in name and ".hc_" not in name:
            own[f"mtp.layers.{name.partition('.layers.')[2]}".replace("mtp.layers.0.", first)] = (
                value
            )
    served = rewrite_tensors(save(model, folder / "model"), lambda tensors: tensors | own)
    if is_nemotron:
        edit_config(served, num_nextn_predict_layers=1, mtp_layers_block_type=["attention", "moe"])

    @torch.no_grad()
    def logits(known, drafts):
        states = model.get_decoder()(torch.tensor([known[:-1]])).last_hidden_state[0]
        for count in range(len(drafts) + 1):
            embedded = model.get_input_embeddings()(torch.tensor([*known[1:], *drafts[:count]]))
            both = [rms_norm(embedded, norms[0], eps), rms_norm(states, norms[1], eps)]
            x = torch.cat(both, 1) @ fc.T
            last = inner.get_decoder()(inputs_embeds=x[None]).last_hidden_state[0, -1:]
            states = torch.cat([states, last])
        return model.lm_head(last[0])

    return Pair(served, {"method": "mtp"}, logits)


def _with_one_stream(layer):
    """Each of its streams is then a plain residual."""

    def plain(streams):
        return torch.ones(streams.shape[:3]), torch.eye(streams.shape[2]), streams[:, :, 0]

    layer.attn_hc.forward = layer.ffn_hc.forward = plain


@torch.no_grad()
def mtp_on_streams(folder, family, depth=1):
    """The same for the heads that read all the residual streams, which hooks take and give."""
    is_qwen, model = family.startswith("qwen"), shallow(random_model(family), depth)
    layers = {"layer_types": [FULL if is_qwen else SLIDING], "num_hash_layers": 0}
    inner = shallow(random_model(family, **layers, num_hidden_layers=1), depth)
    ends = ["hyper_connection_mixer"] if is_qwen else ["hc_head", "norm"]
    for end in ends if depth < 1 else ():
        getattr(inner.model, end).load_state_dict(getattr(model.model, end).state_dict())
    of_token, of_state = matrix(WIDTH, WIDTH), matrix(WIDTH, WIDTH) * depth
    norms = [factors(), factors(4 * WIDTH if is_qwen else WIDTH)]
    if depth < 1:
        of_token, norms[0] = EYE, ONES

    names = ["0.e_proj", "0.h_proj", "0.enorm", "0.hnorm"]
    if is_qwen:
        names = ["fc_embedding", "fc_hidden", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    values = [of_token, of_state, *(x - int(is_qwen) for x in norms)]
    own = {f"mtp.{name}.weight": value for name, value in zip(names, values, strict=True)}
    for name, value in load_file(save(inner, folder / "inner") / "model.safetensors").items():
        if name.startswith("model.") and "embed" not in name:
            name = name.removeprefix("model.")
            flat = name.removeprefix("layers.0.").replace(".hc_", "_")
            own[f"mtp.{name}" if is_qwen else f"mtp.0.{flat}"] = value
    served = rewrite_tensors(save(model, folder / "model"), lambda tensors: tensors | own)

    def run(decoder, token_ids, given=None):
        """The last hidden rows, and the streams that they are made of."""
        taken = []
        with (
            getattr(decoder, ends[0]).register_forward_pre_hook(lambda _, x: taken.extend(x)),
            decoder.layers[0].register_forward_pre_hook(
                lambda _, x: x if given is None else given.view_as(x[0])
            ),
        ):
            return decoder(torch.tensor([token_ids])).last_hidden_state[0], taken[0][0].flatten(1)

    @torch.no_grad()
    def logits(known, drafts):
        _, states = run(model.model, known[:-1])
        for count in range(len(drafts) + 1):
            following = [*known[1:], *drafts[:count]]
            embedded = rms_norm(model.model.embed_tokens.weight[following], norms[0])
            normed = rms_norm(states.unflatten(1, (-1, len(norms[1]))), norms[1])
            x = normed.view(len(states), 4, WIDTH) @ of_state.T + (embedded @ of_token.T)[:, None]
            hidden, streams = run(inner.model, following, x)
            states = torch.cat([states, streams[-1:]])
        return model.lm_head(hidden[-1])

    return Pair(served, {"method": "mtp"}, logits)


def _rotated(heads):
    size = heads.shape[-1]
    angles = torch.arange(heads.shape[1])[:, None] * 1e4 ** -(torch.arange(0, size, 2) / size)
    (x, y), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)


@torch.no_grad()
def eagle3(folder, speculators=False, depth=1):
    """As its authors store it, with a part of the vocabulary, or as the speculators library does.

    That has all of it here, its own embeddings, other layers of the model and two more norms.
    """
    model = shallow(random_model("llama", num_hidden_layers=7), depth)
    taps = [1, 3, 7] if speculators else [2, 3, 4]
    tokens = torch.arange(VOCAB_SIZE) if speculators else torch.arange(1, VOCAB_SIZE)[20:]
    heads, kv_heads, size = (6, 2, 12) if depth == 1 else (2, 2, WIDTH // 2)
    layer = {
        "input_layernorm": factors(),
        "hidden_norm": factors(),
        "post_attention_layernorm": factors(),
        "self_attn.q_proj": matrix(heads * size, 2 * WIDTH),
        "self_attn.k_proj": matrix(kv_heads * size, 2 * WIDTH),
        "self_attn.v_proj": matrix(kv_heads * size, 2 * WIDTH),
        "self_attn.o_proj": matrix(WIDTH, WIDTH),
        "mlp.gate_proj": matrix(100, WIDTH),
        "mlp.up_proj": matrix(100, WIDTH),
        "mlp.down_proj": matrix(WIDTH, 100) * depth,
    }
    top = {"fc": matrix(WIDTH, 3 * WIDTH) * depth, "norm": factors()}
    top["lm_head"] = matrix(len(tokens), WIDTH)
    table = model.model.embed_tokens.weight
    if speculators:
        table = top["embed_tokens"] = matrix(VOCAB_SIZE, WIDTH) if depth == 1 else table
        top["input_norm"] = factors(3 * WIDTH)
    if depth < 1:  # each token attends to itself, and so passes its embedding on
        first = torch.cat([EYE, 0 * EYE], 1)
        layer |= {f"self_attn.{x}_proj": n * first for x, n in zip("qkv", (3, 3, 1), strict=True)}
        layer |= {"input_layernorm": ONES, "hidden_norm": depth * ONES, "self_attn.o_proj": EYE}
        top |= {"norm": model.model.norm.weight, "lm_head": model.lm_head.weight[tokens]}

    name = "layers.0" if speculators else "midlayer"
    stored = top | {f"{name}.{key}": value for key, value in layer.items()}
    stored = {f"{key}.weight": value.clone() for key, value in stored.items()}
    stored |= {"d2t": tokens - torch.arange(len(tokens)), "t2d": torch.ones(VOCAB_SIZE).bool()}
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": 100}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config |= {"num_hidden_layers": 1, "vocab_size": VOCAB_SIZE}
    if speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
        config |= {"eagle_aux_hidden_state_layer_ids": taps, "norm_before_fc": True}
    (head := folder / "head").mkdir()
    save_file(stored, head / "model.safetensors")
    (head / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(tokens)}))

    def forward(states, token_ids):
        normed = rms_norm(states, layer["hidden_norm"])
        both = torch.cat([rms_norm(table[token_ids], layer["input_layernorm"]), normed], 1)
        q, k, v = (
            (both @ layer[f"self_attn.{x}_proj"].T).unflatten(1, (-1, size)).transpose(0, 1)
            for x in "qkv"
        )
        attended = torch.nn.functional.scaled_dot_product_attention(
            _rotated(q)[None], _rotated(k)[None], v[None], is_causal=True, enable_gqa=True
        )
        x = normed if speculators else states
        x = x + attended[0].transpose(0, 1).flatten(1) @ layer["self_attn.o_proj"].T
        normed = rms_norm(x, layer["post_attention_layernorm"])
        gate, up = (normed @ layer[f"mlp.{x}_proj"].T for x in ("gate", "up"))
        return x + (torch.nn.functional.silu(gate) * up) @ layer["mlp.down_proj"].T

    @torch.no_grad()
    def logits(known, drafts):
        entering = []
        hooks = [
            each.register_forward_pre_hook(lambda _, given: entering.append(given[0][0]))
            for each in (*model.model.layers, model.model.norm)
        ]
        model(torch.tensor([known[:-1]]))
        for hook in hooks:
            hook.remove()
        joined = torch.cat([entering[number] for number in taps], 1)
        states = (rms_norm(joined, top["input_norm"]) if speculators else joined) @ top["fc"].T
        for count in range(len(drafts) + 1):
            states = torch.cat([states, forward(states, [*known[1:], *drafts[:count]])[-1:]])
        return rms_norm(states[-1], top["norm"]) @ top["lm_head"].T

    return Pair(save(model, folder / "model"), {"method": "eagle3", "model": str(head)}, logits)


@torch.no_grad()
def assistant(folder, depth=1):
    """Gemma 4's, by transformers. It is as wide as the model, so their weights have equal names."""
    plain = {"tie_word_embeddings": False, "final_logit_softcapping": None}
    model = shallow(random_model("gemma4_text", **plain), depth)
    layers = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_attention_heads": 4}
    donor = shallow(random_model("gemma4_text", **layers, vocab_size_per_layer_input=0), depth)
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=donor.config.to_dict(), backbone_hidden_size=WIDTH
    )
    head = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    head.model.load_state_dict(donor.model.state_dict(), strict=False)  # less its keys and values
    head.pre_projection.weight[:] = matrix(WIDTH, 2 * WIDTH) * depth
    head.post_projection.weight[:] = matrix(WIDTH, WIDTH)
    if depth < 1:
        head.pre_projection.weight[:, :WIDTH] += EYE
        head.model.norm.weight[:] = model.model.norm.weight
        head.lm_head.weight[:] = model.lm_head.weight
    head.save_pretrained(folder / "head")

    @torch.no_grad()
    def logits(known, drafts):
        found = model.model(torch.tensor([known[:-1]]), return_shared_kv_states=True)
        shared, state = dict(found.shared_kv_states), found.last_hidden_state[:, -1:]
        shared[SLIDING] = tuple(x[:, :, 1 - model.config.sliding_window :] for x in shared[SLIDING])
        for token_id in [known[-1], *drafts]:
            both = torch.cat([model.model.embed_tokens(torch.tensor([[token_id]])), state], -1)
            position = torch.tensor([[len(known) - 1]])
            result = head(inputs_embeds=both, position_ids=position, shared_kv_states=shared)
            state = result.last_hidden_state
        return result.logits[0, 0]

    config = {"method": "mtp", "model": str(folder / "head")}
    return Pair(save(model, folder / "model"), config, logits)


MAKERS = {
    "qwen3.5": lambda folder, depth: mtp(folder, "qwen3_5", depth),
    "qwen3.5-moe": lambda folder, depth: mtp(folder, "qwen3_5_moe_text", depth),
    "qwen3-next": lambda folder, depth: mtp(folder, "qwen3_next", depth),
    "nemotron": lambda folder, depth: mtp(folder, "nemotron_h", depth),
    "deepseek": lambda folder, depth: mtp(folder, "deepseek_v3", depth),
    "glm": lambda folder, depth: mtp(folder, "glm4_moe", depth),
    "deepseek-v3.2": lambda folder, depth: mtp(folder, "deepseek_v32", depth),
    "glm5": lambda folder, depth: mtp(folder, "glm_moe_dsa", depth),
    "glm-lite": lambda folder, depth: mtp(folder, "glm4_moe_lite", depth),
    "glm5-next": lambda folder, depth: mtp(folder, "glm5_next", depth),
    "qwen4": lambda folder, depth: mtp_on_streams(folder, "qwen4_moe_text", depth),
    "deepseek-v4": lambda folder, depth: mtp_on_streams(folder, "deepseek_v4", depth),
    "eagle3": lambda folder, depth: eagle3(folder, False, depth),
    "speculators": lambda folder, depth: eagle3(folder, True, depth),
    "assistant": assistant,
}


def drafting(made, count=3, **settings):
    config = made.config | {"num_speculative_tokens": count} | settings.pop("config", {})
    return start(made.folder, speculative_config=config, **settings)


def answers(llm, **options):
    """Prompts that part within a page, at a page's end and just after it."""
    shared = random_tokens(50)
    prompts = [shared[:size] + random_tokens(9, size) for size in (50, 32, 33, 40, 0)]
    settings = [{"temperature": 0}, {"n": 2}, {"prompt_logprobs": 1}, {"top_k": 2}, {"min_p": 0.3}]
    params = [SamplingParams(max_tokens=40, seed=3, logprobs=2, **each) for each in settings]
    return [(x.prompt_logprobs, x.outputs) for x in generate(llm, prompts, params, **options)]
