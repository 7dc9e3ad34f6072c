# What docs/public.md promises. Entries are added by `python -m tests.public.surface`, and one that
# has been released is never removed or narrowed.

python:
  stoker.__version__: ''
  stoker.AsyncEngineArgs: EngineArgs
  stoker.AsyncLLM: AsyncLLM
  stoker.AsyncLLMEngine: AsyncLLM
  stoker.ClassificationRequestOutput: ClassificationRequestOutput PoolingRequestOutput
  stoker.CompletionOutput: CompletionOutput
  stoker.EmbeddingRequestOutput: EmbeddingRequestOutput PoolingRequestOutput
  stoker.EngineArgs: EngineArgs
  stoker.EngineError: EngineError StokerError RuntimeError
  stoker.LLM: LLM
  stoker.LoRARequest: LoRARequest
  stoker.Logprob: Logprob
  stoker.PoolingParams: PoolingParams
  stoker.PoolingRequestOutput: PoolingRequestOutput
  stoker.RequestError: RequestError StokerError ValueError
  stoker.RequestOutput: RequestOutput
  stoker.RequestOutputKind: RequestOutputKind
  stoker.SamplingParams: SamplingParams
  stoker.ScoringRequestOutput: ScoringRequestOutput PoolingRequestOutput
  stoker.StartError: StartError StokerError ValueError
  stoker.StokerError: StokerError
  stoker.TextPrompt: TextPrompt
  stoker.TokensPrompt: TokensPrompt
  stoker.lora.request.LoRARequest: LoRARequest
  stoker.outputs.ClassificationOutput: ClassificationOutput
  stoker.outputs.ClassificationRequestOutput: ClassificationRequestOutput PoolingRequestOutput
  stoker.outputs.CompletionOutput: CompletionOutput
  stoker.outputs.EmbeddingOutput: EmbeddingOutput
  stoker.outputs.EmbeddingRequestOutput: EmbeddingRequestOutput PoolingRequestOutput
  stoker.outputs.Logprob: Logprob
  stoker.outputs.PoolingOutput: PoolingOutput
  stoker.outputs.PoolingRequestOutput: PoolingRequestOutput
  stoker.outputs.RequestMetrics: RequestMetrics
  stoker.outputs.RequestOutput: RequestOutput
  stoker.outputs.ScoringOutput: ScoringOutput
  stoker.outputs.ScoringRequestOutput: ScoringRequestOutput PoolingRequestOutput
  stoker.pooling_params.PoolingParams: PoolingParams
  stoker.sampling_params.GuidedDecodingParams: GuidedDecodingParams
  stoker.sampling_params.RequestOutputKind: RequestOutputKind
  stoker.sampling_params.SamplingParams: SamplingParams
  stoker.sampling_params.StructuredOutputsParams: StructuredOutputsParams
  AsyncLLM.__init__: (engine_args)
  AsyncLLM.abort: (request_id) awaited
  AsyncLLM.add_lora: (lora_request) awaited
  AsyncLLM.check_health: () awaited
  AsyncLLM.encode: (prompt, pooling_params, request_id, *, lora_request=None, priority=0, truncate_prompt_tokens=None,
    tokenization_kwargs=None) streams
  AsyncLLM.from_engine_args: (engine_args)
  AsyncLLM.generate: (prompt, sampling_params, request_id, *, lora_request=None, priority=0)
    streams
  AsyncLLM.get_tokenizer: ()
  AsyncLLM.get_weight_version: () awaited
  AsyncLLM.is_paused: () awaited
  AsyncLLM.is_sleeping: () awaited
  AsyncLLM.list_loras: () awaited
  AsyncLLM.pause_generation: (*, mode='abort', clear_cache=True) awaited
  AsyncLLM.remove_lora: (lora_id) awaited
  AsyncLLM.reset_prefix_cache: () awaited
  AsyncLLM.resume_generation: () awaited
  AsyncLLM.shutdown: ()
  AsyncLLM.sleep: (level=1, mode='abort') awaited
  AsyncLLM.update_weights: (weights, *, version=None, mode='wait') awaited
  AsyncLLM.wake_up: (tags=None) awaited
  ClassificationOutput: probs num_classes
  ClassificationRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished
    weight_version
  CompletionOutput: index text token_ids cumulative_logprob logprobs finish_reason stop_reason
  CompletionOutput.finished: ()
  EmbeddingOutput: embedding hidden_size
  EmbeddingRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished weight_version
  EngineArgs.__init__: (model=None, **keywords)
  GuidedDecodingParams: json regex choice grammar json_object structural_tag disable_any_whitespace
    disable_additional_properties whitespace_pattern disable_fallback backend
  GuidedDecodingParams.__init__: (json=None, regex=None, choice=None, grammar=None, json_object=None,
    backend=None, *, structural_tag=None, disable_any_whitespace=False, disable_additional_properties=False,
    whitespace_pattern=None, disable_fallback=False)
  LLM.__init__: (model, **engine_args)
  LLM.chat: (messages, sampling_params=None, use_tqdm=True, lora_request=None, *, chat_template=None,
    add_generation_prompt=True, continue_final_message=False, tools=None, chat_template_kwargs=None,
    mm_processor_kwargs=None)
  LLM.classify: (prompts, *, pooling_params=None, **options)
  LLM.embed: (prompts, *, pooling_params=None, **options)
  LLM.encode: (prompts, pooling_params=None, *, pooling_task=None, use_tqdm=True, lora_request=None,
    truncate_prompt_tokens=None, tokenization_kwargs=None)
  LLM.generate: (prompts, sampling_params=None, *, use_tqdm=True, lora_request=None, priority=None)
  LLM.get_default_sampling_params: ()
  LLM.get_tokenizer: ()
  LLM.get_weight_version: ()
  LLM.is_paused: ()
  LLM.is_sleeping: ()
  LLM.pause_generation: (*, mode='abort', clear_cache=True)
  LLM.reset_prefix_cache: ()
  LLM.resume_generation: ()
  LLM.score: (data_1, data_2, *, pooling_params=None, use_tqdm=True, lora_request=None, truncate_prompt_tokens=None,
    tokenization_kwargs=None)
  LLM.sleep: (level=1, mode='abort')
  LLM.update_weights: (weights, *, version=None, mode='wait')
  LLM.wake_up: (tags=None)
  LoRARequest: lora_name lora_int_id lora_path base_model_name load_inplace adapter_id name
    path
  LoRARequest.__init__: (lora_name, lora_int_id, lora_path='', base_model_name=None, load_inplace=False)
  Logprob: logprob rank decoded_token
  PoolingOutput: data
  PoolingParams: dimensions use_activation normalize truncate_prompt_tokens truncation_side
    prompt_name task extra_kwargs
  PoolingParams.__init__: (*, dimensions=None, use_activation=None, normalize=None, truncate_prompt_tokens=None,
    truncation_side=None, prompt_name=None, task=None, extra_kwargs=None)
  PoolingParams.clone: ()
  PoolingRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished weight_version
  RequestError: param
  RequestMetrics: arrival_time first_scheduled_time first_token_time last_token_time
  RequestOutput: request_id prompt prompt_token_ids prompt_logprobs outputs finished metrics
    num_cached_tokens weight_version lora_request
  RequestOutputKind: CUMULATIVE DELTA FINAL_ONLY
  SamplingParams: n temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty
    seed max_tokens min_tokens thinking_token_budget stop stop_token_ids ignore_eos include_stop_str_in_output
    logprobs prompt_logprobs logit_bias allowed_token_ids bad_words detokenize skip_special_tokens
    spaces_between_special_tokens truncate_prompt_tokens output_kind structured_outputs guided_decoding
    logits_processors logprob_token_ids repetition_detection extra_args stream_interval flat_logprobs
    skip_clone skip_reading_prefix_cache prompt_logprob_token_ids prompt_logprob_start routed_experts_prompt_start
    trace_decode_token_ids watermarking
  SamplingParams.__init__: (*, n=1, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, presence_penalty=0.0,
    frequency_penalty=0.0, repetition_penalty=1.0, seed=None, max_tokens=16, min_tokens=0, thinking_token_budget=None,
    stop=None, stop_token_ids=None, ignore_eos=False, include_stop_str_in_output=False, logprobs=None,
    prompt_logprobs=None, logit_bias=None, allowed_token_ids=None, bad_words=None, detokenize=True,
    skip_special_tokens=True, spaces_between_special_tokens=True, truncate_prompt_tokens=None,
    output_kind=RequestOutputKind.CUMULATIVE, structured_outputs=None, guided_decoding=None,
    logits_processors=None, logprob_token_ids=None, repetition_detection=None, extra_args=None,
    stream_interval=None, flat_logprobs=None, skip_clone=None, skip_reading_prefix_cache=None,
    prompt_logprob_token_ids=None, prompt_logprob_start=None, routed_experts_prompt_start=None,
    trace_decode_token_ids=None, watermarking=None)
  SamplingParams.clone: ()
  ScoringOutput: score
  ScoringRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished weight_version
  StartError: problems
  StructuredOutputsParams: json regex choice grammar json_object structural_tag disable_any_whitespace
    disable_additional_properties whitespace_pattern disable_fallback
  StructuredOutputsParams.__init__: (json=None, regex=None, choice=None, grammar=None, json_object=None,
    *, structural_tag=None, disable_any_whitespace=False, disable_additional_properties=False,
    whitespace_pattern=None, disable_fallback=False)
  TextPrompt: cache_salt multi_modal_data mm_processor_kwargs prompt
  TokensPrompt: cache_salt multi_modal_data mm_processor_kwargs prompt_token_ids
  tokenizer: bos_token bos_token_id chat_template eos_token eos_token_id pad_token pad_token_id
    special_tokens_map
  tokenizer.__call__: (text, add_special_tokens=True)
  tokenizer.__len__: ()
  tokenizer.apply_chat_template: (conversation, tools=None, *, chat_template=None, add_generation_prompt=False,
    continue_final_message=False, tokenize=True, **variables)
  tokenizer.batch_decode: (sequences, skip_special_tokens=False)
  tokenizer.convert_ids_to_tokens: (ids)
  tokenizer.convert_tokens_to_ids: (tokens)
  tokenizer.decode: (token_ids, skip_special_tokens=False)
  tokenizer.encode: (text, add_special_tokens=True)
  tokenizer.get_vocab: ()

