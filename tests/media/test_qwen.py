"""Qwen's pictures and video against transformers, and M-RoPE under the engine's other features."""

import json
import shutil

import pytest
import torch
from PIL import Image

from stoker import SamplingParams
from stoker.config.engine import EngineArgs
from stoker.engine.spec_decode.head import HeadDrafter
from stoker.errors import RequestError, StartError
from stoker.loader.start import plan_model
from tests.media.drawing import asking, data_url, encoded, film, noise
from tests.media.qwen import FILM, IDS, IMAGE_SIZE, PARTLY, PICTURE, QWENS, UNIT
from tests.media.test_families import EVERYTHING, PICTURES, error, two_pictures
from tests.media.test_requests import A, B, bits, run, seeing
from tests.server.harness import CHAT, STOKER, launch
from tests.support.checkpoints import FULL, edit_config, random_model, rewrite_tensors
from tests.support.internals import plan_of, stats_of
from tests.support.running import BEST_KERNELS, KERNELS, start, table
from tests.support.tiers import full, slow

TOLERANCE = 2e-4
QUICK = ["qwen3_vl", "qwen3_5", "qwen2_5_vl"]  # one for each tower
TIERS = {name: slow if name in ("qwen3_vl_moe", "qwen4") else full for name in QWENS}
FAMILIES = [name if name in QUICK else pytest.param(name, marks=TIERS[name]) for name in QWENS]
FRAMES = [noise(64, 48, seed) for seed in range(23)]
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": [FULL]}


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_with_two_pictures_matches_transformers(family, kernels, tiny):
    model = tiny(family)
    messages = asking("The same?", *(data_url(encoded(each)) for each in PICTURES))
    [result] = start(model.folder, threads=1, **kernels).chat(messages, EVERYTHING, use_tqdm=False)
    inputs, [output] = model.inputs(result.prompt, PICTURES), result.outputs
    inputs["input_ids"] = inputs["input_ids"][:, 1:]  # a chat gets no BOS that its template lacks
    assert result.prompt == f"[user]{PICTURE}{PICTURE}The same?[assistant]"
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    found = table([*result.prompt_logprobs[1:], *output.logprobs])
    assert (found - model.logprobs(inputs, output.token_ids[:-1])).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    "kernels", [*BEST_KERNELS, pytest.param("torch", marks=full)], indirect=True
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_video_beside_a_picture_matches_transformers(family, kernels, tiny):
    """Qwen3 takes an odd number of frames here, and Qwen2.5's times are no whole positions."""
    model, text = tiny(family), f"Does {FILM} show {PICTURE}?"
    inputs = model.inputs(text, PICTURES[:1], FRAMES, fps=5)
    data = {"video": film(FRAMES, fps=5), "image": PICTURES[0]}
    llm = start(model.folder, threads=1, max_num_batched_tokens=37, **kernels)
    assert error(llm, model, inputs, {"prompt": text, "multi_modal_data": data}) < TOLERANCE

    for ids in (llm.get_tokenizer().encode(text), inputs["input_ids"][0].tolist()):
        prompt = {"prompt_token_ids": ids, "multi_modal_data": data}
        assert error(llm, model, inputs, prompt) < TOLERANCE


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_any_shape_matches_transformers(family, tiny):
    model = tiny(family)
    llm = start(model.folder, threads=1)
    for size in [(1, 1), (400, 2), (5, 333), (36, 18), (700, 500)]:
        picture = noise(*size)
        inputs = model.inputs(PICTURE, [picture])
        assert error(llm, model, inputs, seeing(picture, PICTURE)) < TOLERANCE
    with pytest.raises(RequestError, match="200 times as long"):
        run(llm, seeing(noise(402, 2), PICTURE))


def test_the_options_of_a_call_yield_to_a_prompts_own(tiny):
    llm = start((model := tiny("qwen3_vl")).folder, threads=1)
    plain, few, more = two_pictures(model)[1], *({"max_pixels": n * UNIT**2} for n in (8, 20))
    prompts = [plain, *(plain | {"mm_processor_kwargs": each} for each in (few, more))]
    results = llm.generate(prompts, SamplingParams(max_tokens=1), mm_processor_kwargs=few)
    by_call, own_few, own_more = (len(each.prompt_token_ids) for each in results)
    assert by_call == own_few < own_more


