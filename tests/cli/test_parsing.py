import re
import shlex

import pytest

from stoker.cli.commands import flag_table
from stoker.cli.parsing import parse
from stoker.config.engine import EngineArgs
from stoker.config.lora import LoraModule
from stoker.config.server import ServerArgs
from stoker.errors import StartError


def settings(line):
    keywords = parse(flag_table("serve"), shlex.split(line))
    return vars(ServerArgs(**keywords[ServerArgs])) | vars(EngineArgs(**keywords[EngineArgs]))


def changes(line):
    defaults = settings("m")
    return {name: value for name, value in settings(line).items() if value != defaults[name]}


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'serve.yaml'}"

    return write


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model other", {"model": "other"}),
        ("--model-path other", {"model": "other"}),
        ("--port 1 other", {"model": "other", "port": 1}),
        ("m --model m", {}),
        ("m --max_model-len=4K", {"max_model_len": 4096}),
        ("m --max-model-len -1", {}),
        ("m --max-model 1k", {"max_model_len": 1000}),
        ("m --port 1 --port 2", {"port": 2}),
        ("m --seed 7.0 --max-media-bytes 2.5e3", {"seed": 7, "max_media_bytes": 2500}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --no_enable_prefix", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching False", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching=false", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching --disable-radix-cache", {"enable_prefix_caching": False}),
        ("--strict m", {"strict": True}),
        ("m --served-model-name a b_c --port 1", {"served_model_name": ["a", "b_c"], "port": 1}),
        ("m --chat-template '- {{ a=b }}'", {"chat_template": "- {{ a=b }}"}),
        ("m -n 1 -dcp 1 --watermark 0.0 --moe-backend auto --disaggregation-mode null", {}),
        ("m --no-enable-dbo --sleep-on-idle --no-disable-custom-all-reduce", {}),
        ("m --hf-token --port 1", {"port": 1}),
        ("m --reasoning-config.reasoning_end_str </think>", {}),
        ("m -dpb ray", {"distributed_executor_backend": "ray"}),
        ("m --media-url-max-file-size-mb 2", {"max_media_bytes": 2 << 20}),
        ("m --tp 1 --dp 1 --ep 1 -tp 1 -pp=1", {}),
        (
            "m --hf_overrides.a_b.c-d 3 --hf-overrides.a_b.e=x.y --hf-overrides.f False",
            {"hf_overrides": {"a_b": {"c-d": 3, "e": "x.y"}, "f": False}},
        ),
        (
            """m --hf-overrides.a.b 1 --hf-overrides '{"a": {"b": 0, "c": 2}}'""",
            {"hf_overrides": {"a": {"b": 1, "c": 2}}},
        ),
        (
            "m --context-length 9 --random-seed 4 --enable-cache-report --log-requests",
            {
                "max_model_len": 9,
                "seed": 4,
                "enable_prompt_tokens_details": True,
                "enable_log_requests": True,
            },
        ),
    ],
)
def test_spellings(line, expected, caplog):
    assert changes(line) == expected
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "No model was given"),
        ("m --port", "--port needs a value"),
        ("m --port --strict", "--port needs a value"),
        ("m --port 70000", "--port must be a whole number from 0 to 65535, not '70000'"),
        ("m --seed 7.5", "--seed must be a whole number"),
        ("m --context-length x", "--context-length must be"),
        ("m --max-num 3", "--max-num could mean --max-num-batched-tokens, "),
        ("m --max-modle-len 3", "did you mean --max-model-len?"),
        ("m --no-enable-prefix-cache", "did you mean --no-enable-prefix-caching?"),
        ("m --trust-remot-code", "did you mean --trust-remote-code?"),
        ("m --log-requests-enable", "did you mean --log-requests?"),
        ("m --foo-backend a", "--foo-backend is not a flag of `serve`."),
        ("m --hicache-s 1", "--hicache-s could mean --hicache-size, "),
        ("m --disaggregation-mode prefill", "--disaggregation-mode prefill is not supported: "),
        ("m --fingerprint-mode none", "--fingerprint-mode none is not supported: "),
        ("m --masked-token-ids 1 2", "--masked-token-ids is not supported: "),
        ("m --reasoning-config.reasoning_end_str Done", "the markers of reasoning are those of"),
        ("m --headless", "--headless is not supported: "),
        ("m --ctx-size 8", "--ctx-size is a flag of llama.cpp: use --max-model-len."),
        ("m -ngl 99", "-ngl is a flag of llama.cpp"),
        ("m --zzz", "--zzz is not a flag of `serve`."),
        ("m --port.a 1", "--port is not a JSON flag"),
        ("m --hf-overrides. 1", "empty key"),
        ("m --hf-overrides {a:1}", "--hf-overrides must be a JSON object"),
        ("m --hf-overrides {a:1} --hf-overrides.b 2", "--hf-overrides must be a JSON object"),
        ("m --strict=2", "--strict must be true or false"),
        ("m --config /no/such.yaml", "/no/such.yaml: No such file"),
    ],
)
def test_mistakes_name_their_cause(line, message):
    with pytest.raises(StartError, match=re.escape(message)):
        settings(line)


