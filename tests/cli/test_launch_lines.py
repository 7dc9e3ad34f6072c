"""Every launch flag of vLLM and SGLang does its job, says that it has none, or is refused."""

import re
import runpy
import shlex
import sys

import pytest

from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from tests.cli.test_parsing import changes

NGRAM = {"method": "ngram"}
TWO_IMAGES = {"limit_mm_per_prompt": {"image": 2, "video": 10}}

WORKING = {
    "--host 0.0.0.0 --port 9093": {"host": "0.0.0.0", "port": 9093},
    "--tokenizer t": {"tokenizer": "t"},
    "--tokenizer-path t": {"tokenizer": "t"},
    "--revision r --download-dir d": {"revision": "r", "download_dir": "d"},
    "--load-format dummy": {"load_format": "dummy"},
    "--served-model-name a b": {"served_model_name": ["a", "b"]},
    """--hf-overrides '{"a": 1}'""": {"hf_overrides": {"a": 1}},
    """--json-model-override-args '{"a": 1}'""": {"hf_overrides": {"a": 1}},
    """--rope-scaling '{"factor": 4}'""": {"hf_overrides": {"rope_scaling": {"factor": 4}}},
    "--seed 3": {"seed": 3},
    "--random-seed 3": {"seed": 3},
    "--dtype half": {"dtype": "float16"},
    "--max-model-len 25.6k": {"max_model_len": 25600},
    "--context-length 4K": {"max_model_len": 4096},
    "--gpu-memory-utilization 0.9": {"gpu_memory_utilization": 0.9},
    "--mem-fraction-static 0.8": {"mem_fraction_static": 0.8},
    "--enforce-eager": {"enforce_eager": True},
    "--disable-cuda-graph": {"enforce_eager": True},
    "--disable-decode-cuda-graph": {"enforce_eager": True},
    "--disable-overlap-schedule": {"async_scheduling": False},
    "--cuda-graph-max-bs 8": {"max_cudagraph_capture_size": 8},
    "--cuda-graph-bs 4 1": {"cudagraph_capture_sizes": [1, 4]},
    "--enable-deterministic-inference": {"batch_invariant": True},
    "--device rocm:1": {"device": "cuda:1"},
    "--kv-cache-memory-bytes 1G": {"kv_cache_memory_bytes": 2**30},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8_e4m3"},
    "--kv-cache-dtype fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "--kv-cache-dtype float16": {"kv_cache_dtype": "float16"},
    "--no-enable-prefix-caching": {"enable_prefix_caching": False},
    "--disable-radix-cache": {"enable_prefix_caching": False},
    "--max-num-seqs 8": {"max_num_seqs": 8},
    "--max-running-requests 8": {"max_num_seqs": 8},
    "--max-num-batched-tokens 2k": {"max_num_batched_tokens": 2000},
    "--chunked-prefill-size 64": {"max_num_batched_tokens": 64},
    "--scheduling-policy priority": {"scheduling_policy": "priority"},
    "-q awq_marlin": {"quantization": "awq"},
    "--quantization gptq_marlin": {"quantization": "gptq"},
    "--quantization compressed-tensors": {"quantization": "compressed-tensors"},
    "--quantization bitsandbytes": {"quantization": "bitsandbytes"},
    "--quantization fp8": {"quantization": "fp8"},
    "--quantization mxfp4": {"quantization": "mxfp4"},
    """--speculative-config '{"method": "ngram"}'""": {"speculative_config": NGRAM},
    "-sc.method ngram": {"speculative_config": NGRAM},
    "--speculative-model small --num-speculative-tokens 2": {
        "speculative_config": {"model": "small", "num_speculative_tokens": 2}
    },
    "--speculative-algorithm STANDALONE --speculative-draft-model-path small "
    "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4": {
        "speculative_config": {
            "method": "STANDALONE",
            "model": "small",
            "num_speculative_tokens": 3,
        }
    },
    "--structured-outputs-config.disable_any_whitespace true": {
        "structured_outputs_config": {"disable_any_whitespace": True}
    },
    "--chat-template t.jinja": {"chat_template": "t.jinja"},
    "--default-chat-template-kwargs.a 1": {"default_chat_template_kwargs": {"a": 1}},
    "--trust-request-chat-template": {"trust_request_chat_template": True},
    "--generation-config vllm": {"generation_config": "vllm"},
    "--sampling-defaults openai": {"generation_config": "vllm"},
    "--override-generation-config.top_k 2": {"override_generation_config": {"top_k": 2}},
    """--preferred-sampling-params '{"top_k": 2}'""": {"override_generation_config": {"top_k": 2}},
    "--max-logprobs -1": {"max_logprobs": -1},
    "--logprobs-mode raw_logits": {"logprobs_mode": "raw_logits"},
    "--enable-prompt-tokens-details": {"enable_prompt_tokens_details": True},
    "--enable-cache-report": {"enable_prompt_tokens_details": True},
    "--enable-log-requests": {"enable_log_requests": True},
    "--log-requests": {"enable_log_requests": True},
    "--uvicorn-log-level info": {"uvicorn_log_level": "info"},
    "--tool-call-parser hermes": {"tool_call_parser": "hermes"},
    "--reasoning-parser qwen3": {"reasoning_parser": "qwen3"},
    """--limit-mm-per-prompt '{"image": 2}'""": TWO_IMAGES,
    "--limit-mm-per-prompt image=2": TWO_IMAGES,
    "--limit-mm-data-per-request.image 2": TWO_IMAGES,
    """--mm-processor-kwargs '{"a": 1}'""": {"mm_processor_kwargs": {"a": 1}},
    "--allowed-local-media-path /data": {"allowed_local_media_path": "/data"},
    **{
        f"{flag} 2": {f"{kind}_parallel_size": 2}
        for kind, short in (("tensor", "tp"), ("pipeline", "pp"), ("data", "dp"))
        for flag in (f"--{kind}-parallel-size", f"-{short}", f"--{short}-size", f"--{short}")
    },
    "--distributed-executor-backend ray": {"distributed_executor_backend": "ray"},
    "--enable-expert-parallel": {"enable_expert_parallel": True},
    "-ep": {"enable_expert_parallel": True},
    "--ep-size 2": {"enable_expert_parallel": True},
    "--api-key a b": {"api_key": ["a", "b"]},
    "--root-path llm/": {"root_path": "/llm"},
    "--ssl-keyfile k --ssl-certfile c": {"ssl_keyfile": "k", "ssl_certfile": "c"},
    """--allowed-origins '["*"]' --allowed-methods '["GET"]' --allow-credentials""": {
        "allowed_origins": ["*"],
        "allowed_methods": ["GET"],
        "allow_credentials": True,
    },
    "--allowed-origins https://A.test:443/ http://b.test:3000": {
        "allowed_origins": ["https://a.test", "http://b.test:3000"]
    },
    "--allowed-hosts A.test:8443 *.b.test": {"allowed_hosts": ["a.test", "*.b.test"]},
    "--disable-log-stats": {"disable_log_stats": True},
    "--stream-output": {"incremental_streaming_output": True},
    "--task generate --convert none": {"runner": "generate", "convert": "none"},
    "--task embed": {"convert": "embed"},
    "--is-embedding": {"runner": "pooling"},
    "--enable-lora --max-loras-per-batch 4": {"enable_lora": True, "max_loras": 4},
    # These ask for what stoker does anyway.
    "--enable-prefix-caching --enable-chunked-prefill --block-size 16 --max-model-len auto": {},
    "--runner auto --task auto --tokenizer-mode auto": {},
    "--disable-log-requests --enable-metrics --grammar-backend llguidance --async-scheduling": {},
    "--enable-auto-tool-choice --enable-reasoning --root-path / --allowed-origins []": {},
}