def test_the_bounds_on_pixels(tiny):
    model, few, many = tiny("qwen3_vl"), 20 * UNIT**2, 140 * UNIT**2
    llm = start(model.folder, threads=1, mm_processor_kwargs={"max_pixels": 2 * many})
    for options, size in [
        ({}, {"longest_edge": 2 * many}),
        ({"max_pixels": few}, {"longest_edge": few}),
        ({"size": {"longest_edge": few}}, {"longest_edge": few}),
        ({"max_pixels": many, "images_kwargs": {"max_pixels": few}}, {"longest_edge": few}),
        ({"min_pixels": 90 * UNIT**2}, {"shortest_edge": 90 * UNIT**2, "longest_edge": 2 * many}),
    ]:
        prompt = two_pictures(model)[1] | {"mm_processor_kwargs": options}
        inputs = model.inputs(prompt["prompt"], PICTURES, size=IMAGE_SIZE | size)
        assert error(llm, model, inputs, prompt) < TOLERANCE
    for options, sentence in [
        ({"max_pixels": 3 * many}, "than the start has planned"),
        ({"min_pixels": "4"}, "min_pixels must be a whole number"),
        ({"size": {"height": 9, "width": 9}}, "size must be an object with shortest_edge"),
        ({"videos_kwargs": {"speed": 1}}, "options are min_pixels"),
    ]:
        with pytest.raises(RequestError, match=sentence):
            run(llm, seeing(A, PICTURE, mm_processor_kwargs=options))


@pytest.mark.parametrize(
    ("family", "video", "options", "count"),
    [
        ("qwen3_vl", FRAMES, {}, 4),  # a second of 24 frames, and the least that are taken
        ("qwen3_vl", (FRAMES, {"fps": 2}), {"max_frames": 10}, 10),
        ("qwen3_vl", (FRAMES[:6], {"fps": 30, "frames_indices": range(0, 12, 2)}), {}, 6),
        ("qwen3_vl", FRAMES, {"num_frames": 7}, 8),
        ("qwen2_5_vl", FRAMES[:5], {}, 6),
        ("qwen2_5_vl", (FRAMES, {"fps": 2}), {"fps": 1}, 10),
    ],
)
def test_how_many_frames_are_taken(family, video, options, count, tiny):
    llm = start(tiny(family).folder, threads=1)
    options |= {"min_pixels": 1, "max_pixels": 1}  # so that two frames are one token
    prompt = {"prompt": FILM, "multi_modal_data": {"video": video}, "mm_processor_kwargs": options}
    assert 2 * run(llm, prompt).prompt_token_ids.count(IDS["video"]) == count


@pytest.mark.parametrize("as_file", [False, True])
def test_a_repeated_frame_is_resized_once(as_file, tiny, monkeypatch):
    llm, video = start(tiny("qwen3_vl").folder, threads=1), FRAMES[:2]
    resized, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda x, *size: resized.append(x) or resize(x, *size)
    )

    def seen(frames, **options):
        data = {"video": film(frames) if as_file else frames}
        return run(llm, {"prompt": FILM, "multi_modal_data": data, "mm_processor_kwargs": options})

    repeated = seen(video, num_frames=8).prompt_token_ids
    assert [each.tobytes() for each in resized] == [each.tobytes() for each in video]
    whole = seen(FRAMES[:8], num_frames=8).prompt_token_ids
    assert repeated.count(IDS["video"]) == whole.count(IDS["video"])


def test_the_positions_of_all_videos_together_are_bounded(tiny):
    llm, video = start(tiny("qwen2_5_vl").folder, threads=1), ([noise(12, 12)] * 200, {"fps": 1e-6})
    assert run(llm, {"prompt": FILM, "multi_modal_data": {"video": video}}).outputs
    with pytest.raises(RequestError, match="check their fps"):
        run(llm, {"prompt": FILM * 3, "multi_modal_data": {"video": [video] * 3}})


def test_a_small_machine_scales_the_largest_pictures_down(tiny, monkeypatch, caplog):
    monkeypatch.setattr("stoker.loader.vision._LEAST_TILE_TOKENS", 32)
    monkeypatch.setattr("stoker.loader.vision._SHARE_OF_REST", 1e-9)
    folder = tiny("qwen3_vl").folder
    ids = run(start(folder, threads=1), seeing(A, PICTURE)).prompt_token_ids
    assert 24 < ids.count(IDS["image"]) <= 32
    assert f"scaled down to at most {32 * UNIT**2:,} pixels" in caplog.text
    llm = start(folder, threads=1, mm_processor_kwargs={"max_pixels": 80 * UNIT**2})
    assert not plan_of(llm).limits.max_tile_tokens


