import argparse
import dataclasses
import enum
import pickle
import re
from collections import Counter
from pathlib import Path

import pytest

from stoker.config import PoolerConfig, foreign
from stoker.config.engine import EngineArgs
from stoker.config.flags import keyword_of
from stoker.config.foreign import foreign_flags
from stoker.config.server import ServerArgs
from stoker.errors import StartError


class TorchDtype(enum.Enum):
    half = 1

    def __str__(self):
        return "torch.float16"


@pytest.mark.parametrize(
    ("keywords", "field", "expected"),
    [
        ({"dtype": "half"}, "dtype", "float16"),
        ({"dtype": "float"}, "dtype", "float32"),
        ({"dtype": TorchDtype.half}, "dtype", "float16"),
        ({"max_model_len": -1}, "max_model_len", None),
        ({"max_model_len": "auto"}, "max_model_len", None),
        ({"max_model_len": "25.6k"}, "max_model_len", 25600),
        ({"context_length": "32K"}, "max_model_len", 32768),
        ({"kv_cache_memory_bytes": 2e9}, "kv_cache_memory_bytes", 2 * 10**9),
        ({"kv_cache_memory_bytes": "4.35g"}, "kv_cache_memory_bytes", 4_350_000_000),
        ({"seed": None}, "seed", 0),
        ({"tokenizer": Path("a/b")}, "tokenizer", "a/b"),
        ({"download_dir": "~/x"}, "download_dir", str(Path.home() / "x")),
        ({"disable_radix_cache": True}, "enable_prefix_caching", False),
        ({"enable_multimodal": False}, "language_model_only", True),
        ({"quantization": "auto_awq"}, "quantization", "awq"),
        ({"sampling_defaults": "openai"}, "generation_config", "vllm"),
        ({"hf_overrides": {"a": 1}, "rope_theta": 5}, "hf_overrides", {"a": 1, "rope_theta": 5}),
    ],
)
def test_keywords_are_normalised(keywords, field, expected):
    assert getattr(EngineArgs("m", **keywords), field) == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"max_num_seqs": 0},
        {"max_num_seqs": True},
        {"max_num_seqs": 1.5},
        {"max_model_len": "1.5K"},
        {"max_model_len": 0},
        {"gpu_memory_utilization": 90},
        {"gpu_memory_utilization": float("nan")},
        {"gpu_memory_utilization": 10**400},
        {"dtype": "int8"},
        {"hf_overrides": "[1]"},
        {"hf_overrides": lambda config: config},
        {"enable_prefix_caching": "maybe"},
        {"tokenizer": 3},
    ],
)
def test_a_wrong_value_names_its_keyword(keywords):
    with pytest.raises(StartError, match=f"^{next(iter(keywords))} must be "):
        EngineArgs("m", **keywords)


def test_a_mistyped_keyword_gets_a_suggestion():
    with pytest.raises(StartError, match=r"did you mean max_model_len\?"):
        EngineArgs("m", max_model_length=8)


@pytest.mark.parametrize("keyword", ["n", "foo_backend", "spam_config", "enable_foo"])
def test_a_keyword_that_is_no_near_miss_gets_none(keyword):
    with pytest.raises(StartError, match=rf"^Unknown setting '{keyword}'\.$"):
        EngineArgs("m", **{keyword: 1})


def test_each_keyword_without_effect_gets_one_notice(caplog):
    args = EngineArgs("m", trust_remote_code=True, block_size=32, enable_chunked_prefill=False)
    assert args == EngineArgs("m")
    assert [message.partition(" has no effect: ")[0] for message in caplog.messages] == [
        "trust_remote_code",
        "block_size=32",
        "enable_chunked_prefill=False",
    ]


def test_neutral_values_pass_in_silence(caplog):
    neutral = {"enforce_eager": False, "quantization": None, "tensor_parallel_size": 1}
    neutral |= {"kv_cache_dtype": "auto", "block_size": 16, "enable_lora": False, "swap_space": 0}
    neutral |= {"disable_log_stats": True, "disable_log_requests": True, "hf_token": True}
    assert EngineArgs("m", **neutral) == EngineArgs("m")
    assert caplog.messages == []


def test_the_harmless_flags_of_vllms_recipes_stop_no_start(caplog):
    silent = {
        "media_io_kwargs": '{"video": {"num_frames": -1}}',
        "reasoning_config": {"reasoning_parser": "qwen3", "reasoning_start_str": ""},
        "lora_modules": '{"name": "a", "path": "b", "is_3d_lora_weight": true}',
    }
    noticed = {"config_format": "mistral", "disable_sliding_window": True, "spec_method": "dfly"}
    args = EngineArgs("m", load_format="mistral", **silent, **noticed)
    assert args.reasoning_parser == "qwen3" and args.lora_modules[0].path == "b"
    assert (args.load_format, args.speculation) == ("auto", None)
    assert ["has no effect" in message for message in caplog.messages] == [True] * 4