commands:
  stoker serve: ServerArgs EngineArgs CommonArgs
  stoker chat: ChatArgs EngineArgs CommonArgs
  stoker run-batch: BatchArgs ServiceArgs EngineArgs CommonArgs
  stoker doctor: DoctorArgs ServerArgs EngineArgs CommonArgs
  stoker bench: BenchArgs EngineArgs CommonArgs
  stoker cache: CacheArgs CommonArgs
  python -m stoker: ''
  python -m stoker.entrypoints.openai.api_server: ''
  python -m stoker.entrypoints.openai.run_batch: ''
  python -m stoker.launch_server: ''

flags:
  ServerArgs --served-model-name: NAME...
  ServerArgs --enable-prompt-tokens-details: --enable-cache-report switch default=False
  ServerArgs --trust-request-chat-template: switch default=False
  ServerArgs --return-tokens-as-token-ids: switch default=False
  ServerArgs --responses-store-bytes: BYTES
  ServerArgs --incremental-streaming-output: --stream-output switch default=False
  ServerArgs --enable-control-routes: switch default=False
  ServerArgs --allow-runtime-lora-updating: switch default=False
  ServerArgs --enable-log-requests: --log-requests switch default=False
  ServerArgs --models-dir: PATH
  ServerArgs --model-idle-timeout: X
  ServerArgs --host: TEXT default=127.0.0.1
  ServerArgs --port: N default=8000
  ServerArgs --root-path: PATH
  ServerArgs --api-key: KEY...
  ServerArgs --allowed-hosts: NAME...
  ServerArgs --allowed-origins: ORIGIN...
  ServerArgs --allowed-methods: NAME...
  ServerArgs --allowed-headers: NAME...
  ServerArgs --allow-credentials: switch default=False
  ServerArgs --ssl-certfile: PATH
  ServerArgs --ssl-keyfile: PATH
  ServerArgs --ssl-keyfile-password: TEXT
  ServerArgs --ssl-ca-certs: PATH
  ServerArgs --ssl-cert-reqs: N
  ServerArgs --ssl-ciphers: TEXT
  ServerArgs --max-queued-requests: N
  ServerArgs --max-num-queued-reqs: N
  ServerArgs --max-queued-bytes: BYTES
  ServerArgs --client-timeout: X
  ServerArgs --shutdown-timeout: X
  ServerArgs --watchdog-timeout: X
  ServerArgs --otlp-traces-endpoint: TEXT
  ServerArgs --disable-log-stats: switch default=False
  ServerArgs --log-stats-interval: X
  ServerArgs --uvicorn-log-level: --log-level --log-level-http critical error warning info debug
    trace default=warning
  ServerArgs --disable-log-requests: switch
  ServerArgs --max-log-len: VALUE
  ServerArgs --log-config-file: VALUE
  ServerArgs --enable-log-outputs: switch
  ServerArgs --enable-auto-tool-choice: switch
  ServerArgs --exclude-tools-when-tool-choice-none: switch
  ServerArgs --tool-parser-plugin: 'false'
  ServerArgs --response-role: assistant
  ServerArgs --enable-force-include-usage: 'false'
  ServerArgs --chat-template-content-format: auto string
  ServerArgs --enable-metrics: switch
  ServerArgs --api-server-count: -asc VALUE
  ServerArgs --disable-frontend-multiprocessing: switch
  ServerArgs --disable-fastapi-docs: switch
  ServerArgs --skip-server-warmup: switch
  ServerArgs --disable-uvicorn-access-log: switch
  ServerArgs --enable-request-id-headers: switch
  ServerArgs --enable-server-load-tracking: switch
  ServerArgs --decode-log-interval: VALUE
  ServerArgs --collect-detailed-traces: VALUE...
  ServerArgs --enable-trace: switch
  ServerArgs --max-num-queued-tokens: VALUE
  ServerArgs --admin-api-key: 'false'
  ServerArgs --enable-ssl-refresh: 'false'
  ServerArgs --uds: 'false'
  ServerArgs --middleware: 'false'
  EngineArgs --model: --model-path PATH
  EngineArgs --tokenizer: --tokenizer-path PATH
  EngineArgs --revision: TEXT
  EngineArgs --download-dir: PATH
  EngineArgs --hf-overrides: --json-model-override-args JSON
  EngineArgs --runner: auto generate pooling default=auto
  EngineArgs --convert: auto none embed classify default=auto
  EngineArgs --pooler-config: --override-pooler-config JSON
  EngineArgs --dtype: auto bfloat16 float16 float32 default=auto
  EngineArgs --quantization: -q bitsandbytes fp8 int8 int6 int4 awq gptq compressed tensors
    mxfp4 modelopt modelopt_fp4 modelopt_mixed modelopt_mxfp8 gguf moe_wna16
  EngineArgs --kv-cache-dtype: auto fp8_e4m3 fp8_e5m2 bfloat16 float16 default=auto
  EngineArgs --load-format: auto safetensors gguf dummy bitsandbytes default=auto
  EngineArgs --weight-cache-bytes: BYTES
  EngineArgs --max-model-len: --context-length N
  EngineArgs --seed: --random-seed N default=0
  EngineArgs --gpu-memory-utilization: X
  EngineArgs --mem-fraction-static: X
  EngineArgs --max-memory-bytes: BYTES
  EngineArgs --kv-cache-memory-bytes: BYTES
  EngineArgs --max-mamba-cache-size: N
  EngineArgs --mamba-full-memory-ratio: X
  EngineArgs --enable-prefix-caching: switch default=True
  EngineArgs --kv-cache-dir: PATH
  EngineArgs --kv-cache-dir-bytes: BYTES
  EngineArgs --max-num-seqs: --max-running-requests N
  EngineArgs --max-num-batched-tokens: --chunked-prefill-size N
  EngineArgs --target-token-gap: X
  EngineArgs --scheduling-policy: fcfs priority default=fcfs
  EngineArgs --max-logprobs: N
  EngineArgs --logprobs-mode: raw_logprobs processed_logprobs raw_logits processed_logits default=raw_logprobs
  EngineArgs --generation-config: PATH default=auto
  EngineArgs --override-generation-config: --preferred-sampling-params JSON
  EngineArgs --chat-template: PATH
  EngineArgs --default-chat-template-kwargs: JSON
  EngineArgs --trust-request-special-tokens: switch default=False
  EngineArgs --tool-call-parser: auto hermes qwen3_xml llama3_json pythonic mistral gemma4 functiongemma
    openai lfm2 olmo3 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 kimi_k2
    glm45 minimax_m2 minimax_m3 muse_glimmer phi4_mini_json granite granite 20b fc cohere_command4
    nemotron_json functionary xlam mimo seed_oss zaya hunyuan_a13b hy_v3 internlm apertus gigachat3
    gigachat35 dots ergo ernie55 iquest_q1 k2_horizon longcat minicpm5 plamo3 step3 xing4_0
    default=auto
  EngineArgs --reasoning-parser: auto none qwen3 deepseek_r1 mistral gemma4 openai_gptoss muse_glimmer
    minimax_m2_append_think minimax_m3 cohere_command4 granite kimi seed_oss ernie45 ernie55
    hunyuan_a13b hy_v3 apertus plamo3 ergo default=auto
  EngineArgs --limit-mm-per-prompt: --limit-mm-data-per-request JSON
  EngineArgs --language-model-only: switch default=False
  EngineArgs --mmproj: PATH
  EngineArgs --mm-processor-kwargs: JSON
  EngineArgs --mm-processor-cache-gb: X
  EngineArgs --allowed-local-media-path: PATH
  EngineArgs --allowed-media-domains: HOST...
  EngineArgs --media-fetch-timeout: X
  EngineArgs --max-media-bytes: BYTES
  EngineArgs --max-media-pixels: N
  EngineArgs --max-video-frames: N
  EngineArgs --enable-lora: switch default=False
  EngineArgs --lora-modules: --lora-paths NAME PATH...
  EngineArgs --max-loras: --max-loras-per-batch N
  EngineArgs --max-lora-rank: N
  EngineArgs --lora-target-modules: NAME...
  EngineArgs --enable-dora: switch default=False
  EngineArgs --max-cpu-loras: N
  EngineArgs --speculative-config: -sc JSON
  EngineArgs --structured-outputs-config: JSON
  EngineArgs --device: DEVICE default=auto
  EngineArgs --backend: auto cpu triton torch default=auto
  EngineArgs --batch-invariant: --enable-deterministic-inference switch default=False
  EngineArgs --enforce-eager: --disable-cuda-graph --disable-decode-cuda-graph switch default=False
  EngineArgs --cudagraph-capture-sizes: --cuda-graph-sizes --cuda-graph-bs N...
  EngineArgs --max-cudagraph-capture-size: --cuda-graph-max-bs N
  EngineArgs --cudagraph-capture-at-start: switch default=False
  EngineArgs --fp8-activations: switch default=True
  EngineArgs --async-scheduling: switch default=True
  EngineArgs --engine-process: switch
  EngineArgs --tensor-parallel-size: -tp --tp-size N
  EngineArgs --pipeline-parallel-size: -pp --pp-size N
  EngineArgs --data-parallel-size: -dp --dp-size N
  EngineArgs --enable-expert-parallel: -ep switch default=False
  EngineArgs --distributed-executor-backend: mp ray default=mp
  EngineArgs --threads: N
  EngineArgs --isa: auto avx512_bf16 avx512_vnni avx512 avx_vnni avx2 neon_bf16 neon_dotprod
    neon portable default=auto
  EngineArgs --strict: switch default=False
  EngineArgs --task: auto generate embed classify score
  EngineArgs --is-embedding: switch
  EngineArgs --expert-parallel-size: --ep-size N
  EngineArgs --disable-mm-preprocessor-cache: switch
  EngineArgs --disable-radix-cache: switch
  EngineArgs --disable-overlap-schedule: switch
  EngineArgs --sampling-defaults: model openai
  EngineArgs --rope-scaling: JSON
  EngineArgs --rope-theta: X
  EngineArgs --speculative-algorithm: TEXT
  EngineArgs --speculative-model: --speculative-draft-model-path PATH
  EngineArgs --num-speculative-tokens: --speculative-num-steps N
  EngineArgs --speculative-num-draft-tokens: N
  EngineArgs --speculative-draft-model-revision: TEXT
  EngineArgs --speculative-draft-model-quantization: TEXT
  EngineArgs --ngram-prompt-lookup-min: N
  EngineArgs --ngram-prompt-lookup-max: N
  EngineArgs --guided-decoding-disable-any-whitespace: --constrained-json-disable-any-whitespace
    switch
  EngineArgs --guided-decoding-disable-additional-properties: switch
  EngineArgs --constrained-json-whitespace-pattern: TEXT
  EngineArgs --trust-remote-code: switch
  EngineArgs --code-revision: VALUE
  EngineArgs --optimization-level: -O VALUE
  EngineArgs --compilation-config: -cc VALUE
  EngineArgs --enable-torch-compile: switch
  EngineArgs --torch-compile-max-bs: VALUE
  EngineArgs --disable-prefill-cuda-graph: switch
  EngineArgs --max-seq-len-to-capture: VALUE
  EngineArgs --attention-backend: VALUE
  EngineArgs --sampling-backend: VALUE
  EngineArgs --disable-cascade-attn: switch
  EngineArgs --model-impl: VALUE
  EngineArgs --block-size: --page-size VALUE
  EngineArgs --use-v2-block-manager: switch
  EngineArgs --max-total-tokens: VALUE
  EngineArgs --num-gpu-blocks-override: VALUE
  EngineArgs --prefix-caching-hash-algo: VALUE
  EngineArgs --mamba-cache-dtype: VALUE
  EngineArgs --mamba-ssm-cache-dtype: --mamba-ssm-dtype VALUE
  EngineArgs --enable-mamba-cache-stochastic-rounding: switch
  EngineArgs --enable-int8-mamba-checkpoint: switch
  EngineArgs --mamba-cache-philox-rounds: VALUE
  EngineArgs --int8-mamba-ckpt-size: VALUE
  EngineArgs --mamba-cache-mode: VALUE
  EngineArgs --mamba-scheduler-strategy: --mamba-radix-cache-strategy VALUE
  EngineArgs --mamba-block-size: VALUE
  EngineArgs --mamba-track-interval: VALUE
  EngineArgs --prefix-cache-retention-interval: VALUE
  EngineArgs --enable-mamba-shared-prefix-checkpoint: switch
  EngineArgs --prefix-match-unit: VALUE
  EngineArgs --use-replayssm: --enable-linear-replayssm-spec switch
  EngineArgs --replayssm-buffer-len: VALUE
  EngineArgs --mamba-backend: VALUE
  EngineArgs --mamba-ssu-algorithm: VALUE
  EngineArgs --gdn-prefill-backend: VALUE
  EngineArgs --linear-attn-backend: VALUE
  EngineArgs --disable-hybrid-kv-cache-manager: switch
  EngineArgs --swap-space: VALUE
  EngineArgs --preemption-mode: VALUE
  EngineArgs --cpu-offload-gb: VALUE
  EngineArgs --enable-chunked-prefill: switch
  EngineArgs --max-prefill-tokens: VALUE
  EngineArgs --long-prefill-token-threshold: VALUE
  EngineArgs --max-num-partial-prefills: VALUE
  EngineArgs --enable-mixed-chunk: switch
  EngineArgs --schedule-conservativeness: VALUE
  EngineArgs --schedule-policy: VALUE
  EngineArgs --disable-async-output-proc: switch
  EngineArgs --num-scheduler-steps: VALUE
  EngineArgs --stream-interval: VALUE
  EngineArgs --enable-dp-attention: switch
  EngineArgs --enable-p2p-check: switch
  EngineArgs --base-gpu-id: VALUE
  EngineArgs --node-rank: VALUE
  EngineArgs --dist-init-addr: VALUE
  EngineArgs --disable-custom-all-reduce: switch
  EngineArgs --max-parallel-loading-workers: VALUE
  EngineArgs --speculative-eagle-topk: VALUE
  EngineArgs --guided-decoding-backend: --grammar-backend VALUE
  EngineArgs --guided-decoding-disable-fallback: switch
  EngineArgs --enable-multimodal: switch
  EngineArgs --mm-encoder-tp-mode: VALUE
  EngineArgs --mm-processor-cache-type: VALUE
  EngineArgs --skip-mm-profiling: switch
  EngineArgs --enable-sleep-mode: --enable-memory-saver switch
  EngineArgs --weight-transfer-config: VALUE
  EngineArgs --lora-dtype: VALUE
  EngineArgs --lora-backend: VALUE
  EngineArgs --max-lora-chunk-size: VALUE
  EngineArgs --fully-sharded-loras: switch
  EngineArgs --lora-extra-vocab-size: VALUE
  EngineArgs --lora-eviction-policy: VALUE
  EngineArgs --max-loaded-loras: VALUE
  EngineArgs --skip-tokenizer-init: switch
  EngineArgs --disable-log-stats: switch
  EngineArgs --served-model-name: VALUE...
  EngineArgs --enable-log-requests: switch
  EngineArgs --disable-log-requests: switch
  EngineArgs --otlp-traces-endpoint: VALUE
  EngineArgs --use-tqdm-on-load: switch
  EngineArgs --calculate-kv-scales: 'false'
  EngineArgs --config-format: auto hf
  EngineArgs --hf-config-path: 'false'
  EngineArgs --hf-token: false true
  EngineArgs --tokenizer-mode: auto hf slow mistral deepseek_v32 deepseek_v4 glm5_next qwen4
    cohere
  EngineArgs --tokenizer-revision: 'false'
  EngineArgs --disable-sliding-window: 'false'
  EngineArgs --logits-processors: 'false'
  EngineArgs --enable-prompt-embeds: 'false'
  EngineArgs --nnodes: '1'
  EngineArgs --kv-transfer-config: 'false'
  EngineArgs --worker-extension-cls: 'false'
  EngineArgs --default-mm-loras: 'false'
  EngineArgs --enable-tower-connector-lora: 'false'
  EngineArgs --media-io-kwargs: 'false'
  EngineArgs --reasoning-parser-plugin: 'false'
  EngineArgs --enable-reasoning: 'true'
  CommonArgs --config: PATH
  CommonArgs --verbose: switch default=False
  CommonArgs --help: -h switch default=False
  ChatArgs --system: --system-prompt TEXT
  ChatArgs --temperature: X
  ChatArgs --top-p: X
  ChatArgs --top-k: N
  ChatArgs --repetition-penalty: X
  ChatArgs --max-tokens: N
  BatchArgs --input-file: -i PATH
  BatchArgs --output-file: -o PATH
  BatchArgs --enable-metrics: switch
  BatchArgs --host: --url VALUE
  BatchArgs --port: VALUE
  BatchArgs --output-tmp-dir: VALUE
  ServiceArgs --served-model-name: NAME...
  ServiceArgs --enable-prompt-tokens-details: --enable-cache-report switch default=False
  ServiceArgs --trust-request-chat-template: switch default=False
  ServiceArgs --return-tokens-as-token-ids: switch default=False
  ServiceArgs --responses-store-bytes: BYTES
  ServiceArgs --incremental-streaming-output: --stream-output switch default=False
  ServiceArgs --enable-control-routes: switch default=False
  ServiceArgs --allow-runtime-lora-updating: switch default=False
  ServiceArgs --enable-log-requests: --log-requests switch default=False
  ServiceArgs --disable-log-requests: switch
  ServiceArgs --max-log-len: VALUE
  ServiceArgs --log-config-file: VALUE
  ServiceArgs --enable-log-outputs: switch
  ServiceArgs --enable-auto-tool-choice: switch
  ServiceArgs --exclude-tools-when-tool-choice-none: switch
  ServiceArgs --tool-parser-plugin: 'false'
  ServiceArgs --response-role: assistant
  ServiceArgs --enable-force-include-usage: 'false'
  ServiceArgs --chat-template-content-format: auto string
  DoctorArgs --json: switch default=False
  BenchArgs --url: --base-url TEXT
  BenchArgs --api: completions chat default=completions
  BenchArgs --api-key: TEXT
  BenchArgs --requests: --num-prompts N
  BenchArgs --concurrency: --max-concurrency N
  BenchArgs --prompt-tokens: --random-input-len N
  BenchArgs --output-tokens: --random-output-len N
  BenchArgs --prefix-tokens: --random-prefix-len N
  BenchArgs --vocab-size: N
  BenchArgs --seed: N
  BenchArgs --timeout: X
  BenchArgs --json: switch default=False
  CacheArgs --action: list clear default=list
  CacheArgs --kv-cache-dir: PATH
  CacheArgs --json: switch default=False