WITHOUT_EFFECT = """
--trust-remote-code; --tokenizer-mode slow; --max-total-tokens 9000
--block-size 32; --page-size 1; --no-enable-chunked-prefill; --max-prefill-tokens 9000
--schedule-policy lpm
-O0; -O3; --compilation-config '{"mode": 3}'; -cc.mode=3
--attention-backend FLASH_ATTN; --disable-prefill-cuda-graph; --enable-torch-compile
--fully-sharded-loras; --speculative-eagle-topk 4; --grammar-backend xgrammar
--guided-decoding-backend outlines; --enable-sleep-mode; --enable-memory-saver
--weight-transfer-config '{"backend": "nccl"}'; --swap-space 4
--num-scheduler-steps 8
"""

REFUSED = """
--tokenizer-mode custom
--quantization hqq; --load-format pt; --enable-tower-connector-lora
--tool-parser-plugin p.py; --admin-api-key a; --enable-ssl-refresh
"""


def each_of(text):
    return re.split("; |\n", text.strip())


def name_of(flag):
    return re.match(r"[-a-zA-Z]+", flag)[0]


@pytest.mark.parametrize("flags", WORKING)
def test_a_flag_does_its_job(flags, caplog):
    found = changes(f"m {flags}")
    for derived in ("speculation", "structured_outputs"):
        found.pop(derived, None)
    assert found == WORKING[flags]
    assert caplog.messages == []