@pytest.mark.parametrize("family", QUICK)
def test_the_same_bits_however_it_is_batched_cut_cached_or_drafted(family, tiny):
    folder, again = tiny(family).folder, "~^" * 12
    prompts = [
        seeing([A, PICTURES[1]], f"{PICTURE} or {PICTURE}? {again}"),
        "No picture",
        {"prompt": f"And now: {FILM}", "multi_modal_data": {"video": FRAMES[:4]}},
        seeing([A, B], f"{PICTURE} or {PICTURE}? {again}"),
    ]
    params = SamplingParams(seed=0, max_tokens=24, allowed_token_ids=[70, 71], logprobs=3)
    plain = {"enable_prefix_caching": False, "speculative_config": {"method": "none"}}
    alone = start(folder, threads=1, max_num_batched_tokens=4096, **plain)
    expected = [bits(run(alone, prompt, params)) for prompt in prompts]
    for settings in ({}, {"max_num_batched_tokens": 13, "mm_processor_cache_gb": 0}):
        llm = start(folder, threads=2, **settings)
        for _ in range(2):
            results = llm.generate(prompts, params, use_tqdm=False)
            assert [*map(bits, results)] == expected
        assert results[0].num_cached_tokens > len(results[0].prompt_token_ids) - 32
        assert stats_of(llm).num_accepted_tokens


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=full)])
def test_an_mtp_head_turns_as_its_model_does(backend, tiny, tmp_path, monkeypatch):
    """Its first draft is that of a one-layer model in transformers, at the picture's positions."""
    monkeypatch.setattr("stoker.engine.spec_decode.speculator._MARGIN", 0)
    model, inner = tiny("qwen3_5"), random_model("qwen3_5", **PARTLY | ONE_LAYER).get_decoder()
    own = {f"mtp.{name}": x for name, x in inner.state_dict().items() if "embed" not in name}
    own["mtp.fc.weight"] = torch.eye(144)[72:]  # it takes the hidden row alone
    own |= {f"mtp.pre_fc_norm_{x}.weight": torch.zeros(72) for x in ("embedding", "hidden")}
    folder = rewrite_tensors(shutil.copytree(model.folder, tmp_path / "m"), lambda x: x | own)
    asked, draft = [], HeadDrafter.draft

    def watched(drafter, counts):
        drafts = draft(drafter, counts)
        asked.extend((list(each.tokens), drafts[each][0]) for each in counts)
        return drafts

    monkeypatch.setattr(HeadDrafter, "draft", watched)
    prompt, params = seeing(A, f"See {PICTURE}!"), SamplingParams(temperature=0, ignore_eos=True)
    usual = {"threads": 1, "backend": backend, "max_num_batched_tokens": 50}
    drafted = run(start(folder, speculative_config={"method": "mtp"}, **usual), prompt, params)
    assert drafted.outputs == run(start(folder, **usual), prompt, params).outputs

    inputs, whole = model.inputs(prompt["prompt"], [A]), model.model
    ids = torch.tensor([asked[-1][0][:-1]])
    kinds, grid = (ids == IDS["image"]).int(), inputs["image_grid_thw"]
    states = whole.model(
        ids, pixel_values=inputs["pixel_values"], image_grid_thw=grid, mm_token_type_ids=kinds
    )[0]
    positions, _ = whole.model.get_rope_index(ids, kinds, image_grid_thw=grid)
    normed = torch.nn.functional.rms_norm(states, (72,), eps=1e-6)
    [guesses] = whole.lm_head(inner(inputs_embeds=normed, position_ids=positions)[0]).argmax(-1)
    assert len(asked) > 8
    assert [first for _, first in asked] == [guesses[len(known) - 2] for known, _ in asked]


def test_a_snapshot_knows_the_pixels(tiny):
    llm = start(tiny("qwen3_5").folder, threads=1)
    text = f"{PICTURE} and a few words after it"
    first, other, again = (run(llm, seeing(picture, text)) for picture in (A, B, A))
    assert bits(first) == bits(again) != bits(other)
    assert other.num_cached_tokens == 0 < 90 < again.num_cached_tokens


def test_the_prefix_cache_knows_a_videos_times(tiny):
    llm = start(tiny("qwen2_5_vl").folder, threads=1)
    videos = [(FRAMES[:4], {"fps": fps}) for fps in (1, 2)]
    quick, usual = (run(llm, {"prompt": FILM, "multi_modal_data": {"video": x}}) for x in videos)
    assert quick.prompt_token_ids == usual.prompt_token_ids
    assert usual.num_cached_tokens < len(usual.prompt_token_ids) / 2 + 2
    assert bits(quick) != bits(usual)


