"""DeepSeek-V3.2, GLM-5 and MiniMax-M3: their bits, their published spellings and their refusals."""

import json

import pytest

from stoker import StartError
from stoker.engine.spec_decode import speculator
from stoker.graph.shard import ParallelLayout
from stoker.models import build_graph
from tests.distributed.test_passes import assert_alike, plan
from tests.models.test_hybrid_bits import PARAMS, PROMPTS, bits
from tests.models.test_latent import config_of
from tests.models.variants import TOLERANCE, errors
from tests.support.checkpoints import edit_config, rewrite_tensors
from tests.support.internals import stats_of
from tests.support.running import generate, start
from tests.support.tiers import full, slow

SPARSE = {"sparse_attention_freq": [0, 1, 1], "sparse_disable_index_value": [0, 1, 1]}
SPARSE |= {"sparse_num_index_heads": 2, "sparse_index_dim": 14, "sparse_block_size": 6}
SPARSE |= {"sparse_topk_blocks": 3, "sparse_local_block": 1, "sparse_score_type": "max"}


@pytest.mark.parametrize(
    "variant",
    ["glm5", pytest.param("minimax-m3", marks=slow), pytest.param("deepseek-v3.2", marks=full)],
)
def test_the_same_bits_in_any_batch_chunking_hit_and_drafts(variant, checkpoint, monkeypatch):
    monkeypatch.setattr(speculator, "_MARGIN", 0)  # drafts cost nothing
    folder, settings = checkpoint(variant)[1], {"dtype": "bfloat16", "max_model_len": 128}
    alone = start(folder, enable_prefix_caching=False, threads=1, **settings)
    expected = bits(generate(alone, [prompt], PARAMS)[0] for prompt in PROMPTS)

    settings["speculative_config"] = {"method": "ngram", "prompt_lookup_min": 1}
    busy = start(folder, max_num_batched_tokens=13, max_num_seqs=4, threads=3, **settings)
    assert bits(generate(busy, PROMPTS, PARAMS)) == expected
    again = generate(busy, PROMPTS, PARAMS)
    assert bits(again) == expected
    assert all(result.num_cached_tokens for result in again)
    assert stats_of(busy).num_draft_tokens


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("deepseek-v3.2", {"index_topk": 12}),
        ("glm5", {"indexer_types": ["full", "shared", "shared"]}),
        ("minimax-m3-text-tuned", {"index_local_blocks": 1}),
    ],
)
def test_another_choice_of_keys_is_noticed(variant, changes, editable):
    model, folder = editable(variant)
    edit_config(folder, **changes)
    assert errors(model, folder).max() > 100 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_choice_is_passed_on_through_stages(backend, checkpoint):
    planned = plan(checkpoint("glm5-tuned")[1], backend=backend)
    assert_alike(planned, ParallelLayout(stages=3), ParallelLayout(3, 2, by_expert=True))


@pytest.mark.parametrize("changes", [{"index_topk_pattern": "FFS"}, {"index_topk_freq": 3}])
def test_glm_says_in_other_ways_which_layers_share(changes, editable):
    model, folder = editable("glm5")
    edit_config(folder, drop=["indexer_types", "index_topk_freq"], **changes)

    def with_unread_indexer(tensors):
        own = {name: value for name, value in tensors.items() if ".1.self_attn.indexer" in name}
        return tensors | {name.replace(".1.", ".2."): value for name, value in own.items()}

    assert errors(model, rewrite_tensors(folder, with_unread_indexer)).max() < TOLERANCE


def test_minimax_as_it_is_published(editable):
    model, folder = editable("minimax-m3")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text = {key: text[key] for key in text if "index_" not in key and "layer_types" not in key}
    text |= {"sparse_attention_config": SPARSE, "moe_layer_freq": [0, 1, 1]}
    edit_config(folder, text_config=text | {"hidden_act": "swigluoai"})
    assert errors(model, folder).max() < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("deepseek-v3.2", "indexer_rope_interleave", True),
        ("deepseek-v3.2", "q_lora_rank", None),
        ("deepseek-v3.2", "index_head_dim", 4),
        ("deepseek-v3.2", "layer_types", ["full_attention"] * 3),
        ("glm5", "indexer_rope_interleave", False),
        ("glm5", "indexer_types", ["shared", "full", "full"]),
        ("glm5", "indexer_types", ["full", {}, "full"]),
        ("glm5", "indexer_types", "FS"),
        ("minimax-m3-text-tuned", "index_n_heads", 3),
        ("minimax-m3-text-tuned", "rotary_dim", 4),
        ("minimax-m3-text-tuned", "attention_output_gate", True),
        ("minimax-m3-text-tuned", "swiglu_beta", 0.0),
        ("minimax-m3-text-tuned", "sparse_attention_config", {"sparse_init_block": 1}),
        (
            "minimax-m3-text-tuned",
            "sparse_attention_config",
            SPARSE | {"sparse_attention_freq": []},
        ),
    ],
)
def test_other_maths_is_refused_by_name(variant, key, value, checkpoint):
    with pytest.raises(StartError, match=key):
        build_graph(config_of(checkpoint(variant)[1], **{key: value}))