def test_media_io_kwargs_set_the_frames_and_the_limit_on_bytes():
    given = {"video": {"num_frames": 8, "max_filesize_mb": 3}, "image": {"max_filesize_mb": 2}}
    args = EngineArgs("m", mm_processor_kwargs={"max_pixels": 9}, media_io_kwargs=given)
    assert args.mm_processor_kwargs == {"max_pixels": 9, "num_frames": 8}
    assert args.max_media_bytes == 3 << 20
    with pytest.raises(StartError, match=r"it has image\.fps"):
        EngineArgs("m", media_io_kwargs={"image": {"fps": 1}})


@pytest.mark.parametrize("other", [{"revision": None}, {"revision": "b"}, {"tokenizer": "t"}])
def test_a_tokenizers_revision_may_only_repeat_the_models(other):
    pinned = {"revision": "a", "tokenizer_revision": "a"}
    assert EngineArgs("m", **pinned).revision == "a"
    with pytest.raises(StartError, match="may only repeat"):
        EngineArgs("m", **pinned | other)


@pytest.mark.parametrize("form", ["string", "openai"])
def test_a_content_format_says_that_it_has_no_effect(form, caplog):
    ServerArgs(chat_template_content_format=form)
    assert "has no effect" in caplog.text


def test_responses_are_not_stored_against_a_flag():
    assert ServerArgs(enable_response_store=False).responses_store_bytes == 0
    assert ServerArgs(enable_response_store=True) == ServerArgs()


def test_a_refusal_comes_alone(caplog):
    with pytest.raises(StartError, match="tokenizer_mode='custom' is not supported"):
        EngineArgs("m", trust_remote_code=True, tokenizer_mode="custom")
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("group", "keywords"),
    [
        (EngineArgs, {"model": "m", "hf_token": "s3cret\nmore"}),
        (EngineArgs, {"model": "m", "watermark_config": {"key": "s3cret"}}),
        (ServerArgs, {"admin_api_key": "s3cret"}),
        (ServerArgs, {"api_key": "s3cret\nmore"}),
    ],
)
def test_a_refusal_shows_no_secret(group, keywords):
    with pytest.raises(StartError, match=r"is not supported|must be") as refusal:
        group(**keywords)
    assert "s3cret" not in str(refusal.value)


def test_a_token_is_in_no_repr():
    args = pickle.loads(pickle.dumps(EngineArgs("m", hf_token=" s3cret\n")))
    assert args.hf_token == "s3cret"
    assert "s3cret" not in f"{args} {dataclasses.asdict(args)}"


@pytest.mark.parametrize("key", ["none", "false", "0"])
def test_no_key_is_taken_for_the_lack_of_one(key):
    assert ServerArgs(api_key=key).api_key == [key]


def test_an_authority_that_checks_no_client_says_so(caplog):
    ServerArgs(ssl_ca_certs="ca.pem")
    assert "--ssl-ca-certs has no effect" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"speculative_config": '{"method": "suffix"}'}, {"method": "suffix", "model": None}),
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, {"method": "mtp", "model": None}),
        ({"speculative_algorithm": "NEXTN"}, {"method": "mtp"}),
        ({"speculative_algorithm": "EAGLE"}, {"method": "mtp"}),
        (
            {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": "head"},
            {"method": "eagle3", "model": "head"},
        ),
        ({"speculative_config": {"model": "small"}}, {"method": "draft_model", "model": "small"}),
        (
            {"speculative_model": "[ngram]", "ngram_prompt_lookup_max": 1},
            {"method": "ngram", "model": None, "prompt_lookup_min": 1, "prompt_lookup_max": 1},
        ),
        (
            {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4},
            {"method": "ngram", "num_speculative_tokens": 3},
        ),
    ],
)
def test_every_spelling_of_speculation(keywords, expected):
    assert vars(EngineArgs("m", **keywords).speculation).items() >= expected.items()


@pytest.mark.parametrize(
    ("config", "sentence"),
    [
        ({"methd": "ngram"}, "did you mean method"),
        ({"method": "guess"}, "method must be one of"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "model": "small"}, "takes no model"),
        ({"num_speculative_tokens": 3}, "give a method"),
        ({"method": "eagle3"}, "eagle3 needs a model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "is above"),
    ],
)
def test_a_wrong_speculative_config(config, sentence):
    with pytest.raises(StartError, match=f"^--speculative-config: .*{sentence}"):
        EngineArgs("m", speculative_config=config)


def test_a_method_that_stoker_lacks_costs_only_speed(caplog):
    config = {"method": "eagle", "model": "heads"}
    assert EngineArgs("m", speculative_config=config).speculation is None
    assert "eagle has no effect" in caplog.text
    with pytest.raises(StartError, match="eagle is not supported"):
        EngineArgs("m", speculative_config=config, strict=True)