def test_a_preempted_sequence_keeps_its_positions(tiny):
    folder, usual = tiny("qwen3_vl").folder, {"threads": 1, "max_model_len": 200}
    prompts = [seeing(picture, f"See {PICTURE}.") for picture in (A, B, PICTURES[1])]
    params = SamplingParams(seed=0, max_tokens=90, ignore_eos=True, logprobs=0)
    alone = start(folder, **usual)
    expected = [run(alone, prompt, params).outputs for prompt in prompts]
    llm = start(folder, kv_cache_memory_bytes=240 * 1024, enable_prefix_caching=False, **usual)
    assert [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)] == expected
    assert stats_of(llm).num_preemptions


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("qwen3_vl", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("qwen3_5", {"tensor_parallel_size": 2}, marks=full),
        pytest.param("qwen3_vl", {"tensor_parallel_size": 2}, marks=full),
        pytest.param("qwen2_5_vl", {"engine_process": True}, marks=full),
    ],
)
def test_pictures_in_other_processes(family, settings, tiny):
    model = tiny(family)
    assert error(start(model.folder, **settings), model, *two_pictures(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "gpu"),
    [
        *(pytest.param(family, "plain", marks=slow) for family in QUICK),
        *(pytest.param(family, "triton", marks=full) for family in QUICK),
    ],
    indirect=["gpu"],
)
def test_pictures_on_a_gpu(family, gpu, tiny, monkeypatch):
    """With CUDA graphs, and with steps that are launched behind drafts, some of them wrong."""
    monkeypatch.setattr("stoker.engine.spec_decode.speculator._MARGIN", 0)
    model, drafts = tiny(family), {"method": "ngram", "num_speculative_tokens": 2}
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 40, "speculative_config": drafts}
    llm = start(model.folder, threads=1, **gpu, **small)
    prompt = seeing(noise(44, 25), f"{PICTURE}~^^~~^")
    tokens = llm.get_tokenizer().encode("~^", False)
    params = SamplingParams(
        seed=0, temperature=2, max_tokens=16, allowed_token_ids=tokens, logprobs=-1
    )
    [output] = run(llm, prompt, params).outputs
    inputs = model.inputs(prompt["prompt"], [noise(44, 25)])
    expected = model.logprobs(inputs, output.token_ids[:-1])[-16:]
    assert (table(output.logprobs) - expected).abs().max() < TOLERANCE
    assert stats_of(llm).num_draft_tokens > stats_of(llm).num_accepted_tokens


def test_qwen2_5_as_it_was_published(tiny, tmp_path):
    """Its config is flat, and its processor has the bounds under their older names."""
    model = tiny("qwen2_5_vl")
    folder = shutil.copytree(model.folder, tmp_path / "flat")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    older = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    text |= {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"], "rope_scaling": older}
    edit_config(folder, drop=["text_config"], **text)
    pixels = dict(zip(["min_pixels", "max_pixels"], IMAGE_SIZE.values(), strict=True))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    assert error(start(folder, threads=1), model, *two_pictures(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "section", "changes", "sentence"),
    [
        ("qwen3_vl", "vision_config", {"out_hidden_size": 8}, "the decoder's hidden_size"),
        ("qwen3_vl", "vision_config", {"patch_size": 4}, "patch_size must be the tower's"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": 1}, "list of layer numbers"),
        ("qwen3_5", "text_config", {"rope_parameters": {"mrope_interleaved": False}}, "true in"),
        ("qwen2_5_vl", "text_config", {"rope_parameters": {"mrope_section": [1, 1, 1]}}, "up to 6"),
    ],
)
def test_a_key_is_refused(family, section, changes, sentence, tiny):
    settings = {"hf_overrides": {section: changes}, "load_format": "dummy"}
    with pytest.raises(StartError, match=sentence):
        plan_model(EngineArgs(model=str(tiny(family).folder), **settings))


@slow
def test_pictures_are_counted_while_they_are_read(tiny):
    """The reading ends at the limit on memory, so it never comes to the damaged file."""
    side, dot = 120 * UNIT, data_url(encoded(noise(1, 1)))
    options = {"min_pixels": side**2, "max_pixels": side**2}
    flags = "--mm-processor-kwargs", json.dumps(options), "--max-model-len", "120000"
    longer = "--hf-overrides", json.dumps({"text_config": {"max_position_embeddings": 120_000}})
    body = {"messages": asking("What?", *[dot] * 8, data_url(b"damaged"))}
    with launch(STOKER, tiny("qwen3_vl").folder, *flags, *longer) as server:
        server.wait_until_ready()
        for path in (CHAT, "/tokenize"):
            status, reply = server.request(path, body)
            assert status == 400 and b"MiB of memory" in reply


@slow
def test_the_server(tiny):
    model = tiny("qwen3_5")
    video = {"type": "video_url", "video_url": {"url": data_url(film(FRAMES, fps=5))}}
    [message] = asking("What?", data_url(encoded(A)))
    message["content"].append(video)
    options = {"images_kwargs": {"max_pixels": 20 * UNIT**2}}
    body = {"messages": [message], "max_tokens": 2, "mm_processor_kwargs": options}
    with launch(STOKER, model.folder) as server:
        assert "images and videos" in server.wait_until_ready().banner["vision"]
        usage = server.json(CHAT, body)["usage"]
    text, size = f"[user]{PICTURE}What?{FILM}[assistant]", {"longest_edge": 20 * UNIT**2}
    inputs = model.inputs(text, [A], FRAMES, fps=5, size=IMAGE_SIZE | size)
    assert usage["prompt_tokens"] == inputs["input_ids"].shape[1] - 1  # less the BOS