@pytest.mark.parametrize("flag", each_of(WITHOUT_EFFECT))
def test_a_flag_without_effect_says_so_in_one_line(flag, caplog):
    assert changes(f"m {flag}") == {}
    (notice,) = caplog.messages
    assert re.fullmatch(f"{name_of(flag)}.* has no effect: .+", notice)


def test_a_lora_flag_without_lora_says_so(caplog):
    changes("m --max-lora-rank 64")
    assert caplog.messages == ["--max-lora-rank has no effect: --enable-lora is not set."]


def test_a_cors_flag_without_origins_says_so(caplog):
    changes("m --allow-credentials")
    assert caplog.messages == ["--allow-credentials has no effect: --allowed-origins is empty."]


@pytest.mark.parametrize("flag", each_of(REFUSED))
def test_a_flag_that_matters_is_refused_by_name(flag):
    with pytest.raises(StartError, match=f"^{name_of(flag)}.* (is not supported:|must be one of) "):
        changes(f"m {flag}")


@pytest.mark.parametrize(
    ("module", "flags", "port"),
    [
        ("stoker.entrypoints.openai.api_server", "--model m", 8000),
        ("stoker.launch_server", "--model-path m", 30000),
        ("stoker.launch_server", "--model m --port 1", 1),
        ("stoker.launch_server", "--model-path m --config serve.yaml", 2),
    ],
)
def test_their_modules_serve_on_their_ports(module, flags, port, monkeypatch, tmp_path):
    served = []
    (tmp_path / "serve.yaml").write_text("port: 2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [module, *shlex.split(flags)])
    monkeypatch.setattr("stoker.server.run.serve", lambda *settings: served.extend(settings))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(module, run_name="__main__")
    assert (served[0].model, served[1].host, served[1].port) == ("m", "127.0.0.1", port)


def test_sizes_beside_a_count_of_media_say_that_they_have_no_effect(caplog):
    limits = {"image": {"count": 2, "width": 512}, "video": {"num_frames": 32}}
    args = EngineArgs("m", limit_mm_per_prompt=limits)
    assert args.limit_mm_per_prompt == {"image": 2, "video": 10}
    assert "image.width has no effect" in caplog.text
    assert "video.num_frames has no effect" in caplog.text
    with pytest.raises(StartError, match=r"video\.cuont"):
        EngineArgs("m", limit_mm_per_prompt={"video": {"cuont": 1}})