environment:
  STOKER_CACHE_DIR: ''
  STOKER_DEVICE: ''
  STOKER_ISA: ''
  STOKER_NO_UPDATE_CHECK: ''
  VLLM_ALLOW_LONG_MAX_MODEL_LEN: ''
  VLLM_ALLOW_RUNTIME_LORA_UPDATING: ''
  VLLM_API_KEY: ''
  VLLM_BATCH_INVARIANT: ''
  VLLM_SERVER_DEV_MODE: ''

routes:
  GET /: ''
  POST /api/chat: format keep_alive logprobs messages model options stream think tools top_logprobs
  POST /api/embed: dimensions input keep_alive model options truncate
  POST /api/embeddings: keep_alive model options prompt
  POST /api/generate: format images keep_alive logprobs model options prompt raw stream system
    think top_logprobs
  GET /api/ps: ''
  POST /api/pull: ''
  POST /api/show: ''
  GET /api/tags: ''
  GET /api/version: ''
  POST /classify: activation add_generation_prompt add_special_tokens cache_salt chat_template_kwargs
    continue_final_message dimensionality dimensions embed_dtype encoding_format endianness
    extra_key input input_type messages model normalize normalized output_dimension output_dimensionality
    priority prompt_name request_id task task_type truncate_prompt_tokens truncation_side use_activation
  POST /continue_generation: ''
  POST /detokenize: model tokens
  POST /finish_weight_update: ''
  GET /flush_cache: ''
  POST /flush_cache: ''
  POST /generate: cache_salt extra_key image_data input_ids logprob_start_len lora_path max_thinking_tokens
    mm_processor_kwargs model priority return_logprob return_text_in_logprobs rid sampling_params
    stream text top_logprobs_num video_data
  PUT /generate: cache_salt extra_key image_data input_ids logprob_start_len lora_path max_thinking_tokens
    mm_processor_kwargs model priority return_logprob return_text_in_logprobs rid sampling_params
    stream text top_logprobs_num video_data
  GET /get_model_info: ''
  GET /get_server_info: ''
  GET /get_weight_version: ''
  GET /health: ''
  GET /health_generate: ''
  POST /init_weight_transfer_engine: ''
  POST /init_weights_update_group: ''
  GET /is_paused: ''
  GET /is_sleeping: ''
  POST /load_lora_adapter: ''
  GET /metrics: ''
  GET /model_info: ''
  POST /pause: ''
  POST /pause_generation: ''
  POST /pooling: activation add_generation_prompt add_special_tokens cache_salt chat_template_kwargs
    continue_final_message dimensionality dimensions embed_dtype encoding_format endianness
    extra_key input input_type messages model normalize normalized output_dimension output_dimensionality
    priority prompt_name request_id task task_type truncate_prompt_tokens truncation_side use_activation
  POST /release_memory_occupation: ''
  POST /rerank: activation add_special_tokens cache_salt chat_template_kwargs dimensions documents
    extra_key instruction max_tokens_per_doc max_tokens_per_query model normalize priority prompt_name
    query raw_scores request_id return_documents return_text texts top_n truncate truncate_prompt_tokens
    truncation_direction truncation_side use_activation
  POST /reset_prefix_cache: ''
  POST /resume: ''
  POST /resume_memory_occupation: ''
  POST /score: activation add_special_tokens cache_salt chat_template_kwargs data_1 data_2 dimensions
    documents extra_key instruction items max_tokens_per_doc max_tokens_per_query model normalize
    priority prompt_name queries request_id text_1 text_2 truncate_prompt_tokens truncation_side
    use_activation
  GET /server_info: ''
  POST /sleep: ''
  POST /start_weight_update: ''
  POST /tokenize: add_generation_prompt add_special_tokens allowed_token_ids bad_words best_of
    cache_salt chat_template chat_template_kwargs continue_final_message custom_params detokenize
    documents ebnf echo enable_thinking extra_key frequency_penalty grammar guided_choice guided_grammar
    guided_json guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output
    json_schema logit_bias lora_path max_thinking_tokens max_tokens messages min_p min_tokens
    mm_processor_kwargs model n parallel_tool_calls presence_penalty priority prompt prompt_logprobs
    reasoning reasoning_budget_tokens reasoning_effort regex repetition_penalty request_id response_format
    return_token_ids return_token_strs return_tokens_as_token_ids seed skip_special_tokens spaces_between_special_tokens
    stop stop_token_ids stream stream_options structural_tag structured_outputs temperature
    thinking thinking_budget thinking_budget_tokens thinking_token_budget tool_choice tools
    top_k top_p truncate_prompt_tokens user verbosity
  POST /unload_lora_adapter: ''
  POST /update_weights: ''
  PUT /update_weights: ''
  POST /update_weights_from_disk: ''
  POST /update_weights_from_distributed: ''
  POST /update_weights_from_tensor: ''
  POST /v1/chat/completions: add_generation_prompt add_special_tokens allowed_token_ids bad_words
    best_of cache_salt chat_template chat_template_kwargs continue_final_message custom_params
    detokenize documents ebnf echo enable_thinking extra_key frequency_penalty grammar guided_choice
    guided_grammar guided_json guided_regex guided_whitespace_pattern ignore_eos include_reasoning
    include_stop_str_in_output json_schema logit_bias logprobs lora_path max_completion_tokens
    max_thinking_tokens max_tokens messages min_p min_tokens mm_processor_kwargs model n parallel_tool_calls
    presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens reasoning_effort
    regex repetition_penalty request_id response_format return_token_ids return_tokens_as_token_ids
    seed skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream stream_options
    structural_tag structured_outputs temperature thinking thinking_budget thinking_budget_tokens
    thinking_token_budget tool_choice tools top_k top_logprobs top_p truncate_prompt_tokens
    user verbosity
  POST /v1/completions: add_special_tokens allowed_token_ids bad_words best_of cache_salt custom_params
    detokenize ebnf echo extra_key frequency_penalty grammar guided_choice guided_grammar guided_json
    guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output json_schema
    logit_bias logprobs lora_path max_thinking_tokens max_tokens min_p min_tokens model n presence_penalty
    priority prompt prompt_logprobs reasoning_budget_tokens regex repetition_penalty request_id
    response_format return_token_ids return_tokens_as_token_ids seed skip_special_tokens spaces_between_special_tokens
    stop stop_token_ids stream stream_options structural_tag structured_outputs temperature
    thinking_budget thinking_budget_tokens thinking_token_budget top_k top_p truncate_prompt_tokens
    user
  POST /v1/embeddings: activation add_generation_prompt add_special_tokens cache_salt chat_template_kwargs
    continue_final_message dimensionality dimensions embed_dtype encoding_format endianness
    extra_key input input_type messages model normalize normalized output_dimension output_dimensionality
    priority prompt_name request_id task task_type truncate_prompt_tokens truncation_side use_activation
  POST /v1/load_lora_adapter: ''
  POST /v1/messages: add_generation_prompt allowed_token_ids bad_words best_of cache_salt chat_template
    chat_template_kwargs context_management continue_final_message custom_params detokenize
    documents ebnf echo enable_thinking extra_key frequency_penalty grammar guided_choice guided_grammar
    guided_json guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output
    json_schema logit_bias lora_path max_thinking_tokens max_tokens mcp_servers messages min_p
    min_tokens mm_processor_kwargs model n output_config output_format presence_penalty priority
    prompt_logprobs reasoning reasoning_budget_tokens reasoning_effort regex repetition_penalty
    request_id response_format resumption return_token_ids return_tokens_as_token_ids seed skip_special_tokens
    spaces_between_special_tokens stop stop_sequences stop_token_ids stream stream_options structural_tag
    structured_outputs system temperature thinking thinking_budget thinking_budget_tokens thinking_token_budget
    thread tool_choice tools top_k top_p truncate_prompt_tokens user
  POST /v1/messages/count_tokens: add_generation_prompt allowed_token_ids bad_words best_of
    cache_salt chat_template chat_template_kwargs context_management continue_final_message
    custom_params detokenize documents ebnf echo enable_thinking extra_key frequency_penalty
    grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include_stop_str_in_output json_schema logit_bias lora_path max_thinking_tokens
    max_tokens mcp_servers messages min_p min_tokens mm_processor_kwargs model n output_config
    output_format presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens
    reasoning_effort regex repetition_penalty request_id response_format resumption return_token_ids
    return_tokens_as_token_ids seed skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    stream stream_options structural_tag structured_outputs system temperature thinking thinking_budget
    thinking_budget_tokens thinking_token_budget thread tool_choice tools top_k top_p truncate_prompt_tokens
    user
  GET /v1/models: ''
  GET /v1/models/{id}: ''
  POST /v1/rerank: activation add_special_tokens cache_salt chat_template_kwargs dimensions
    documents extra_key instruction max_tokens_per_doc max_tokens_per_query model normalize
    priority prompt_name query raw_scores request_id return_documents return_text texts top_n
    truncate truncate_prompt_tokens truncation_direction truncation_side use_activation
  POST /v1/responses: add_generation_prompt allowed_token_ids bad_words best_of cache_salt chat_template
    chat_template_kwargs continue_final_message custom_params detokenize documents ebnf echo
    enable_thinking extra_key frequency_penalty grammar guided_choice guided_grammar guided_json
    guided_regex guided_whitespace_pattern ignore_eos include include_stop_str_in_output input
    instructions json_schema logit_bias lora_path max_output_tokens max_thinking_tokens max_tokens
    metadata min_p min_tokens mm_processor_kwargs model n parallel_tool_calls presence_penalty
    previous_response_id priority prompt_cache_options prompt_logprobs reasoning reasoning_budget_tokens
    reasoning_effort regex repetition_penalty request_id response_format return_token_ids return_tokens_as_token_ids
    seed skip_special_tokens spaces_between_special_tokens stop stop_token_ids store stream
    stream_options structural_tag structured_outputs temperature text thinking thinking_budget
    thinking_budget_tokens thinking_token_budget tool_choice tools top_k top_p truncate_prompt_tokens
    user
  DELETE /v1/responses/{id}: ''
  GET /v1/responses/{id}: ''
  POST /v1/score: activation add_special_tokens cache_salt chat_template_kwargs data_1 data_2
    dimensions documents extra_key instruction items max_tokens_per_doc max_tokens_per_query
    model normalize priority prompt_name queries request_id text_1 text_2 truncate_prompt_tokens
    truncation_side use_activation
  POST /v1/unload_lora_adapter: ''
  POST /v2/embed: activation add_special_tokens cache_salt chat_template_kwargs dimensions embedding_types
    extra_key input_type inputs max_tokens model normalize output_dimension priority prompt_name
    request_id texts truncate truncate_prompt_tokens truncation_side use_activation
  POST /v2/rerank: activation add_special_tokens cache_salt chat_template_kwargs dimensions
    documents extra_key instruction max_tokens_per_doc max_tokens_per_query model normalize
    priority prompt_name query raw_scores request_id return_documents return_text texts top_n
    truncate truncate_prompt_tokens truncation_direction truncation_side use_activation
  GET /version: ''
  POST /wake_up: ''
  GET /weight_version: ''