def test_flags_with_no_effect_take_their_own_words_and_say_so(config, caplog):
    line = "--enable-dbo m --moe-backend triton --numa-node 0 1 -ac.a.b 1 --trust-remote"
    assert changes(f"{line} {config('hicache_ratio: 2')}") == {}
    assert [message.partition(" has no effect: ")[0] for message in caplog.messages] == [
        *("--hicache-ratio", "--enable-dbo", "--moe-backend triton", "--numa-node"),
        *("--trust-remote-code", "-ac"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_holds_flags(config, encoding):
    text = """
        model: café
        revision: 1.10
        seed: 010
        max_model_len: 1k
        served-model-name: [2024, no]
        enable-prefix-caching: off
        tokenizer:
        hf-overrides: {rope_theta: 1e6}
        hf-overrides.x: [1]
    """
    assert changes(config(text.replace("\n", "\r\n"), encoding)) == {
        "model": "café",
        "revision": "1.10",
        "seed": 10,
        "max_model_len": 1000,
        "served_model_name": ["2024", "no"],
        "enable_prefix_caching": False,
        "hf_overrides": {"rope_theta": 1e6, "x": [1]},
    }


@pytest.mark.parametrize(
    "modules",
    [
        "[{name: 2024, path: p}, {name: no, path: 1.10, base_model_name: null}]",
        "\n- lora_name: 2024\n  lora_path: p\n  pinned: true\n- no=1.10",
        "\n- &first {name: 2024, path: p}\n- {<<: *first, name: no, path: 1.10}",
        "{2024: p, no: 1.10}",
        "\n- 2024: p\n- no: 1.10",
        """'[{"name": "2024", "path": "p"}, "no=1.10"]'""",
    ],
)
def test_adapters_in_a_config_file(config, modules):
    found = settings(f"m {config(f'lora-modules: {modules}')}")["lora_modules"]
    assert found == [LoraModule("2024", "p"), LoraModule("no", "1.10")]


@pytest.mark.parametrize("blank", ["", "#s3cret", "null", "~", "''", "[]"])
@pytest.mark.parametrize(
    "flag",
    [
        *("api-key", "ssl-certfile", "ssl-cert-reqs", "allowed-hosts"),
        *("allowed-methods", "allowed-headers", "allowed-media-domains", "watermark-config"),
    ],
)
def test_a_blank_in_a_config_file_switches_no_guard_off(config, flag, blank):
    with pytest.raises(StartError, match=f"line 1: {flag} (is blank|must be)"):
        settings(f"m {config(f'{flag}: {blank}')}")


@pytest.mark.parametrize(
    "flags", ["--api-key ''", "--api-key=", "--api-key ' '", "--api-key a ''", "--allowed-hosts []"]
)
def test_a_blank_on_the_command_line_switches_no_guard_off(flags):
    with pytest.raises(StartError, match="blank"):
        settings(f"m {flags}")


def test_false_names_no_unix_socket(config):
    assert settings(f"m {config('uds: false')}")["uds"] is None


@pytest.mark.parametrize("key", ["#s3cret", "&s3cret", "*s3cret", "!s3cret", "\n- a\n- #s3cret"])
def test_a_key_that_yaml_takes_for_its_own_syntax_is_refused_and_not_shown(config, key):
    with pytest.raises(StartError) as refusal:
        settings(f"m {config(f'api-key: {key}')}")
    assert "s3cret" not in str(refusal.value).partition("serve.yaml")[2]


def test_merge_keys_give_way_to_the_lines_beside_them(config):
    text = """
        <<: [{port: 1}, {port: 2, host: h}]
        models:
          - &first {model: a, max-model-len: 8, seed: 3}
          - {model: b, max_model_len: 9, <<: *first}
    """
    keywords = parse(flag_table("serve"), config(text).split())
    assert keywords[ServerArgs] == {"--port": "1", "--host": "h"}
    models = [EngineArgs(**each[EngineArgs]) for each in keywords.models]
    assert [(x.model, x.max_model_len, x.seed) for x in models] == [("a", 8, 3), ("b", 9, 3)]


def test_the_command_line_wins_over_the_file(config):
    saved = config("model: a\nport: 1\ncontext-length: 5\ndisable-radix-cache: true\ntp: 2")
    line = f"b --max-model-len 6 --enable-prefix-caching --tensor-parallel-size 1 {saved}"
    assert changes(line) == {"model": "b", "port": 1, "max_model_len": 6}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nprot: 2", "line 2: prot is not a flag of `serve`; did you mean --port?"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("port: many", "line 1: port must be"),
        ("port: [1, 2]", "line 1: port must be"),
        ("a:\n\tb: 1", "line 2: not valid YAML"),
        ("port:\xa01\nhost: a", "no-break spaces"),
        ("- port", "lines of the form `flag: value`"),
        ("config: other.yaml", "cannot name another"),
        ("host: !!python/name:os.sep", "not a plain value"),
        ("port: \0", "not YAML text"),
        ("middleware: k", "--middleware is not supported"),
        ("<<: 1", "`<<` takes a map"),
    ],
)
def test_mistakes_in_a_config_file(config, text, message):
    with pytest.raises(StartError, match=re.escape(message)):
        settings(f"m {config(text)}")


def test_a_command_of_one_model_refuses_a_second():
    with pytest.raises(StartError, match="one model, but got 'm' and 'n'"):
        parse(flag_table("chat"), ["m", "n"])