def test_options_of_structured_output(caplog):
    config = {"backend": "xgrammar", "disable_additional_properties": True}
    args = EngineArgs(
        "m", structured_outputs_config=config, constrained_json_disable_any_whitespace=True
    )
    assert args.structured_outputs.disable_any_whitespace
    assert args.structured_outputs.disable_additional_properties
    [notice] = caplog.messages
    assert "'xgrammar' has no effect" in notice


def test_a_key_in_the_environment_is_the_default(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\n")
    assert ServerArgs().api_key == ["s3cret"]
    assert ServerArgs(api_key="other").api_key == ["other"]
    assert "s3cret" not in repr(ServerArgs())


def test_the_environment_gives_the_default_isa(monkeypatch):
    monkeypatch.setenv("STOKER_ISA", "portable")
    assert EngineArgs("m").isa == "portable"
    assert EngineArgs("m", isa="avx2").isa == "avx2"
    monkeypatch.setenv("STOKER_ISA", "sse")
    with pytest.raises(StartError, match="STOKER_ISA must be one of"):
        EngineArgs("m")


def test_settings_go_round_through_their_attributes(caplog):
    pooling = PoolerConfig(pooling_type="MEAN")
    args = EngineArgs("m", pooler_config=pooling, spec_method="ngram", lora_modules=["a=b"])
    assert args.pooler == pooling
    assert EngineArgs(**vars(args)) == EngineArgs(**dataclasses.asdict(args)) == args
    assert caplog.messages == []


def test_a_scripts_own_parser(caplog, capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("-n", dest="count", type=int)
    EngineArgs.add_cli_args(parser).set_defaults(model="m", enforce_eager=True)
    parser.add_argument("--strict", dest="level")
    bare = vars(parser.parse_args([]))
    assert (bare.pop("count"), bare.pop("level"), bare["seed"]) == (None, None, 0)
    assert EngineArgs(**bare) == EngineArgs("m", enforce_eager=True)
    assert caplog.messages == []

    line = "-n 5 --strict high -tp 2 --max-model-len 4K --no-enforce-eager --disable-radix-cache"
    read = parser.parse_args(f"{line} --lora-modules a=b c=d --trust-remote-code -O3".split())
    assert (read.count, read.level, read.max_model_len) == (5, "high", 4096)
    assert EngineArgs.from_cli_args(read) == EngineArgs(
        "m",
        tp=2,
        max_model_len=4096,
        enable_prefix_caching=False,
        lora_modules={"a": "b", "c": "d"},
    )
    assert [each.split()[0] for each in caplog.messages] == [
        "trust_remote_code",
        "optimization_level",
    ]
    assert "--max-model-len N" in parser.format_help()
    with pytest.raises(SystemExit):
        parser.parse_args(["--seed", "x"])
    assert "--seed must be a whole number" in capsys.readouterr().err


def test_a_scripts_own_backend_and_task_are_not_the_engines():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    assert (
        EngineArgs.from_cli_args(parser.parse_args(["--model=m", "--backend=cpu"])).backend == "cpu"
    )
    parser.add_argument("--backend", default="vllm")
    parser.add_argument("--task", default="gsm8k")
    assert EngineArgs.from_cli_args(parser.parse_args(["--model=m"])) == EngineArgs("m")


def test_replace_checks_again():
    args = EngineArgs("m", hf_overrides={"a": 1})
    assert dataclasses.replace(args, seed=3) == EngineArgs("m", seed=3, hf_overrides={"a": 1})
    with pytest.raises(StartError):
        dataclasses.replace(args, threads=0)


@pytest.mark.parametrize("group", [EngineArgs, ServerArgs])
def test_no_name_has_two_rows(group):
    """A flag that starts to work must leave the table of foreign flags."""
    flags = {*group.flags(), *foreign_flags(group).values()}
    keywords = [keyword_of(name) for flag in flags for name in flag.names]
    assert [keyword for keyword, count in Counter(keywords).items() if count > 1] == []


def test_the_table_of_foreign_flags_is_well_formed():
    text = (Path(foreign.__file__).with_name("foreign_flags.txt")).read_text()
    word = r"(--)?(\[no-\])?\w[\w-]*(\|-[\w-]+|\|\w+)*(=(\.\.\.|[\w,/-]*))?"
    for line in text.splitlines():
        assert re.fullmatch(rf"|#.*|\[\w+\]|(no effect|refused): .*[^.]|   ( {word})+", line)
    for section in re.split(r"^\[", re.sub(r"(?m)^[#\w].*", "", text), flags=re.MULTILINE):
        names = re.findall(r"[ |]([^\s|=]+)", section)
        assert [name for name, count in Counter(names).items() if count > 1] == []