metrics:
  vllm:cache_config_info: gauge block_size enable_prefix_caching engine model_name num_gpu_blocks
  vllm:e2e_request_latency_seconds: histogram engine model_name
  vllm:external_prefix_cache_hits_total: counter engine model_name
  vllm:generation_tokens_total: counter engine model_name
  vllm:inter_token_latency_seconds: histogram engine model_name
  vllm:kv_cache_usage_perc: gauge engine model_name
  vllm:lora_requests_info: gauge engine max_lora model_name running_lora_adapters waiting_lora_adapters
  vllm:model_loads_total: counter engine model_name
  vllm:num_preemptions_total: counter engine model_name
  vllm:num_replicas_working: gauge engine model_name
  vllm:num_requests_admitted: gauge engine model_name
  vllm:num_requests_refused_total: counter engine model_name
  vllm:num_requests_running: gauge engine model_name
  vllm:num_requests_waiting: gauge engine model_name
  vllm:prefix_cache_hits_total: counter engine model_name
  vllm:prefix_cache_queries_total: counter engine model_name
  vllm:prompt_tokens_total: counter engine model_name
  vllm:request_decode_time_seconds: histogram engine model_name
  vllm:request_generation_tokens: histogram engine model_name
  vllm:request_inference_time_seconds: histogram engine model_name
  vllm:request_max_num_generation_tokens: histogram engine model_name
  vllm:request_params_max_tokens: histogram engine model_name
  vllm:request_params_n: histogram engine model_name
  vllm:request_prefill_time_seconds: histogram engine model_name
  vllm:request_prompt_tokens: histogram engine model_name
  vllm:request_queue_time_seconds: histogram engine model_name
  vllm:request_success_total: counter engine finished_reason model_name
  vllm:request_time_per_output_token_seconds: histogram engine model_name
  vllm:spec_decode_num_accepted_tokens_total: counter engine model_name
  vllm:spec_decode_num_draft_tokens_total: counter engine model_name
  vllm:spec_decode_num_drafts_total: counter engine model_name
  vllm:time_to_first_token_seconds: histogram engine model_name
