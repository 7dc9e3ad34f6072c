# What docs/public.md promises. Entries are added by `python -m tests.public.surface`, and one that
# has been released is never removed or narrowed.

python:
  stoker.__version__: ''
  stoker.AsyncEngineArgs: EngineArgs
  stoker.AsyncLLM: AsyncLLM
  stoker.AsyncLLMEngine: AsyncLLM
  stoker.ClassificationOutput: ClassificationOutput
  stoker.ClassificationRequestOutput: ClassificationRequestOutput PoolingRequestOutput
  stoker.CompletionOutput: CompletionOutput
  stoker.EmbeddingOutput: EmbeddingOutput
  stoker.EmbeddingRequestOutput: EmbeddingRequestOutput PoolingRequestOutput
  stoker.EngineArgs: EngineArgs
  stoker.EngineError: EngineError StokerError RuntimeError
  stoker.LLM: LLM
  stoker.LLMEngine: LLMEngine
  stoker.LoRARequest: LoRARequest
  stoker.Logprob: Logprob
  stoker.PoolingOutput: PoolingOutput
  stoker.PoolingParams: PoolingParams
  stoker.PoolingRequestOutput: PoolingRequestOutput
  stoker.PromptType: ''
  stoker.RequestError: RequestError StokerError ValueError
  stoker.RequestOutput: RequestOutput
  stoker.RequestOutputKind: RequestOutputKind
  stoker.SamplingParams: SamplingParams
  stoker.ScoringOutput: ScoringOutput
  stoker.ScoringRequestOutput: ScoringRequestOutput PoolingRequestOutput
  stoker.StartError: StartError StokerError ValueError
  stoker.StokerError: StokerError
  stoker.TextPrompt: TextPrompt
  stoker.TokensPrompt: TokensPrompt
  stoker.lora.request.LoRARequest: LoRARequest
  stoker.multimodal.utils.encode_image_base64: ''
  stoker.multimodal.utils.encode_image_url: ''
  stoker.multimodal.utils.encode_video_url: ''
  stoker.multimodal.utils.fetch_image: ''
  stoker.multimodal.utils.fetch_video: ''
  stoker.outputs.BeamSearchOutput: BeamSearchOutput
  stoker.outputs.BeamSearchSequence: BeamSearchSequence
  stoker.outputs.ClassificationOutput: ClassificationOutput
  stoker.outputs.ClassificationRequestOutput: ClassificationRequestOutput PoolingRequestOutput
  stoker.outputs.CompletionOutput: CompletionOutput
  stoker.outputs.EmbeddingOutput: EmbeddingOutput
  stoker.outputs.EmbeddingRequestOutput: EmbeddingRequestOutput PoolingRequestOutput
  stoker.outputs.LateChunk: LateChunk
  stoker.outputs.LateChunkingMetadata: LateChunkingMetadata
  stoker.outputs.Logprob: Logprob
  stoker.outputs.PoolingOutput: PoolingOutput
  stoker.outputs.PoolingRequestOutput: PoolingRequestOutput
  stoker.outputs.RequestMetrics: RequestMetrics
  stoker.outputs.RequestOutput: RequestOutput
  stoker.outputs.SamplingMask: SamplingMask
  stoker.outputs.ScoringOutput: ScoringOutput
  stoker.outputs.ScoringRequestOutput: ScoringRequestOutput PoolingRequestOutput
  stoker.config.PoolerConfig: PoolerConfig
  stoker.config.StructuredOutputsConfig: StructuredOutputsConfig
  stoker.pooling_params.LateChunkingParams: LateChunkingParams
  stoker.pooling_params.PoolingParams: PoolingParams
  stoker.sampling_params.BeamSearchParams: BeamSearchParams
  stoker.sampling_params.GuidedDecodingParams: GuidedDecodingParams
  stoker.sampling_params.RequestOutputKind: RequestOutputKind
  stoker.sampling_params.SamplingParams: SamplingParams
  stoker.sampling_params.StructuredOutputsParams: StructuredOutputsParams
  stoker.benchmarks.lib.endpoint_request_func.DECISIONS_QUESTIONS: ''
  stoker.benchmarks.lib.endpoint_request_func.SYSTEMONE_QUESTIONS: ''
  stoker.benchmarks.serve.add_cli_args: ''
  stoker.benchmarks.serve.main: ''
  stoker.distributed.parallel_state.cleanup_dist_env_and_memory: ''
  stoker.distributed.parallel_state.destroy_distributed_environment: ''
  stoker.distributed.parallel_state.destroy_model_parallel: ''
  stoker.engine.arg_utils.AsyncEngineArgs: ''
  stoker.engine.arg_utils.EngineArgs: ''
  stoker.engine.async_llm_engine.AsyncLLMEngine: ''
  stoker.engine.llm_engine.LLMEngine: ''
  stoker.entrypoints.llm.LLM: ''
  stoker.exceptions.VLLMValidationError: ''
  stoker.inputs.PromptType: ''
  stoker.inputs.TextPrompt: ''
  stoker.inputs.TokensPrompt: ''
  stoker.inputs.EmbedsPrompt: ''
  stoker.logprobs.Logprob: ''
  stoker.renderers.chat_utils.ChatTemplateConfig: ''
  stoker.utils.FlexibleArgumentParser: ''
  stoker.utils.random_uuid: ''
  stoker.utils.argparse_utils.FlexibleArgumentParser: ''
  stoker.utils.print_utils.print_embeddings: ''
  stoker.v1.engine.async_llm.AsyncLLM: ''
  stoker.v1.engine.exceptions.EngineDeadError: ''
  stoker.v1.metrics.reader.Counter: ''
  stoker.v1.metrics.reader.Gauge: ''
  stoker.v1.metrics.reader.Histogram: ''
  stoker.v1.metrics.reader.Metric: ''
  stoker.v1.metrics.reader.Vector: ''
  AsyncLLM: model_config
  AsyncLLM.__init__: (engine_args)
  AsyncLLM.abort: (request_id) awaited
  AsyncLLM.add_lora: (lora_request) awaited
  AsyncLLM.check_health: () awaited
  AsyncLLM.collective_rpc: (method, timeout=None, args=(), kwargs=None) awaited
  AsyncLLM.encode: (prompt, pooling_params, request_id, *, lora_request=None, priority=0, truncate_prompt_tokens=None,
    tokenization_kwargs=None) streams
  AsyncLLM.from_engine_args: (engine_args)
  AsyncLLM.generate: (prompt, sampling_params, request_id, *, lora_request=None, priority=0,
    data_parallel_rank=None, tokenization_kwargs=None) streams
  AsyncLLM.get_tokenizer: ()
  AsyncLLM.get_weight_version: () awaited
  AsyncLLM.is_paused: () awaited
  AsyncLLM.is_sleeping: () awaited
  AsyncLLM.list_loras: () awaited
  AsyncLLM.pause_generation: (*, mode='abort', clear_cache=True) awaited
  AsyncLLM.remove_lora: (lora_id) awaited
  AsyncLLM.reset_encoder_cache: () awaited
  AsyncLLM.reset_mm_cache: () awaited
  AsyncLLM.reset_prefix_cache: () awaited
  AsyncLLM.resume_generation: () awaited
  AsyncLLM.shutdown: ()
  AsyncLLM.sleep: (level=1, mode='abort') awaited
  AsyncLLM.update_weights: (weights, *, version=None, mode='wait') awaited
  AsyncLLM.wake_up: (tags=None) awaited
  BeamSearchOutput: sequences
  BeamSearchParams: beam_width max_tokens ignore_eos temperature length_penalty include_stop_str_in_output
    skip_special_tokens allowed_token_ids
  BeamSearchParams.__init__: (beam_width, max_tokens, ignore_eos=False, temperature=0.0, length_penalty=1.0,
    include_stop_str_in_output=False, *, skip_special_tokens=True, allowed_token_ids=None)
  BeamSearchSequence: tokens text logprobs cum_logprob finish_reason stop_reason
  ClassificationOutput: probs num_classes
  ClassificationRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished
    weight_version late_chunking
  CompletionOutput: index text token_ids cumulative_logprob logprobs finish_reason stop_reason
    routed_experts sampling_mask
  CompletionOutput.finished: ()
  EmbeddingOutput: embedding hidden_size
  EmbeddingRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished weight_version
    late_chunking
  EngineArgs.__init__: (model=None, **keywords)
  EngineArgs.add_cli_args: (parser)
  EngineArgs.from_cli_args: (args)
  GuidedDecodingParams: json regex choice grammar json_object structural_tag disable_any_whitespace
    disable_additional_properties whitespace_pattern disable_fallback backend
  GuidedDecodingParams.__init__: (json=None, regex=None, choice=None, grammar=None, json_object=None,
    backend=None, *, structural_tag=None, disable_any_whitespace=False, disable_additional_properties=False,
    whitespace_pattern=None, disable_fallback=False)
  LLM: chat_template llm_engine model_config
  LLM.__init__: (model, *, chat_template_config=None, **engine_args)
  LLM.beam_search: (prompts, params, lora_request=None, use_tqdm=False, concurrency_limit=None,
    priority=None)
  LLM.chat: (messages, sampling_params=None, use_tqdm=True, lora_request=None, priority=None,
    *, chat_template=None, chat_template_content_format='auto', add_generation_prompt=True,
    continue_final_message=False, tools=None, chat_template_kwargs=None, tokenization_kwargs=None,
    mm_processor_kwargs=None)
  LLM.classify: (prompts, *, pooling_params=None, **options)
  LLM.collective_rpc: (method, timeout=None, args=(), kwargs=None)
  LLM.embed: (prompts, *, pooling_params=None, **options)
  LLM.encode: (prompts, pooling_params=None, *, pooling_task=None, use_tqdm=True, lora_request=None,
    truncate_prompt_tokens=None, tokenization_kwargs=None, cache_salt=None, media_io_kwargs=None,
    mm_processor_kwargs=None)
  LLM.enqueue: (prompts, sampling_params=None, lora_request=None, priority=None, use_tqdm=True,
    tokenization_kwargs=None, mm_processor_kwargs=None)
  LLM.enqueue_chat: (messages, sampling_params=None, use_tqdm=True, lora_request=None, priority=None,
    *, tokenization_kwargs=None, **options)
  LLM.from_engine_args: (engine_args)
  LLM.generate: (prompts, sampling_params=None, *, use_tqdm=True, lora_request=None, priority=None,
    tokenization_kwargs=None, mm_processor_kwargs=None)
  LLM.get_default_sampling_params: ()
  LLM.get_metrics: ()
  LLM.get_tokenizer: ()
  LLM.get_weight_version: ()
  LLM.get_world_size: (include_dp=True)
  LLM.is_paused: ()
  LLM.is_sleeping: ()
  LLM.pause_generation: (*, mode='abort', clear_cache=True)
  LLM.reset_encoder_cache: ()
  LLM.reset_mm_cache: ()
  LLM.reset_prefix_cache: ()
  LLM.resume_generation: ()
  LLM.score: (data_1, data_2, *, pooling_params=None, use_tqdm=True, lora_request=None, truncate_prompt_tokens=None,
    tokenization_kwargs=None, chat_template=None, chat_template_content_format='auto', cache_salt=None,
    media_io_kwargs=None, mm_processor_kwargs=None)
  LLM.sleep: (level=1, mode='abort')
  LLM.update_weights: (weights, *, version=None, mode='wait')
  LLM.wait_for_completion: (output_type=None, *, use_tqdm=True)
  LLM.wake_up: (tags=None)
  LLMEngine: model_config tokenizer vllm_config
  LLMEngine.abort_request: (request_ids)
  LLMEngine.add_request: (request_id, prompt, params, *, lora_request=None, priority=0, tokenization_kwargs=None)
  LLMEngine.do_log_stats: ()
  LLMEngine.from_engine_args: (engine_args)
  LLMEngine.get_num_unfinished_requests: ()
  LLMEngine.get_tokenizer: ()
  LLMEngine.has_unfinished_requests: ()
  LLMEngine.reset_encoder_cache: ()
  LLMEngine.reset_mm_cache: ()
  LLMEngine.reset_prefix_cache: ()
  LLMEngine.step: ()
  LateChunk: token_range char_range
  LateChunkingMetadata: chunk_size input_tokens chunks strategy
  LateChunkingParams: chunk_size
  LateChunkingParams.__init__: (chunk_size)
  LoRARequest: lora_name lora_int_id lora_path base_model_name load_inplace adapter_id name
    path
  LoRARequest.__init__: (lora_name, lora_int_id, lora_path='', base_model_name=None, load_inplace=False)
  Logprob: logprob rank decoded_token
  PoolingOutput: data
  PoolingParams: dimensions use_activation normalize truncate_prompt_tokens truncation_side
    prompt_name task extra_kwargs late_chunking_params skip_reading_prefix_cache
  PoolingParams.__init__: (*, dimensions=None, use_activation=None, normalize=None, truncate_prompt_tokens=None,
    truncation_side=None, prompt_name=None, task=None, extra_kwargs=None, late_chunking_params=None,
    skip_reading_prefix_cache=None)
  PoolingParams.clone: ()
  PoolingRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished weight_version
    late_chunking
  RequestError: param
  RequestMetrics: arrival_time first_scheduled_time first_token_time last_token_time
  RequestOutput: request_id prompt prompt_token_ids prompt_logprobs outputs finished metrics
    num_cached_tokens weight_version lora_request prompt_token_id_logprobs
  RequestOutputKind: CUMULATIVE DELTA FINAL_ONLY
  SamplingMask: token_ids
  SamplingParams: n temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty
    seed watermarking max_tokens min_tokens thinking_token_budget stop stop_token_ids ignore_eos
    include_stop_str_in_output logprobs logprob_token_ids prompt_logprobs prompt_logprob_token_ids
    prompt_logprob_start logit_bias allowed_token_ids bad_words detokenize skip_special_tokens
    spaces_between_special_tokens truncate_prompt_tokens skip_reading_prefix_cache routed_experts_prompt_start
    output_kind stream_interval structured_outputs guided_decoding logits_processors repetition_detection
    extra_args flat_logprobs skip_clone trace_decode_token_ids
  SamplingParams.__init__: (*, n=1, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, presence_penalty=0.0,
    frequency_penalty=0.0, repetition_penalty=1.0, seed=None, watermarking=None, max_tokens=16,
    min_tokens=0, thinking_token_budget=None, stop=None, stop_token_ids=None, ignore_eos=False,
    include_stop_str_in_output=False, logprobs=None, logprob_token_ids=None, prompt_logprobs=None,
    prompt_logprob_token_ids=None, prompt_logprob_start=None, logit_bias=None, allowed_token_ids=None,
    bad_words=None, detokenize=True, skip_special_tokens=True, spaces_between_special_tokens=True,
    truncate_prompt_tokens=None, skip_reading_prefix_cache=None, routed_experts_prompt_start=None,
    output_kind=RequestOutputKind.CUMULATIVE, stream_interval=None, structured_outputs=None,
    guided_decoding=None, logits_processors=None, repetition_detection=None, extra_args=None,
    flat_logprobs=None, skip_clone=None, trace_decode_token_ids=None)
  SamplingParams.clone: ()
  ScoringOutput: score
  ScoringRequestOutput: request_id outputs prompt_token_ids num_cached_tokens finished weight_version
    late_chunking
  StartError: problems
  StructuredOutputsParams: json regex choice grammar json_object structural_tag disable_any_whitespace
    disable_additional_properties whitespace_pattern disable_fallback
  StructuredOutputsParams.__init__: (json=None, regex=None, choice=None, grammar=None, json_object=None,
    *, structural_tag=None, disable_any_whitespace=False, disable_additional_properties=False,
    whitespace_pattern=None, disable_fallback=False)
  TextPrompt: cache_salt multi_modal_data multi_modal_uuids mm_processor_kwargs prompt
  TokensPrompt: cache_salt multi_modal_data multi_modal_uuids mm_processor_kwargs prompt_token_ids
  model_config: model tokenizer max_model_len max_logprobs dtype seed runner_type is_multimodal_model
    embedding_size vocab_size hf_config hf_text_config
  model_config.get_vocab_size: ()
  tokenizer: all_special_ids all_special_tokens bos_token bos_token_id chat_template cls_token
    cls_token_id eos_token eos_token_id mask_token mask_token_id pad_token pad_token_id sep_token
    sep_token_id special_tokens_map unk_token unk_token_id vocab_size
  tokenizer.__call__: (text, add_special_tokens=True)
  tokenizer.__len__: ()
  tokenizer.apply_chat_template: (conversation, tools=None, *, chat_template=None, add_generation_prompt=False,
    continue_final_message=False, tokenize=True, **variables)
  tokenizer.batch_decode: (sequences, skip_special_tokens=False)
  tokenizer.convert_ids_to_tokens: (ids)
  tokenizer.convert_tokens_to_ids: (tokens)
  tokenizer.convert_tokens_to_string: (tokens)
  tokenizer.decode: (token_ids, skip_special_tokens=False)
  tokenizer.encode: (text, add_special_tokens=True)
  tokenizer.get_added_vocab: ()
  tokenizer.get_vocab: ()
  tokenizer.tokenize: (text, add_special_tokens=False)

commands:
  stoker serve: ServerArgs EngineArgs CommonArgs
  stoker launch render: ServerArgs EngineArgs CommonArgs
  stoker chat: ChatArgs EngineArgs CommonArgs
  stoker complete: CompleteArgs CommonArgs
  stoker run-batch: BatchArgs ServiceArgs EngineArgs CommonArgs
  stoker doctor: DoctorArgs ServerArgs EngineArgs CommonArgs
  stoker bench: BenchArgs EngineArgs CommonArgs
  stoker bench serve: BenchServeArgs CommonArgs
  stoker bench throughput: ThroughputArgs EngineArgs CommonArgs
  stoker bench latency: LatencyArgs EngineArgs CommonArgs
  stoker cache: CacheArgs CommonArgs
  python -m stoker: ''
  python -m stoker.entrypoints.openai.api_server: ''
  python -m stoker.entrypoints.openai.run_batch: ''
  python -m stoker.launch_server: ''

flags:
  ServerArgs --served-model-name: NAME...
  ServerArgs --enable-prompt-tokens-details: --enable-cache-report switch default=False
  ServerArgs --enable-force-include-usage: switch default=False
  ServerArgs --enable-per-request-metrics: switch default=False
  ServerArgs --trust-request-chat-template: switch default=False
  ServerArgs --enable-prompt-token-ids: switch default=False
  ServerArgs --response-role: TEXT default=assistant
  ServerArgs --reasoning-effort-map: JSON
  ServerArgs --return-tokens-as-token-ids: switch default=False
  ServerArgs --responses-store-bytes: BYTES
  ServerArgs --incremental-streaming-output: --stream-output switch default=False
  ServerArgs --enable-control-routes: switch default=False
  ServerArgs --allow-runtime-lora-updating: switch default=False
  ServerArgs --max-tokenize-tokens: N
  ServerArgs --enable-log-requests: --log-requests switch default=False
  ServerArgs --models-dir: PATH
  ServerArgs --model-idle-timeout: X
  ServerArgs --host: TEXT default=127.0.0.1
  ServerArgs --port: N default=8000
  ServerArgs --uds: PATH
  ServerArgs --root-path: --fastapi-root-path PATH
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
  ServerArgs --enable-request-id-headers: switch default=False
  ServerArgs --enable-tokenizer-info-endpoint: switch default=False
  ServerArgs --disable-fastapi-docs: switch default=False
  ServerArgs --otlp-traces-endpoint: TEXT
  ServerArgs --disable-log-stats: switch default=False
  ServerArgs --log-stats-interval: X
  ServerArgs --uvicorn-log-level: --log-level --log-level-http critical error warning info debug
    trace default=warning
  ServerArgs --disable-log-requests: switch
  ServerArgs --enable-response-store: switch
  ServerArgs --max-log-len: VALUE
  ServerArgs --log-error-stack: switch
  ServerArgs --log-requests-level: VALUE
  ServerArgs --log-requests-format: VALUE
  ServerArgs --log-requests-target: VALUE...
  ServerArgs --enable-log-outputs: switch
  ServerArgs --enable-log-deltas: switch
  ServerArgs --enable-auto-tool-choice: switch
  ServerArgs --exclude-tools-when-tool-choice-none: switch
  ServerArgs --tool-strict-level: VALUE
  ServerArgs --tool-server: 'false'
  ServerArgs --tool-parser-plugin: 'false'
  ServerArgs --stream-response-default-include-usage: 'false'
  ServerArgs --chat-template-content-format: VALUE
  ServerArgs --completion-template: 'false'
  ServerArgs --cohere-format: cmd4
  ServerArgs --anthropic-disabled-thinking-effort: auto
  ServerArgs --allow-auto-truncate: 'false'
  ServerArgs --return-input-ids: 'false'
  ServerArgs --return-output-ids: 'false'
  ServerArgs --trust-request-mm-kwargs: switch
  ServerArgs --fingerprint-mode: full
  ServerArgs --fingerprint-value: 'false'
  ServerArgs --sse-keep-alive-interval: VALUE
  ServerArgs --cohere-is-reasoning-model: switch
  ServerArgs --enable-scale-out: switch
  ServerArgs --enable-flash-late-interaction: switch
  ServerArgs --enable-streaming-session: switch
  ServerArgs --file-storage-path: VALUE
  ServerArgs --asr-max-buffer-seconds: VALUE
  ServerArgs --asr-max-concurrent-sessions: VALUE
  ServerArgs --enable-metrics: switch
  ServerArgs --api-server-count: -asc VALUE
  ServerArgs --disable-frontend-multiprocessing: switch
  ServerArgs --enable-http-worker-reuseport: switch
  ServerArgs --headless: 'false'
  ServerArgs --headless-client-handshake-address: 'false'
  ServerArgs --data-parallel-supervisor-port: VALUE
  ServerArgs --dp-supervisor-probe-interval-s: VALUE
  ServerArgs --dp-supervisor-probe-timeout-s: VALUE
  ServerArgs --dp-supervisor-probe-failure-threshold: VALUE
  ServerArgs --enable-offline-docs: switch
  ServerArgs --skip-server-warmup: switch
  ServerArgs --warmups: VALUE
  ServerArgs --disable-uvicorn-access-log: switch
  ServerArgs --disable-access-log-for-endpoints: VALUE
  ServerArgs --uvicorn-access-log-exclude-prefixes: VALUE...
  ServerArgs --enable-server-load-tracking: switch
  ServerArgs --decode-log-interval: VALUE
  ServerArgs --otlp-service-name: VALUE
  ServerArgs --admin-api-key: 'false'
  ServerArgs --enable-ssl-refresh: 'false'
  ServerArgs --h11-max-incomplete-event-size: '4194304'
  ServerArgs --h11-max-header-count: '256'
  ServerArgs --grpc: --grpc-mode false
  ServerArgs --grpc-port: 'false'
  ServerArgs --sidecar: 'false'
  ServerArgs --enable-http2: switch
  ServerArgs --http2-max-concurrent-streams: VALUE
  ServerArgs --http2-initial-connection-window-size: VALUE
  ServerArgs --grpc-response-timeout-secs: VALUE
  ServerArgs --sidecar-args: VALUE
  ServerArgs --mm-tensor-refs-config: 'false'
  ServerArgs --middleware: 'false'
  ServerArgs --endpoint-plugin-stop-timeout: VALUE
  EngineArgs --model: --model-path PATH
  EngineArgs --tokenizer: --tokenizer-path PATH
  EngineArgs --skip-tokenizer-init: --tokens-only switch default=False
  EngineArgs --revision: TEXT
  EngineArgs --tokenizer-revision: TEXT
  EngineArgs --download-dir: PATH
  EngineArgs --hf-token: TOKEN
  EngineArgs --hf-overrides: --json-model-override-args JSON
  EngineArgs --runner: auto generate pooling default=auto
  EngineArgs --convert: auto none embed classify default=auto
  EngineArgs --pooler-config: --override-pooler-config JSON
  EngineArgs --dtype: auto bfloat16 float16 float32 default=auto
  EngineArgs --quantization: -q bitsandbytes fp8 int8 int6 int4 awq gptq compressed tensors
    mxfp4 modelopt modelopt_fp4 modelopt_mixed modelopt_mxfp8 gguf moe_wna16
  EngineArgs --kv-cache-dtype: auto fp8_e4m3 fp8_e5m2 bfloat16 float16 default=auto
  EngineArgs --load-format: auto safetensors gguf dummy bitsandbytes mistral default=auto
  EngineArgs --weight-cache-bytes: BYTES
  EngineArgs --max-model-len: --context-length N
  EngineArgs --seed: --random-seed N default=0
  EngineArgs --gpu-memory-utilization: --device-memory-utilization X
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
  EngineArgs --enable-prompt-embeds: switch default=False
  EngineArgs --enable-return-routed-experts: switch default=False
  EngineArgs --return-sampling-mask: switch default=False
  EngineArgs --aux-output-config: JSON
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
  EngineArgs --language-model-only: --disable-multimodal switch default=False
  EngineArgs --mmproj: PATH
  EngineArgs --mm-processor-kwargs: JSON
  EngineArgs --mm-processor-cache-gb: X
  EngineArgs --allowed-local-media-path: PATH
  EngineArgs --allowed-media-domains: HOST...
  EngineArgs --media-fetch-timeout: --media-url-timeout X
  EngineArgs --max-media-bytes: BYTES
  EngineArgs --max-media-pixels: N
  EngineArgs --max-video-frames: N
  EngineArgs --enable-lora: switch default=False
  EngineArgs --lora-modules: --lora-paths NAME PATH...
  EngineArgs --max-loras: --max-loras-per-batch --max-device-loras N
  EngineArgs --max-lora-rank: N
  EngineArgs --lora-target-modules: NAME...
  EngineArgs --enable-dora: switch default=False
  EngineArgs --max-cpu-loras: N
  EngineArgs --speculative-config: -sc JSON
  EngineArgs --structured-outputs-config: JSON
  EngineArgs --watermark-config: JSON
  EngineArgs --device: DEVICE default=auto
  EngineArgs --backend: auto cpu triton torch default=auto
  EngineArgs --batch-invariant: --enable-deterministic-inference switch default=False
  EngineArgs --enforce-eager: --disable-cuda-graph --disable-decode-cuda-graph switch default=False
  EngineArgs --cudagraph-capture-sizes: --cuda-graph-sizes --cuda-graph-bs --cuda-graph-bs-decode
    N...
  EngineArgs --max-cudagraph-capture-size: --cuda-graph-max-bs --cuda-graph-max-bs-decode N
  EngineArgs --cudagraph-capture-at-start: switch default=False
  EngineArgs --fp8-activations: switch default=True
  EngineArgs --async-scheduling: switch default=True
  EngineArgs --engine-process: switch
  EngineArgs --tensor-parallel-size: -tp --tp-size N
  EngineArgs --pipeline-parallel-size: -pp --pp-size N
  EngineArgs --data-parallel-size: -dp --dp-size N
  EngineArgs --enable-expert-parallel: -ep --enable-ep-moe switch default=False
  EngineArgs --distributed-executor-backend: mp ray default=mp
  EngineArgs --threads: N
  EngineArgs --isa: auto avx512_bf16 avx512_vnni avx512 avx_vnni avx2 neon_bf16 neon_dotprod
    neon portable default=auto
  EngineArgs --strict: switch default=False
  EngineArgs --task: auto generate embed classify score
  EngineArgs --is-embedding: switch
  EngineArgs --disable-normalize-embedding: switch
  EngineArgs --use-ray: switch
  EngineArgs --data-parallel-backend: -dpb mp ray
  EngineArgs --expert-parallel-size: --ep-size N
  EngineArgs --disable-mm-preprocessor-cache: switch
  EngineArgs --enable-multimodal: switch
  EngineArgs --media-io-kwargs: JSON
  EngineArgs --media-url-max-file-size-mb: N
  EngineArgs --disable-radix-cache: switch
  EngineArgs --disable-overlap-schedule: switch
  EngineArgs --sampling-defaults: model openai
  EngineArgs --reasoning-config: JSON
  EngineArgs --rope-scaling: JSON
  EngineArgs --rope-theta: X
  EngineArgs --speculative-algorithm: --spec-method TEXT
  EngineArgs --speculative-model: --speculative-draft-model-path --speculative-draft-model --spec-model
    PATH
  EngineArgs --num-speculative-tokens: --speculative-num-steps --spec-tokens N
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
  EngineArgs --model-impl: --impl VALUE
  EngineArgs --model-class-overrides: 'false'
  EngineArgs --worker-cls: auto
  EngineArgs --worker-extension-cls: 'false'
  EngineArgs --scheduler-cls: 'false'
  EngineArgs --io-processor-plugin: 'false'
  EngineArgs --custom-weight-loader: 'false'
  EngineArgs --forward-hooks: 'false'
  EngineArgs --radix-cache-backend: 'false'
  EngineArgs --ec-manager-config: 'false'
  EngineArgs --additional-config: VALUE
  EngineArgs --config-format: auto hf mistral
  EngineArgs --model-config-parser: auto hf
  EngineArgs --model-weights: 'false'
  EngineArgs --hf-config-path: 'false'
  EngineArgs --decrypted-config-file: 'false'
  EngineArgs --decrypted-draft-config-file: 'false'
  EngineArgs --model-checksum: 'false'
  EngineArgs --tokenizer-mode: auto hf slow mistral deepseek_v32 deepseek_v4 glm5_next qwen4
    cohere
  EngineArgs --inkling2-tool-call-author-name-mode: 'false'
  EngineArgs --tokenizer-backend: VALUE
  EngineArgs --tokenizer-worker-num: VALUE
  EngineArgs --detokenizer-worker-num: VALUE
  EngineArgs --renderer-num-workers: VALUE
  EngineArgs --enable-dynamic-batch-tokenizer: switch
  EngineArgs --dynamic-batch-tokenizer-batch-size: VALUE
  EngineArgs --dynamic-batch-tokenizer-batch-timeout: VALUE
  EngineArgs --enable-tokenizer-batch-encode: switch
  EngineArgs --disable-tokenizer-batch-decode: switch
  EngineArgs --disable-sliding-window: switch
  EngineArgs --enable-double-sparsity: switch
  EngineArgs --ds-channel-config-path: VALUE
  EngineArgs --ds-heavy-channel-num: VALUE
  EngineArgs --ds-heavy-token-num: VALUE
  EngineArgs --ds-heavy-channel-type: VALUE
  EngineArgs --ds-sparse-decode-threshold: VALUE
  EngineArgs --training-free-loop: 'false'
  EngineArgs --inkling2-loop-num-passes: 'false'
  EngineArgs --inkling2-loop-share-cache: 'false'
  EngineArgs --diffusion-config: -dc false
  EngineArgs --dllm-algorithm: 'false'
  EngineArgs --dllm-algorithm-config: 'false'
  EngineArgs --dllm-fdfo: switch
  EngineArgs --model-loader-extra-config: VALUE
  EngineArgs --ignore-patterns: VALUE...
  EngineArgs --pt-load-map-location: VALUE
  EngineArgs --safetensors-load-strategy: VALUE
  EngineArgs --safetensors-prefetch-num-threads: VALUE
  EngineArgs --safetensors-prefetch-block-size: VALUE
  EngineArgs --shuffle-safetensors-files: switch
  EngineArgs --release-weight-page-cache: switch
  EngineArgs --startup-weight-load-mode: VALUE
  EngineArgs --weight-loader-disable-mmap: switch
  EngineArgs --weight-loader-prefetch-checkpoints: switch
  EngineArgs --weight-loader-prefetch-num-threads: VALUE
  EngineArgs --weight-loader-drop-cache-after-load: switch
  EngineArgs --max-parallel-loading-workers: VALUE
  EngineArgs --enable-ep-weight-filter: switch
  EngineArgs --use-tqdm-on-load: switch
  EngineArgs --model-share-config: VALUE
  EngineArgs --modelexpress-config: VALUE
  EngineArgs --engine-info-bootstrap-port: VALUE
  EngineArgs --remote-instance-weight-loader-backend: VALUE
  EngineArgs --remote-instance-weight-loader-seed-instance-ip: VALUE
  EngineArgs --remote-instance-weight-loader-seed-instance-service-port: VALUE
  EngineArgs --remote-instance-weight-loader-send-weights-group-ports: VALUE
  EngineArgs --remote-instance-weight-loader-start-seed-via-transfer-engine: switch
  EngineArgs --weight-cache-mode: VALUE
  EngineArgs --weight-cache-socket: VALUE
  EngineArgs --weight-cache-timeout: VALUE
  EngineArgs --weight-cache-transport: VALUE
  EngineArgs --delete-ckpt-after-loading: 'false'
  EngineArgs --checkpoint-prepare-on-startup: 'false'
  EngineArgs --checkpoint-engine-wait-weights-before-ready: 'false'
  EngineArgs --gated-launch-port: 'false'
  EngineArgs --quantization-config: 'false'
  EngineArgs --quantize-and-serve: 'false'
  EngineArgs --modelopt-quant: 'false'
  EngineArgs --modelopt-export-path: 'false'
  EngineArgs --modelopt-checkpoint-restore-path: 'false'
  EngineArgs --modelopt-checkpoint-save-path: 'false'
  EngineArgs --rl-quant-profile: 'false'
  EngineArgs --torchao-config: 'false'
  EngineArgs --allow-deprecated-quantization: switch
  EngineArgs --enable-sleep-mode: --enable-memory-saver switch
  EngineArgs --sleep-mode-backend: VALUE
  EngineArgs --sleep-mode-offload-cudagraph: switch
  EngineArgs --enable-cumem-allocator: switch
  EngineArgs --enable-nccl-comm-suspend: switch
  EngineArgs --sleep-preserve-parameter-names: 'false'
  EngineArgs --enable-weights-cpu-backup: 'false'
  EngineArgs --enable-draft-weights-cpu-backup: 'false'
  EngineArgs --weight-transfer-config: VALUE
  EngineArgs --weight-version: default
  EngineArgs --rl-on-policy-target: 'false'
  EngineArgs --cpu-offload-gb: VALUE
  EngineArgs --cpu-offload-params: VALUE...
  EngineArgs --offload-backend: VALUE
  EngineArgs --offload-mode: VALUE
  EngineArgs --offload-group-size: VALUE
  EngineArgs --offload-num-in-group: VALUE
  EngineArgs --offload-prefetch-step: VALUE
  EngineArgs --offload-params: VALUE...
  EngineArgs --enable-paged-experts: switch
  EngineArgs --paged-experts-num-resident: VALUE
  EngineArgs --paged-experts-enable-disk: switch
  EngineArgs --paged-experts-host-memory-gb: VALUE
  EngineArgs --ple-offload-embedding: switch
  EngineArgs --ple-offload-backend: VALUE
  EngineArgs --ple-offload-dir: VALUE
  EngineArgs --engram-config: VALUE
  EngineArgs --enable-hi-engram: switch
  EngineArgs --hi-engram-config: VALUE
  EngineArgs --kt-weight-path: 'false'
  EngineArgs --kt-method: VALUE
  EngineArgs --kt-cpuinfer: VALUE
  EngineArgs --kt-threadpool-count: VALUE
  EngineArgs --kt-num-gpu-experts: VALUE
  EngineArgs --kt-max-deferred-experts-per-token: VALUE
  EngineArgs --optimization-level: -O VALUE
  EngineArgs --compilation-config: -cc VALUE
  EngineArgs --enable-torch-compile: switch
  EngineArgs --torch-compile-max-bs: VALUE
  EngineArgs --enable-torch-compile-debug-mode: switch
  EngineArgs --ir-op-priority: VALUE
  EngineArgs --attention-backend: VALUE
  EngineArgs --attention-config: -ac VALUE
  EngineArgs --prefill-attention-backend: VALUE
  EngineArgs --decode-attention-backend: VALUE
  EngineArgs --disable-cascade-attn: switch
  EngineArgs --enable-lean-attention: switch
  EngineArgs --triton-attention-num-kv-splits: VALUE
  EngineArgs --triton-attention-split-tile-size: VALUE
  EngineArgs --triton-attention-reduce-in-fp32: switch
  EngineArgs --flashinfer-mla-disable-ragged: switch
  EngineArgs --enable-flashmla-prefill-token-packing: switch
  EngineArgs --disable-chunked-prefix-cache: switch
  EngineArgs --kv-sharing-fast-prefill: switch
  EngineArgs --enable-fused-qk-norm-rope: switch
  EngineArgs --dsa-prefill-backend: VALUE
  EngineArgs --dsa-decode-backend: VALUE
  EngineArgs --dsa-topk-backend: VALUE
  EngineArgs --dsa-paged-mqa-logits-backend: VALUE
  EngineArgs --dsa-triton-union: VALUE
  EngineArgs --dsv4-attn-backend: VALUE
  EngineArgs --dsv4-prefill-backend: VALUE
  EngineArgs --enable-dsa-fused-indexer: switch
  EngineArgs --sparse-indexer-topk-backend: VALUE
  EngineArgs --mamba-backend: VALUE
  EngineArgs --mamba-config: VALUE
  EngineArgs --mamba-prefill-backend: VALUE
  EngineArgs --mamba-ssu-algorithm: VALUE
  EngineArgs --gdn-prefill-backend: VALUE
  EngineArgs --kda-prefill-backend: VALUE
  EngineArgs --kda-decode-backend: VALUE
  EngineArgs --linear-attn-backend: VALUE
  EngineArgs --linear-attn-prefill-backend: VALUE
  EngineArgs --linear-attn-decode-backend: VALUE
  EngineArgs --linear-attn-verify-backend: VALUE
  EngineArgs --moe-backend: VALUE
  EngineArgs --moe-runner-backend: VALUE
  EngineArgs --moe-ascend-ops-config: VALUE
  EngineArgs --flashinfer-mxfp4-moe-precision: VALUE
  EngineArgs --enable-w4a4-mxfp4-megamoe: switch
  EngineArgs --disable-shared-experts-fusion: switch
  EngineArgs --enforce-shared-experts-fusion: switch
  EngineArgs --linear-backend: VALUE
  EngineArgs --bf16-gemm-backend: VALUE
  EngineArgs --fp8-gemm-backend: VALUE
  EngineArgs --fp4-gemm-backend: VALUE
  EngineArgs --enable-tf32-matmul: switch
  EngineArgs --kernel-config: VALUE
  EngineArgs --monokernel: switch
  EngineArgs --monokernel-backend: VALUE
  EngineArgs --enable-amd-monokernel: switch
  EngineArgs --enable-nvidia-megakernel: switch
  EngineArgs --enable-flashinfer-autotune: switch
  EngineArgs --disable-flashinfer-autotune: switch
  EngineArgs --flashinfer-autotune-skip-ops: VALUE...
  EngineArgs --sampling-backend: VALUE
  EngineArgs --use-fp64-gumbel: switch
  EngineArgs --mlx-enable-sampling: switch
  EngineArgs --mm-attention-backend: VALUE
  EngineArgs --mm-encoder-attn-backend: VALUE
  EngineArgs --enable-flashinfer: switch
  EngineArgs --disable-flashinfer: switch
  EngineArgs --disable-flashinfer-sampling: switch
  EngineArgs --enable-flashinfer-mla: switch
  EngineArgs --enable-flashmla: switch
  EngineArgs --enable-mla: switch
  EngineArgs --disable-mla: switch
  EngineArgs --enable-flashinfer-moe: switch
  EngineArgs --enable-triton-kernel-moe: switch
  EngineArgs --enable-flashinfer-cutlass-moe: switch
  EngineArgs --enable-flashinfer-cutedsl-moe: switch
  EngineArgs --enable-flashinfer-trtllm-moe: switch
  EngineArgs --enable-flashinfer-mxfp4-moe: switch
  EngineArgs --n-share-experts-fusion: VALUE
  EngineArgs --attention-reduce-in-fp32: switch
  EngineArgs --nsa-prefill-backend: --nsa-prefill VALUE
  EngineArgs --nsa-decode-backend: --nsa-decode VALUE
  EngineArgs --enable-fp32-lm-head: 'false'
  EngineArgs --enable-fp4-indexer: switch
  EngineArgs --enable-dsa-fp4-indexer: switch
  EngineArgs --enable-deepseek-v4-fp4-indexer: switch
  EngineArgs --enable-flashindexer: switch
  EngineArgs --indexer-kv-cache-dtype: VALUE
  EngineArgs --qsa-indexer-dtype: VALUE
  EngineArgs --disable-prefill-cuda-graph: switch
  EngineArgs --cuda-graph-backend-prefill: VALUE
  EngineArgs --cuda-graph-bs-prefill: VALUE...
  EngineArgs --cuda-graph-max-bs-prefill: VALUE
  EngineArgs --enable-piecewise-cuda-graph: switch
  EngineArgs --disable-piecewise-cuda-graph: switch
  EngineArgs --enforce-piecewise-cuda-graph: switch
  EngineArgs --piecewise-cuda-graph-max-tokens: VALUE
  EngineArgs --piecewise-cuda-graph-tokens: VALUE...
  EngineArgs --piecewise-cuda-graph-compiler: VALUE
  EngineArgs --max-seq-len-to-capture: VALUE
  EngineArgs --cuda-graph-max-seq-len-prefill: VALUE
  EngineArgs --cuda-graph-prefill-max-context: --context-bucket VALUE
  EngineArgs --cuda-graph-config: VALUE
  EngineArgs --cuda-graph-backend-decode: VALUE
  EngineArgs --disable-cuda-graph-padding: switch
  EngineArgs --debug-cuda-graph: switch
  EngineArgs --enable-cudagraph-gc: switch
  EngineArgs --cuda-graph-persistence: VALUE
  EngineArgs --cuda-graph-persistence-config: VALUE
  EngineArgs --performance-mode: VALUE
  EngineArgs --block-size: --page-size VALUE
  EngineArgs --c128-page-size: VALUE
  EngineArgs --use-v2-block-manager: switch
  EngineArgs --enable-page-major-kv-layout: switch
  EngineArgs --enable-unified-memory: switch
  EngineArgs --enable-extensible-kv-cache: switch
  EngineArgs --max-total-tokens: VALUE
  EngineArgs --num-gpu-blocks-override: VALUE
  EngineArgs --prefill-only-disable-kv-cache: switch
  EngineArgs --calculate-kv-scales: 'false'
  EngineArgs --quantization-param-path: 'false'
  EngineArgs --kv-cache-dtype-skip-layers: 'false'
  EngineArgs --prefill-kv-cache-dequant-dtype: VALUE
  EngineArgs --disable-hybrid-kv-cache-manager: switch
  EngineArgs --disable-hybrid-swa-memory: switch
  EngineArgs --swa-full-tokens-ratio: VALUE
  EngineArgs --swa-prefix-tails: VALUE
  EngineArgs --hybrid-kvcache-ratio: VALUE
  EngineArgs --swa-bounded-replay: switch
  EngineArgs --enable-encoder-swa-bounded-replay: switch
  EngineArgs --enable-decoder-swa-bounded-replay: switch
  EngineArgs --prefix-caching-hash-algo: VALUE
  EngineArgs --prefix-match-unit: VALUE
  EngineArgs --radix-eviction-policy: VALUE
  EngineArgs --radix-eviction-policy-config: VALUE
  EngineArgs --enable-session-radix-cache: switch
  EngineArgs --strip-thinking-cache: switch
  EngineArgs --kv-offloading-size: VALUE
  EngineArgs --kv-offloading-backend: VALUE
  EngineArgs --enable-hierarchical-cache: --enable-hicache switch
  EngineArgs --hicache-ratio: VALUE
  EngineArgs --hicache-size: VALUE
  EngineArgs --hicache-host-memory-mode: VALUE
  EngineArgs --hicache-host-memory-fraction: VALUE
  EngineArgs --hicache-write-policy: VALUE
  EngineArgs --hicache-io-backend: VALUE
  EngineArgs --hicache-mem-layout: VALUE
  EngineArgs --hicache-storage-backend: VALUE
  EngineArgs --hicache-storage-backend-extra-config: VALUE
  EngineArgs --hicache-storage-key-scheme: VALUE
  EngineArgs --hicache-storage-head-partition: VALUE
  EngineArgs --hicache-storage-layer-partition: VALUE
  EngineArgs --hicache-storage-prefetch-policy: VALUE
  EngineArgs --hicache-storage-prefetch-retry-poll-interval: VALUE
  EngineArgs --hicache-storage-prefetch-retry-max-attempts: VALUE
  EngineArgs --enable-unified-cache-external-linker: switch
  EngineArgs --unified-cache-external-linker-backend: VALUE
  EngineArgs --unified-cache-external-linker-config: VALUE
  EngineArgs --enable-linker-mla-dedup: switch
  EngineArgs --enable-hisparse: switch
  EngineArgs --hisparse-config: --hierarchical-sparse-attention-extra-config VALUE
  EngineArgs --enable-lmcache: switch
  EngineArgs --lmcache-config-file: VALUE
  EngineArgs --enable-flexkv: switch
  EngineArgs --flexkv-config-file: VALUE
  EngineArgs --swap-space: VALUE
  EngineArgs --preemption-mode: VALUE
  EngineArgs --mamba-cache-dtype: VALUE
  EngineArgs --mamba-ssm-cache-dtype: --mamba-ssm-dtype VALUE
  EngineArgs --enable-mamba-cache-stochastic-rounding: switch
  EngineArgs --mamba-cache-philox-rounds: VALUE
  EngineArgs --enable-int8-mamba-checkpoint: switch
  EngineArgs --int8-mamba-ckpt-size: VALUE
  EngineArgs --mamba-cache-mode: VALUE
  EngineArgs --mamba-scheduler-strategy: --mamba-radix-cache-strategy VALUE
  EngineArgs --mamba-block-size: VALUE
  EngineArgs --mamba-track-interval: VALUE
  EngineArgs --mamba-max-states-per-path: VALUE
  EngineArgs --prefix-cache-retention-interval: VALUE
  EngineArgs --hybrid-cache-checkpoints-level: VALUE
  EngineArgs --enable-mamba-shared-prefix-checkpoint: switch
  EngineArgs --use-replayssm: --enable-linear-replayssm-spec switch
  EngineArgs --enable-linear-replayssm: switch
  EngineArgs --replayssm-buffer-len: VALUE
  EngineArgs --linear-replayssm-cache-len: VALUE
  EngineArgs --enable-chunked-prefill: switch
  EngineArgs --enable-mixed-chunk: switch
  EngineArgs --max-prefill-tokens: VALUE
  EngineArgs --max-num-scheduled-tokens: VALUE
  EngineArgs --long-prefill-token-threshold: VALUE
  EngineArgs --long-prefill-token-threshold-adaptive: switch
  EngineArgs --max-num-partial-prefills: VALUE
  EngineArgs --prefill-max-requests: VALUE
  EngineArgs --enable-dynamic-chunking: switch
  EngineArgs --disable-chunked-mm-input: switch
  EngineArgs --prefill-schedule-interval: VALUE
  EngineArgs --prefill-decode-interval: VALUE
  EngineArgs --prefill-decode-interval-min-bs: VALUE
  EngineArgs --max-num-active-seqs: VALUE
  EngineArgs --max-running-requests-cap: VALUE
  EngineArgs --schedule-conservativeness: VALUE
  EngineArgs --scheduler-reserve-full-isl: switch
  EngineArgs --scheduler-recv-interval: VALUE
  EngineArgs --watermark: VALUE
  EngineArgs --num-reserved-decode-tokens: VALUE
  EngineArgs --min-free-slots-delay: VALUE
  EngineArgs --enable-prefill-hold: switch
  EngineArgs --prefill-hold-ttft-weight: VALUE
  EngineArgs --prefill-hold-max-wait: VALUE
  EngineArgs --enable-prefill-delayer: switch
  EngineArgs --prefill-delayer-mode: VALUE
  EngineArgs --prefill-delayer-fill-ratio: VALUE
  EngineArgs --prefill-delayer-max-delay-passes: VALUE
  EngineArgs --prefill-delayer-max-delay-ms: VALUE
  EngineArgs --prefill-delayer-queue-min-ratio: VALUE
  EngineArgs --prefill-delayer-stall-ticks: VALUE
  EngineArgs --prefill-delayer-ttft-ticks: VALUE
  EngineArgs --prefill-delayer-kv-high-watermark: VALUE
  EngineArgs --prefill-delayer-token-usage-low-watermark: VALUE
  EngineArgs --prefill-delayer-forward-passes-buckets: VALUE...
  EngineArgs --prefill-delayer-wait-seconds-buckets: VALUE...
  EngineArgs --schedule-policy: VALUE
  EngineArgs --retraction-policy: VALUE
  EngineArgs --cache-aware-admission-window: VALUE
  EngineArgs --cache-aware-admission-threshold: VALUE
  EngineArgs --shortest-prefill-aging-factor: VALUE
  EngineArgs --uniboost-gamma: VALUE
  EngineArgs --enable-uniboost-gamma-ada: switch
  EngineArgs --enable-priority-scheduling: switch
  EngineArgs --schedule-low-priority-values-first: switch
  EngineArgs --default-priority-value: VALUE
  EngineArgs --disable-priority-preemption: switch
  EngineArgs --priority-scheduling-preemption-threshold: VALUE
  EngineArgs --abort-on-priority-when-disabled: switch
  EngineArgs --disable-async-output-proc: switch
  EngineArgs --async-scheduling-depth: VALUE
  EngineArgs --num-scheduler-steps: VALUE
  EngineArgs --num-continuous-decode-steps: VALUE
  EngineArgs --enable-overlap-schedule: switch
  EngineArgs --enable-beta-spec: switch
  EngineArgs --stream-interval: VALUE
  EngineArgs --batch-notify-size: VALUE
  EngineArgs --sleep-on-idle: switch
  EngineArgs --gc-threshold: VALUE...
  EngineArgs --gc-freeze-on-idle-secs: VALUE
  EngineArgs --gc-warning-threshold-secs: VALUE
  EngineArgs --base-gpu-id: VALUE
  EngineArgs --device-ids: 'false'
  EngineArgs --gpu-id-step: '1'
  EngineArgs --numa-bind: switch
  EngineArgs --numa-bind-nodes: VALUE...
  EngineArgs --numa-bind-cpus: VALUE...
  EngineArgs --numa-node: VALUE...
  EngineArgs --nnodes: -n 1
  EngineArgs --data-parallel-start-rank: -dpr 0
  EngineArgs --data-parallel-size-local: -dpl false
  EngineArgs --node-rank: -r VALUE
  EngineArgs --dist-init-addr: --nccl-init-addr VALUE
  EngineArgs --master-addr: VALUE
  EngineArgs --master-port: VALUE
  EngineArgs --data-parallel-address: -dpa VALUE
  EngineArgs --data-parallel-rpc-port: -dpp VALUE
  EngineArgs --data-parallel-rank: -dpn false
  EngineArgs --data-parallel-hybrid-lb: -dph false
  EngineArgs --data-parallel-external-lb: -dpe false
  EngineArgs --data-parallel-multi-port-external-lb: -dpm false
  EngineArgs --load-balance-method: VALUE
  EngineArgs --dp-sync-interval: VALUE
  EngineArgs --disable-nccl-for-dp-synchronization: switch
  EngineArgs --data-parallel-coordinator-startup-timeout-seconds: VALUE
  EngineArgs --enable-fault-tolerance: switch
  EngineArgs --fault-tolerance-config: VALUE
  EngineArgs --prefill-round-robin-balance: switch
  EngineArgs --nccl-port: VALUE
  EngineArgs --dist-timeout: VALUE
  EngineArgs --distributed-timeout-seconds: VALUE
  EngineArgs --cpu-distributed-timeout-seconds: VALUE
  EngineArgs --all2all-timeout-seconds: VALUE
  EngineArgs --disable-custom-all-reduce: switch
  EngineArgs --enable-p2p-check: switch
  EngineArgs --enable-nccl-nvls: switch
  EngineArgs --pre-warm-nccl: switch
  EngineArgs --enable-symm-mem: switch
  EngineArgs --enable-torch-symm-mem: switch
  EngineArgs --enable-mscclpp: switch
  EngineArgs --enable-quant-communications: switch
  EngineArgs --boundary-reduction: VALUE
  EngineArgs --enable-fused-moe-sum-all-reduce: switch
  EngineArgs --enable-flashinfer-allreduce-fusion: switch
  EngineArgs --flashinfer-allreduce-fusion-backend: VALUE
  EngineArgs --enforce-disable-flashinfer-allreduce-fusion: switch
  EngineArgs --enable-aiter-allreduce-fusion: --enable-rocm-allreduce-fusion switch
  EngineArgs --disable-aiter-allreduce-fusion-in-prefill: switch
  EngineArgs --disable-aiter-allreduce-fusion-in-decode: switch
  EngineArgs --enable-dp-attention: switch
  EngineArgs --attn-dp-size: --attention-data-parallel-size VALUE
  EngineArgs --enable-dp-attention-local-control-broadcast: switch
  EngineArgs --enable-attn-tp-input-scattered: switch
  EngineArgs --disable-attn-tp-gather: switch
  EngineArgs --decode-context-parallel-size: -dcp --dcp-size VALUE
  EngineArgs --prefill-context-parallel-size: -pcp VALUE
  EngineArgs --attn-cp-size: --attention-context-parallel-size VALUE
  EngineArgs --enable-prefill-cp: switch
  EngineArgs --cp-strategy: VALUE
  EngineArgs --cp-kv-layout: VALUE
  EngineArgs --cp-kv-cache-interleave-size: VALUE
  EngineArgs --dcp-kv-cache-interleave-size: VALUE
  EngineArgs --dcp-comm-backend: VALUE
  EngineArgs --dcp-q-replicate: --dcp-replicate-q-proj switch
  EngineArgs --enable-cp-decode-attn-tp: switch
  EngineArgs --enable-dsa-cache-layer-split: switch
  EngineArgs --enable-kv-cache-sharding: switch
  EngineArgs --enable-hc-sp: switch
  EngineArgs --enable-layernorm-sp: switch
  EngineArgs --layernorm-sp-min-tokens: VALUE
  EngineArgs --enable-megamoe-for-layernorm-sp: switch
  EngineArgs --enable-scattered-sconv: switch
  EngineArgs --enable-nsa-prefill-context-parallel: switch
  EngineArgs --nsa-prefill-cp-mode: VALUE
  EngineArgs --moe-dp-size: --moe-data-parallel-size VALUE
  EngineArgs --moe-dense-tp-size: VALUE
  EngineArgs --shared-experts-tp-size: VALUE
  EngineArgs --enable-shared-experts-attn-tp: switch
  EngineArgs --enable-dense-mlp-attn-tp: switch
  EngineArgs --dwdp-size: VALUE
  EngineArgs --dense-dwdp-size: --kda-dwdp-size VALUE
  EngineArgs --shared-experts-dwdp-size: VALUE
  EngineArgs --enable-dp-lm-head: switch
  EngineArgs --enable-tp-lm-head-all-to-all: switch
  EngineArgs --lm-head-vp-size: VALUE
  EngineArgs --enable-batch-sharded-sampling: switch
  EngineArgs --all2all-backend: VALUE
  EngineArgs --moe-a2a-backend: VALUE
  EngineArgs --deepep-mode: VALUE
  EngineArgs --deepep-v2-mode: VALUE
  EngineArgs --deepep-config: VALUE
  EngineArgs --deepep-dispatcher-output-dtype: VALUE
  EngineArgs --fuseep-mode: VALUE
  EngineArgs --flashinfer-a2a-dispatch-type: VALUE
  EngineArgs --disable-flashinfer-cutlass-moe-fp4-allgather: switch
  EngineArgs --mooncake-ib-device: VALUE
  EngineArgs --enable-deepep-moe: switch
  EngineArgs --expert-placement-strategy: VALUE
  EngineArgs --init-expert-location: VALUE
  EngineArgs --enable-eplb: switch
  EngineArgs --eplb-config: VALUE
  EngineArgs --eplb-algorithm: VALUE
  EngineArgs --eplb-rebalance-num-iterations: VALUE
  EngineArgs --eplb-rebalance-layers-per-chunk: VALUE
  EngineArgs --eplb-min-rebalancing-utilization-threshold: VALUE
  EngineArgs --ep-num-redundant-experts: VALUE
  EngineArgs --ep-dispatch-algorithm: VALUE
  EngineArgs --enable-waterfill: switch
  EngineArgs --expert-distribution-recorder-mode: VALUE
  EngineArgs --expert-distribution-recorder-buffer-size: VALUE
  EngineArgs --expert-balancedness-report-mode: VALUE
  EngineArgs --enable-expert-distribution-metrics: switch
  EngineArgs --elastic-ep-join-mode: 'false'
  EngineArgs --elastic-ep-join-rank-offset: '0'
  EngineArgs --enable-elastic-ep: switch
  EngineArgs --max-ep-size: VALUE
  EngineArgs --elastic-ep-backend: VALUE
  EngineArgs --elastic-ep-max-dp-size: VALUE
  EngineArgs --elastic-ep-initial-size: VALUE
  EngineArgs --elastic-ep-scale-timeout: VALUE
  EngineArgs --elastic-ep-retiree-lifecycle: VALUE
  EngineArgs --elastic-ep-reuse-cuda-graph: switch
  EngineArgs --enable-elastic-expert-backup: switch
  EngineArgs --enable-dbo: switch
  EngineArgs --dbo-schedule: VALUE
  EngineArgs --dbo-decode-token-threshold: VALUE
  EngineArgs --dbo-prefill-token-threshold: VALUE
  EngineArgs --ubatch-size: VALUE
  EngineArgs --enable-two-batch-overlap: switch
  EngineArgs --enable-single-batch-overlap: switch
  EngineArgs --tbo-token-distribution-threshold: VALUE
  EngineArgs --pp-microbatch-min-tokens: VALUE
  EngineArgs --pp-max-micro-batch-size: --max-micro-batch-size VALUE
  EngineArgs --pp-async-batch-depth: VALUE
  EngineArgs --kv-transfer-config: 'false'
  EngineArgs --disaggregation-mode: 'null'
  EngineArgs --enable-pd-role-switch: 'false'
  EngineArgs --max-num-inflight-kv-loads: VALUE
  EngineArgs --max-async-kv-loads-per-step: VALUE
  EngineArgs --optimistic-prefill-attempts: VALUE
  EngineArgs --disaggregation-transfer-backend: VALUE
  EngineArgs --disaggregation-bootstrap-port: VALUE
  EngineArgs --disaggregation-ib-device: VALUE
  EngineArgs --disaggregation-enable-kv-checksum: switch
  EngineArgs --disaggregation-max-top-logprobs-num: VALUE
  EngineArgs --disaggregation-decode-allocation-policy: VALUE
  EngineArgs --disaggregation-decode-first-token-stream: VALUE
  EngineArgs --disaggregation-decode-enable-radix-cache: switch
  EngineArgs --disaggregation-decode-radix-cache-prompt-only: switch
  EngineArgs --disaggregation-decode-enable-offload-kvcache: switch
  EngineArgs --disaggregation-decode-retraction-backup: VALUE
  EngineArgs --disaggregation-decode-extra-slots: VALUE
  EngineArgs --disaggregation-decode-polling-interval: VALUE
  EngineArgs --disaggregation-decode-host-receive-threshold: VALUE
  EngineArgs --disaggregation-decode-tp: VALUE
  EngineArgs --disaggregation-decode-dp: VALUE
  EngineArgs --disaggregation-prefill-pp: VALUE
  EngineArgs --pdlb-url: VALUE
  EngineArgs --mm-encoder-only: --encoder-only false
  EngineArgs --language-only: 'false'
  EngineArgs --ec-transfer-config: 'false'
  EngineArgs --encoder-urls: 'false'
  EngineArgs --encoder-register-urls: 'false'
  EngineArgs --encoder-transfer-backend: VALUE
  EngineArgs --encoder-bootstrap-port: VALUE
  EngineArgs --enable-adaptive-dispatch-to-encoder: switch
  EngineArgs --decoupled-spec-role: 'null'
  EngineArgs --decoupled-spec-rank: VALUE
  EngineArgs --decoupled-spec-bind-endpoint: VALUE
  EngineArgs --decoupled-spec-connect-endpoints: VALUE
  EngineArgs --spec-trace-dir: VALUE
  EngineArgs --logits-processors: 'false'
  EngineArgs --enable-custom-logit-processor: 'false'
  EngineArgs --masked-token-ids: 'false'
  EngineArgs --enable-trace-replay: 'false'
  EngineArgs --enable-strict-thinking: 'false'
  EngineArgs --enable-watermark: 'false'
  EngineArgs --watermark-algorithm: VALUE
  EngineArgs --enable-return-indexer-topk: 'false'
  EngineArgs --enable-return-hidden-states: 'false'
  EngineArgs --return-hidden-states-mode: 'false'
  EngineArgs --enable-return-aux-hidden-states: 'false'
  EngineArgs --return-aux-hidden-state-layer-ids: 'false'
  EngineArgs --enable-prefill-weight-versions: 'false'
  EngineArgs --sampling-mask-max-tokens: VALUE
  EngineArgs --enable-mis: 'false'
  EngineArgs --chat-template-config: 'false'
  EngineArgs --hf-chat-template-name: default
  EngineArgs --reasoning-parser-plugin: 'false'
  EngineArgs --enable-reasoning: 'true'
  EngineArgs --guided-decoding-backend: --grammar-backend VALUE
  EngineArgs --guided-decoding-disable-fallback: switch
  EngineArgs --disable-outlines-disk-cache: --disable-disk-cache switch
  EngineArgs --disable-jump-forward: --disable-regex-jump-forward switch
  EngineArgs --constrained-json-max-whitespace-cnt: 'false'
  EngineArgs --speculative-eagle-topk: VALUE
  EngineArgs --speculative-ngram-min-bfs-breadth: VALUE
  EngineArgs --speculative-ngram-max-bfs-breadth: VALUE
  EngineArgs --speculative-ngram-match-type: VALUE
  EngineArgs --speculative-accept-threshold-single: VALUE
  EngineArgs --speculative-accept-threshold-acc: VALUE
  EngineArgs --speculative-use-rejection-sampling: switch
  EngineArgs --speculative-use-block-verification: switch
  EngineArgs --speculative-adaptive: switch
  EngineArgs --speculative-adaptive-config: VALUE
  EngineArgs --speculative-draft-load-format: VALUE
  EngineArgs --speculative-draft-kv-cache-dtype: VALUE
  EngineArgs --speculative-draft-attention-backend: VALUE
  EngineArgs --speculative-attention-mode: VALUE
  EngineArgs --speculative-draft-window-size: VALUE
  EngineArgs --speculative-draft-sink-size: VALUE
  EngineArgs --speculative-dsa-topk-backend: VALUE
  EngineArgs --speculative-moe-runner-backend: VALUE
  EngineArgs --speculative-moe-a2a-backend: VALUE
  EngineArgs --speculative-enable-w4a4-mxfp4-megamoe: switch
  EngineArgs --speculative-token-map: VALUE
  EngineArgs --speculative-ngram-max-trie-depth: VALUE
  EngineArgs --speculative-ngram-capacity: VALUE
  EngineArgs --speculative-ngram-external-corpus-path: VALUE
  EngineArgs --speculative-ngram-external-corpus-max-tokens: VALUE
  EngineArgs --speculative-ngram-external-sam-budget: VALUE
  EngineArgs --enable-multi-layer-eagle: switch
  EngineArgs --uno-lora-path: VALUE
  EngineArgs --speculative-dflash-block-size: VALUE
  EngineArgs --speculative-dfly-block-size: VALUE
  EngineArgs --speculative-domino-candidate-pool-size: VALUE
  EngineArgs --speculative-dspark-block-size: VALUE
  EngineArgs --speculative-dspark-sps-table-path: VALUE
  EngineArgs --speculative-dspark-confidence-sts-path: VALUE
  EngineArgs --speculative-dspark-lm-head-dtype: VALUE
  EngineArgs --speculative-dspark-align-verify-tokens-to-graph-tier: switch
  EngineArgs --mm-encoder-tp-mode: VALUE
  EngineArgs --mm-enable-dp-encoder: switch
  EngineArgs --mm-encoder-attn-dtype: VALUE
  EngineArgs --mm-encoder-fp8-scale-path: VALUE
  EngineArgs --mm-encoder-fp8-scale-save-path: VALUE
  EngineArgs --mm-encoder-fp8-scale-save-margin: VALUE
  EngineArgs --mm-encoder-fp8-scale-save-every-wrap: switch
  EngineArgs --mm-processor-cache-type: VALUE
  EngineArgs --mm-hasher-algorithm: VALUE
  EngineArgs --mm-shm-cache-max-object-size-mb: VALUE
  EngineArgs --mm-shm-cache-buffer-name: VALUE
  EngineArgs --mm-preprocess-cache-size-mb: VALUE
  EngineArgs --encoder-cache-size: VALUE
  EngineArgs --enable-prefix-mm-cache: switch
  EngineArgs --enable-mm-global-cache: switch
  EngineArgs --mm-global-cache-backend: VALUE
  EngineArgs --trust-mm-content-hashes: switch
  EngineArgs --mm-processor-device: VALUE
  EngineArgs --mm-device-do-normalize: switch
  EngineArgs --mm-processor-worker-num: VALUE
  EngineArgs --mm-io-worker-num: VALUE
  EngineArgs --image-processor-backend: VALUE
  EngineArgs --disable-fast-image-processor: switch
  EngineArgs --enable-token-space-processor: switch
  EngineArgs --mm-tensor-ipc: VALUE
  EngineArgs --mm-ipc-gpu-memory-gb: VALUE
  EngineArgs --mm-feature-transport: VALUE
  EngineArgs --enable-shm-tensor-arena: switch
  EngineArgs --enable-broadcast-mm-inputs-process: switch
  EngineArgs --skip-mm-profiling: switch
  EngineArgs --interleave-mm-strings: switch
  EngineArgs --mm-process-config: 'false'
  EngineArgs --enable-precise-embedding-interpolation: 'false'
  EngineArgs --video-pruning-rate: '0'
  EngineArgs --video-pruning-method: VALUE
  EngineArgs --enable-mm-embeds: 'false'
  EngineArgs --allow-private-media-hosts: switch
  EngineArgs --allowed-local-media-paths: 'false'
  EngineArgs --allow-local-media-files: switch
  EngineArgs --lora-dtype: VALUE
  EngineArgs --lora-backend: VALUE
  EngineArgs --max-lora-chunk-size: VALUE
  EngineArgs --lora-split-k-reduction: VALUE
  EngineArgs --specialize-active-lora: switch
  EngineArgs --lora-use-virtual-experts: switch
  EngineArgs --fully-sharded-loras: switch
  EngineArgs --lora-extra-vocab-size: VALUE
  EngineArgs --lora-eviction-policy: --device-lora-eviction-policy VALUE
  EngineArgs --lora-drain-wait-threshold: VALUE
  EngineArgs --enable-lora-overlap-loading: switch
  EngineArgs --max-loaded-loras: --max-host-loras VALUE
  EngineArgs --enable-lora-embedding-modules: switch
  EngineArgs --max-expert-lora-rank: VALUE
  EngineArgs --max-lora-cls-labels: VALUE
  EngineArgs --lora-strict-loading: switch
  EngineArgs --enable-mixed-moe-lora-format: switch
  EngineArgs --enable-moe-shared-loras: --experts-shared-outer-loras switch
  EngineArgs --default-mm-loras: 'false'
  EngineArgs --enable-tower-connector-lora: 'false'
  EngineArgs --disable-log-stats: switch
  EngineArgs --served-model-name: VALUE...
  EngineArgs --enable-log-requests: switch
  EngineArgs --disable-log-requests: switch
  EngineArgs --otlp-traces-endpoint: VALUE
  EngineArgs --max-num-queued-reqs: VALUE
  EngineArgs --max-num-queued-tokens: VALUE
  EngineArgs --shutdown-timeout: VALUE
  EngineArgs --logging-config: VALUE
  EngineArgs --log-level: VALUE
  EngineArgs --log-config-file: VALUE
  EngineArgs --aggregate-engine-logging: switch
  EngineArgs --enable-logging-iteration-details: switch
  EngineArgs --log-schedule-decisions: switch
  EngineArgs --enable-request-time-stats-logging: switch
  EngineArgs --show-time-cost: switch
  EngineArgs --jit-monitor-mode: VALUE
  EngineArgs --jit-monitor-verbose: switch
  EngineArgs --show-hidden-metrics-for-version: VALUE
  EngineArgs --kv-cache-metrics: switch
  EngineArgs --kv-cache-metrics-sample: VALUE
  EngineArgs --cudagraph-metrics: switch
  EngineArgs --enable-mfu-metrics: switch
  EngineArgs --enable-mm-processor-stats: switch
  EngineArgs --enable-metrics-for-all-schedulers: switch
  EngineArgs --custom-histogram-buckets: VALUE
  EngineArgs --bucket-time-to-first-token: VALUE...
  EngineArgs --bucket-inter-token-latency: VALUE...
  EngineArgs --bucket-e2e-request-latency: VALUE...
  EngineArgs --prompt-tokens-buckets: VALUE...
  EngineArgs --generation-tokens-buckets: VALUE...
  EngineArgs --extra-metric-labels: VALUE
  EngineArgs --tokenizer-metrics-custom-labels-header: VALUE
  EngineArgs --tokenizer-metrics-allowed-custom-labels: VALUE...
  EngineArgs --per-request-spec-decode-metrics: none
  EngineArgs --kv-events-config: VALUE
  EngineArgs --ec-events-config: VALUE
  EngineArgs --load-publish-endpoint: VALUE
  EngineArgs --load-snapshot-publish-interval: VALUE
  EngineArgs --enable-forward-pass-metrics: switch
  EngineArgs --forward-pass-metrics-worker-id: VALUE
  EngineArgs --forward-pass-metrics-ipc-name: VALUE
  EngineArgs --export-metrics-to-file: switch
  EngineArgs --export-metrics-to-file-dir: VALUE
  EngineArgs --collect-detailed-traces: VALUE...
  EngineArgs --enable-trace: switch
  EngineArgs --trace-modules: VALUE
  EngineArgs --profiler-config: VALUE
  EngineArgs --ray-workers-use-nsight: switch
  EngineArgs --enable-nan-detection: switch
  EngineArgs --debug-tensor-dump-inject: VALUE
  EngineArgs --enable-layerwise-nvtx-tracing: --enable-layerwise-nvtx-marker switch
  EngineArgs --enable-profile-cuda-graph: switch
  EngineArgs --watchdog-config: VALUE
  EngineArgs --soft-watchdog-timeout: VALUE
  EngineArgs --crash-dump-folder: VALUE
  EngineArgs --debug-tensor-dump-output-folder: VALUE
  EngineArgs --debug-tensor-dump-layers: VALUE...
  EngineArgs --debug-tensor-dump-input-file: VALUE
  EngineArgs --msprobe-dump-config: VALUE
  EngineArgs --kv-canary: VALUE
  EngineArgs --kv-canary-sweep-interval: VALUE
  EngineArgs --kv-canary-real-data: VALUE
  EngineArgs --fail-on-environ-validation: switch
  CommonArgs --config: PATH
  CommonArgs --verbose: switch default=False
  CommonArgs --help: -h switch default=False
  ChatArgs --url: TEXT
  ChatArgs --model-name: TEXT
  ChatArgs --api-key: TEXT
  ChatArgs --quick: TEXT
  ChatArgs --temperature: X
  ChatArgs --top-p: X
  ChatArgs --top-k: N
  ChatArgs --repetition-penalty: X
  ChatArgs --max-tokens: N
  ChatArgs --system: --system-prompt TEXT
  ChatArgs --stats: switch
  CompleteArgs --url: TEXT
  CompleteArgs --model-name: TEXT
  CompleteArgs --api-key: TEXT
  CompleteArgs --quick: -q TEXT
  CompleteArgs --temperature: X
  CompleteArgs --top-p: X
  CompleteArgs --top-k: N
  CompleteArgs --repetition-penalty: X
  CompleteArgs --max-tokens: N
  CompleteArgs --stats: switch
  BatchArgs --input-file: -i PATH
  BatchArgs --output-file: -o PATH
  BatchArgs --enable-metrics: switch
  BatchArgs --host: --url VALUE
  BatchArgs --port: VALUE
  BatchArgs --enable-server-load-tracking: switch
  BatchArgs --enable-tokenizer-info-endpoint: switch
  BatchArgs --output-tmp-dir: VALUE
  BatchArgs --max-inflight: VALUE
  ServiceArgs --served-model-name: NAME...
  ServiceArgs --enable-prompt-tokens-details: --enable-cache-report switch default=False
  ServiceArgs --enable-force-include-usage: switch default=False
  ServiceArgs --enable-per-request-metrics: switch default=False
  ServiceArgs --trust-request-chat-template: switch default=False
  ServiceArgs --enable-prompt-token-ids: switch default=False
  ServiceArgs --response-role: TEXT default=assistant
  ServiceArgs --reasoning-effort-map: JSON
  ServiceArgs --return-tokens-as-token-ids: switch default=False
  ServiceArgs --responses-store-bytes: BYTES
  ServiceArgs --incremental-streaming-output: --stream-output switch default=False
  ServiceArgs --enable-control-routes: switch default=False
  ServiceArgs --allow-runtime-lora-updating: switch default=False
  ServiceArgs --max-tokenize-tokens: N
  ServiceArgs --enable-log-requests: --log-requests switch default=False
  ServiceArgs --disable-log-requests: switch
  ServiceArgs --enable-response-store: switch
  ServiceArgs --max-log-len: VALUE
  ServiceArgs --log-error-stack: switch
  ServiceArgs --log-requests-level: VALUE
  ServiceArgs --log-requests-format: VALUE
  ServiceArgs --log-requests-target: VALUE...
  ServiceArgs --enable-log-outputs: switch
  ServiceArgs --enable-log-deltas: switch
  ServiceArgs --enable-auto-tool-choice: switch
  ServiceArgs --exclude-tools-when-tool-choice-none: switch
  ServiceArgs --tool-strict-level: VALUE
  ServiceArgs --tool-server: 'false'
  ServiceArgs --tool-parser-plugin: 'false'
  ServiceArgs --stream-response-default-include-usage: 'false'
  ServiceArgs --chat-template-content-format: VALUE
  ServiceArgs --completion-template: 'false'
  ServiceArgs --cohere-format: cmd4
  ServiceArgs --anthropic-disabled-thinking-effort: auto
  ServiceArgs --allow-auto-truncate: 'false'
  ServiceArgs --return-input-ids: 'false'
  ServiceArgs --return-output-ids: 'false'
  ServiceArgs --trust-request-mm-kwargs: switch
  ServiceArgs --fingerprint-mode: full
  ServiceArgs --fingerprint-value: 'false'
  ServiceArgs --sse-keep-alive-interval: VALUE
  ServiceArgs --cohere-is-reasoning-model: switch
  ServiceArgs --enable-scale-out: switch
  ServiceArgs --enable-flash-late-interaction: switch
  ServiceArgs --enable-streaming-session: switch
  ServiceArgs --file-storage-path: VALUE
  ServiceArgs --asr-max-buffer-seconds: VALUE
  ServiceArgs --asr-max-concurrent-sessions: VALUE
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
  BenchServeArgs --dataset-name: random custom sharegpt default=random
  BenchServeArgs --dataset-path: PATH
  BenchServeArgs --num-prompts: N
  BenchServeArgs --random-input-len: --input-len N
  BenchServeArgs --random-output-len: N
  BenchServeArgs --random-range-ratio: X
  BenchServeArgs --random-prefix-len: --prefix-len N
  BenchServeArgs --custom-output-len: N
  BenchServeArgs --sharegpt-output-len: N
  BenchServeArgs --output-len: N
  BenchServeArgs --skip-chat-template: switch default=False
  BenchServeArgs --disable-shuffle: switch default=False
  BenchServeArgs --oversample: switch default=True
  BenchServeArgs --host: TEXT default=127.0.0.1
  BenchServeArgs --port: N default=8000
  BenchServeArgs --base-url: --url TEXT
  BenchServeArgs --backend: openai vllm openai chat openai decisions vllm systemone default=openai
  BenchServeArgs --endpoint: TEXT
  BenchServeArgs --api-key: TEXT
  BenchServeArgs --header: NAME VALUE...
  BenchServeArgs --insecure: switch default=False
  BenchServeArgs --model: TEXT
  BenchServeArgs --served-model-name: TEXT
  BenchServeArgs --extra-body: JSON
  BenchServeArgs --ignore-eos: switch default=False
  BenchServeArgs --vocab-size: N
  BenchServeArgs --seed: N default=0
  BenchServeArgs --request-rate: X
  BenchServeArgs --burstiness: X
  BenchServeArgs --max-concurrency: N
  BenchServeArgs --probe-request-rate: X
  BenchServeArgs --num-warmups: N
  BenchServeArgs --ready-check-timeout-sec: N
  BenchServeArgs --timeout: X
  BenchServeArgs --percentile-metrics: A B
  BenchServeArgs --metric-percentiles: A B
  BenchServeArgs --goodput: ttft MS...
  BenchServeArgs --disable-tqdm: switch default=False
  BenchServeArgs --save-result: switch default=False
  BenchServeArgs --append-result: switch default=False
  BenchServeArgs --save-detailed: switch default=False
  BenchServeArgs --result-dir: PATH default=.
  BenchServeArgs --result-filename: PATH
  BenchServeArgs --label: TEXT
  BenchServeArgs --metadata: KEY VALUE...
  BenchServeArgs --temperature: X
  BenchServeArgs --top-p: X
  BenchServeArgs --min-p: X
  BenchServeArgs --frequency-penalty: X
  BenchServeArgs --presence-penalty: X
  BenchServeArgs --repetition-penalty: X
  BenchServeArgs --top-k: N
  BenchServeArgs --chat-template-kwargs: JSON
  BenchServeArgs --self-timed: 'false'
  BenchServeArgs --random-batch-size: '1'
  BenchServeArgs --stream: switch
  BenchServeArgs --enable-multimodal-chat: switch
  BenchServeArgs --reranker: switch
  BenchServeArgs --custom-ensure-client-side-data: switch
  BenchServeArgs --spec-bench-output-len: VALUE
  BenchServeArgs --spec-bench-category: VALUE
  BenchServeArgs --speed-bench-dataset-subset: VALUE
  BenchServeArgs --speed-bench-output-len: VALUE
  BenchServeArgs --speed-bench-category: VALUE
  BenchServeArgs --hf-name: VALUE
  BenchServeArgs --hf-subset: VALUE
  BenchServeArgs --hf-split: VALUE
  BenchServeArgs --hf-output-len: VALUE
  BenchServeArgs --bfcl-categories: VALUE
  BenchServeArgs --blazedit-min-distance: VALUE
  BenchServeArgs --blazedit-max-distance: VALUE
  BenchServeArgs --asr-min-audio-len-sec: VALUE
  BenchServeArgs --asr-max-audio-len-sec: VALUE
  BenchServeArgs --prefix-repetition-prefix-len: VALUE
  BenchServeArgs --prefix-repetition-suffix-len: VALUE
  BenchServeArgs --prefix-repetition-num-prefixes: VALUE
  BenchServeArgs --prefix-repetition-output-len: VALUE
  BenchServeArgs --timed-trace-chunk-hash-size: VALUE
  BenchServeArgs --timed-trace-sec-multiplier: VALUE
  BenchServeArgs --timed-trace-label-timestamp: VALUE
  BenchServeArgs --timed-trace-label-input-length: VALUE
  BenchServeArgs --timed-trace-label-output-length: VALUE
  BenchServeArgs --timed-trace-label-hash-ids: VALUE
  BenchServeArgs --random-mm-base-items-per-request: VALUE
  BenchServeArgs --random-mm-num-mm-items-range-ratio: VALUE
  BenchServeArgs --random-mm-limit-mm-per-prompt: VALUE
  BenchServeArgs --random-mm-bucket-config: VALUE
  BenchServeArgs --random-mm-video-encode-fps: VALUE
  BenchServeArgs --tokenizer: VALUE
  BenchServeArgs --tokenizer-mode: VALUE
  BenchServeArgs --trust-remote-code: switch
  BenchServeArgs --skip-tokenizer-init: switch
  BenchServeArgs --logprobs: 'false'
  BenchServeArgs --use-beam-search: 'false'
  BenchServeArgs --lora-modules: 'false'
  BenchServeArgs --lora-assignment: VALUE
  BenchServeArgs --ramp-up-strategy: 'false'
  BenchServeArgs --ramp-up-start-rps: VALUE
  BenchServeArgs --ramp-up-end-rps: VALUE
  BenchServeArgs --request-id-prefix: VALUE
  BenchServeArgs --profile: switch
  BenchServeArgs --plot-timeline: switch
  BenchServeArgs --plot-dataset-stats: switch
  BenchServeArgs --timeline-itl-thresholds: VALUE
  ThroughputArgs --dataset-name: random custom sharegpt default=random
  ThroughputArgs --dataset-path: PATH
  ThroughputArgs --num-prompts: N
  ThroughputArgs --random-input-len: --input-len N
  ThroughputArgs --random-output-len: N
  ThroughputArgs --random-range-ratio: X
  ThroughputArgs --random-prefix-len: --prefix-len N
  ThroughputArgs --custom-output-len: N
  ThroughputArgs --sharegpt-output-len: N
  ThroughputArgs --output-len: N
  ThroughputArgs --skip-chat-template: switch default=False
  ThroughputArgs --disable-shuffle: switch default=False
  ThroughputArgs --oversample: switch default=True
  ThroughputArgs --n: N
  ThroughputArgs --disable-detokenize: switch default=False
  ThroughputArgs --output-json: PATH
  ThroughputArgs --num-warmups: N
  ThroughputArgs --backend: auto cpu triton torch
  ThroughputArgs --self-timed: 'false'
  ThroughputArgs --random-batch-size: '1'
  ThroughputArgs --stream: switch
  ThroughputArgs --enable-multimodal-chat: switch
  ThroughputArgs --reranker: switch
  ThroughputArgs --custom-ensure-client-side-data: switch
  ThroughputArgs --spec-bench-output-len: VALUE
  ThroughputArgs --spec-bench-category: VALUE
  ThroughputArgs --speed-bench-dataset-subset: VALUE
  ThroughputArgs --speed-bench-output-len: VALUE
  ThroughputArgs --speed-bench-category: VALUE
  ThroughputArgs --hf-name: VALUE
  ThroughputArgs --hf-subset: VALUE
  ThroughputArgs --hf-split: VALUE
  ThroughputArgs --hf-output-len: VALUE
  ThroughputArgs --bfcl-categories: VALUE
  ThroughputArgs --blazedit-min-distance: VALUE
  ThroughputArgs --blazedit-max-distance: VALUE
  ThroughputArgs --asr-min-audio-len-sec: VALUE
  ThroughputArgs --asr-max-audio-len-sec: VALUE
  ThroughputArgs --prefix-repetition-prefix-len: VALUE
  ThroughputArgs --prefix-repetition-suffix-len: VALUE
  ThroughputArgs --prefix-repetition-num-prefixes: VALUE
  ThroughputArgs --prefix-repetition-output-len: VALUE
  ThroughputArgs --timed-trace-chunk-hash-size: VALUE
  ThroughputArgs --timed-trace-sec-multiplier: VALUE
  ThroughputArgs --timed-trace-label-timestamp: VALUE
  ThroughputArgs --timed-trace-label-input-length: VALUE
  ThroughputArgs --timed-trace-label-output-length: VALUE
  ThroughputArgs --timed-trace-label-hash-ids: VALUE
  ThroughputArgs --random-mm-base-items-per-request: VALUE
  ThroughputArgs --random-mm-num-mm-items-range-ratio: VALUE
  ThroughputArgs --random-mm-limit-mm-per-prompt: VALUE
  ThroughputArgs --random-mm-bucket-config: VALUE
  ThroughputArgs --random-mm-video-encode-fps: VALUE
  ThroughputArgs --profile: switch
  ThroughputArgs --async-engine: switch
  ThroughputArgs --prequeue-requests: switch
  ThroughputArgs --disable-frontend-multiprocessing: switch
  ThroughputArgs --hf-max-batch-size: VALUE
  ThroughputArgs --hf-enable-torch-compile: switch
  ThroughputArgs --lora-path: 'false'
  ThroughputArgs --lora-assignment: VALUE
  LatencyArgs --n: N
  LatencyArgs --disable-detokenize: switch default=False
  LatencyArgs --output-json: PATH
  LatencyArgs --input-len: N
  LatencyArgs --output-len: N
  LatencyArgs --batch-size: N
  LatencyArgs --use-beam-search: switch default=False
  LatencyArgs --num-iters-warmup: N
  LatencyArgs --num-iters: N
  LatencyArgs --profile: switch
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
  POST /abort_requests: ''
  POST /adapters: ''
  DELETE /adapters/{name}: ''
  POST /api/chat: format keep_alive logprobs messages model options stream think tools top_logprobs
  POST /api/embed: dimensions input keep_alive model options truncate
  POST /api/embeddings: keep_alive model options prompt
  POST /api/generate: format images keep_alive logprobs model options prompt raw stream suffix
    system think top_logprobs
  GET /api/ps: ''
  POST /api/pull: ''
  POST /api/show: ''
  GET /api/tags: ''
  GET /api/version: ''
  POST /classify: activation add_generation_prompt add_special_tokens cache_salt chat_template_kwargs
    continue_final_message dimensionality dimensions embed_dtype encoding_format endianness
    extra_key input input_type late_chunking_params media_io_kwargs messages mm_processor_kwargs
    model normalize normalized output_dimension output_dimensionality padding priority prompt_name
    request_id task task_type truncate_prompt_tokens truncation_side use_activation
  POST /cohere/v2/chat: cache_salt chat_template_kwargs documents frequency_penalty k max_tokens
    messages model p presence_penalty priority response_format seed stop_sequences stream strict_tools
    temperature thinking tool_choice tools watermarking
  POST /cohere/v2/chat/render: cache_salt chat_template_kwargs documents frequency_penalty k
    max_tokens messages model p presence_penalty priority response_format seed stop_sequences
    stream strict_tools temperature thinking tool_choice tools watermarking
  POST /collective_rpc: ''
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
  POST /generative_scoring: add_special_tokens apply_softmax cache_salt item_first items label_token_ids
    model priority query request_id
  GET /get_model_info: ''
  GET /get_server_info: ''
  GET /get_weight_version: ''
  GET /health: ''
  GET /health_generate: ''
  POST /inference/v1/abort_requests: ''
  POST /inference/v1/generate: cache_salt content_parts extra_key features lora_path mm_processor_kwargs
    model output_mode parse_context priority reasoning_ended reasoning_parser_kwargs request_id
    return_prompt_features return_token_ids sampling_params stream stream_options token_ids
  GET /inference/v1/render_fingerprint: ''
  POST /init_weight_transfer_engine: ''
  POST /init_weights_update_group: ''
  POST /invocations: ''
  GET /is_paused: ''
  GET /is_sleeping: ''
  GET /load: ''
  POST /load_lora_adapter: ''
  GET /metrics: ''
  GET /model_info: ''
  GET /openapi.json: ''
  POST /pause: ''
  POST /pause_generation: ''
  GET /ping: ''
  POST /ping: ''
  POST /pooling: activation add_generation_prompt add_special_tokens cache_salt chat_template_kwargs
    continue_final_message dimensionality dimensions embed_dtype encoding_format endianness
    extra_key input input_type late_chunking_params media_io_kwargs messages mm_processor_kwargs
    model normalize normalized output_dimension output_dimensionality padding priority prompt_name
    request_id task task_type truncate_prompt_tokens truncation_side use_activation
  POST /release_memory_occupation: ''
  POST /rerank: activation add_special_tokens cache_salt chat_template_kwargs dimensions documents
    extra_key instruction max_tokens_per_doc max_tokens_per_query media_io_kwargs mm_processor_kwargs
    model normalize padding priority prompt_name query raw_scores request_id return_documents
    return_text texts top_n truncate truncate_prompt_tokens truncation_direction truncation_side
    use_activation
  POST /reset_encoder_cache: ''
  POST /reset_mm_cache: ''
  POST /reset_prefix_cache: ''
  POST /resume: ''
  POST /resume_memory_occupation: ''
  POST /score: activation add_special_tokens cache_salt chat_template_kwargs data_1 data_2 dimensions
    documents extra_key instruction items max_tokens_per_doc max_tokens_per_query media_io_kwargs
    mm_processor_kwargs model normalize padding priority prompt_name queries request_id text_1
    text_2 truncate_prompt_tokens truncation_side use_activation
  GET /server_info: ''
  POST /sleep: ''
  POST /start_weight_update: ''
  POST /tokenize: add_generation_prompt add_special_tokens allowed_token_ids bad_words best_of
    cache_salt chat_template chat_template_kwargs continue_final_message custom_params detokenize
    documents ebnf echo enable_thinking extra_key frequency_penalty function_call functions
    grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include_stop_str_in_output json_schema length_penalty logit_bias logprob_token_ids
    lora_path max_thinking_tokens max_tokens media_io_kwargs messages min_p min_tokens mm_processor_kwargs
    model n parallel_tool_calls presence_penalty priority prompt prompt_logprobs reasoning reasoning_budget_tokens
    reasoning_effort regex repetition_penalty request_id response_format return_token_ids return_token_strs
    return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache skip_special_tokens
    spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options
    structural_tag structured_outputs temperature thinking thinking_budget thinking_budget_tokens
    thinking_token_budget tool_choice tools top_k top_p truncate_prompt_tokens truncation_side
    use_beam_search user verbosity watermarking
  GET /tokenizer_info: ''
  POST /unload_lora_adapter: ''
  POST /update_weights: ''
  PUT /update_weights: ''
  POST /update_weights_from_disk: ''
  POST /update_weights_from_distributed: ''
  POST /update_weights_from_tensor: ''
  POST /v1/chat/completions: add_generation_prompt add_special_tokens allowed_token_ids bad_words
    best_of cache_salt chat_template chat_template_kwargs continue_final_message custom_params
    detokenize documents ebnf echo enable_thinking extra_key frequency_penalty function_call
    functions grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include_reasoning include_stop_str_in_output json_schema kv_transfer_params length_penalty
    logit_bias logprob_token_ids logprobs lora_path max_completion_tokens max_thinking_tokens
    max_tokens media_io_kwargs messages min_p min_tokens mm_processor_kwargs model n parallel_tool_calls
    presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens reasoning_effort
    regex repetition_penalty request_id response_format return_prompt_text return_token_ids
    return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache skip_special_tokens
    spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options
    structural_tag structured_outputs temperature thinking thinking_budget thinking_budget_tokens
    thinking_token_budget tool_choice tools top_k top_logprobs top_p truncate_prompt_tokens
    truncation_side use_beam_search user verbosity watermarking
  POST /v1/chat/completions/batch: add_generation_prompt add_special_tokens allowed_token_ids
    bad_words best_of cache_salt chat_template chat_template_kwargs continue_final_message custom_params
    detokenize documents ebnf echo enable_thinking extra_key frequency_penalty function_call
    functions grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include_reasoning include_stop_str_in_output json_schema kv_transfer_params length_penalty
    logit_bias logprob_token_ids logprobs lora_path max_completion_tokens max_thinking_tokens
    max_tokens media_io_kwargs messages min_p min_tokens mm_processor_kwargs model n parallel_tool_calls
    presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens reasoning_effort
    regex repetition_penalty request_id response_format return_prompt_text return_token_ids
    return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache skip_special_tokens
    spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options
    structural_tag structured_outputs temperature thinking thinking_budget thinking_budget_tokens
    thinking_token_budget tool_choice tools top_k top_logprobs top_p truncate_prompt_tokens
    truncation_side use_beam_search user verbosity watermarking
  POST /v1/chat/completions/derender: chat_request generate_chunk generate_response model prompt_token_ids
    prompt_tokens stream stream_state
  POST /v1/chat/completions/render: add_generation_prompt add_special_tokens allowed_token_ids
    bad_words best_of cache_salt chat_template chat_template_kwargs continue_final_message custom_params
    detokenize documents ebnf echo enable_thinking extra_key frequency_penalty function_call
    functions grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include_reasoning include_stop_str_in_output json_schema kv_transfer_params length_penalty
    logit_bias logprob_token_ids logprobs lora_path max_completion_tokens max_thinking_tokens
    max_tokens media_io_kwargs messages min_p min_tokens mm_payload mm_processor_kwargs model
    n parallel_tool_calls presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens
    reasoning_effort regex repetition_penalty request_id response_format return_prompt_text
    return_token_ids return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start
    seed skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    stream stream_interval stream_options structural_tag structured_outputs temperature thinking
    thinking_budget thinking_budget_tokens thinking_token_budget tool_choice tools top_k top_logprobs
    top_p truncate_prompt_tokens truncation_side use_beam_search user verbosity watermarking
  POST /v1/completions: add_special_tokens allowed_token_ids bad_words best_of cache_salt custom_params
    detokenize ebnf echo extra_key frequency_penalty grammar guided_choice guided_grammar guided_json
    guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output json_schema
    length_penalty logit_bias logprob_token_ids logprobs lora_path max_thinking_tokens max_tokens
    min_p min_tokens model n presence_penalty priority prompt prompt_logprobs reasoning_budget_tokens
    regex repetition_penalty request_id response_format return_token_ids return_tokens_as_token_ids
    routed_experts_prompt_start seed skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens
    stop stop_token_ids stream stream_interval stream_options structural_tag structured_outputs
    suffix temperature thinking_budget thinking_budget_tokens thinking_token_budget top_k top_p
    truncate_prompt_tokens truncation_side use_beam_search user watermarking
  POST /v1/completions/derender: completion_request generate_chunk generate_responses model
    prompt_token_ids prompt_tokens stream stream_state
  POST /v1/completions/render: add_special_tokens allowed_token_ids bad_words best_of cache_salt
    custom_params detokenize ebnf echo extra_key frequency_penalty grammar guided_choice guided_grammar
    guided_json guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output
    json_schema length_penalty logit_bias logprob_token_ids logprobs lora_path max_thinking_tokens
    max_tokens min_p min_tokens mm_payload model n presence_penalty priority prompt prompt_logprobs
    reasoning_budget_tokens regex repetition_penalty request_id response_format return_token_ids
    return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream stream_interval
    stream_options structural_tag structured_outputs suffix temperature thinking_budget thinking_budget_tokens
    thinking_token_budget top_k top_p truncate_prompt_tokens truncation_side use_beam_search
    user watermarking
  POST /v1/decisions: cache_salt input model priority questions request_id
  POST /v1/embeddings: activation add_generation_prompt add_special_tokens cache_salt chat_template_kwargs
    continue_final_message dimensionality dimensions embed_dtype encoding_format endianness
    extra_key input input_type late_chunking_params media_io_kwargs messages mm_processor_kwargs
    model normalize normalized output_dimension output_dimensionality padding priority prompt_name
    request_id task task_type truncate_prompt_tokens truncation_side use_activation
  POST /v1/load_lora_adapter: ''
  POST /v1/messages: add_generation_prompt allowed_token_ids bad_words best_of cache_salt chat_template
    chat_template_kwargs context_management continue_final_message custom_params detokenize
    documents ebnf echo enable_thinking extra_key frequency_penalty grammar guided_choice guided_grammar
    guided_json guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output
    json_schema length_penalty logit_bias logprob_token_ids lora_path max_thinking_tokens max_tokens
    mcp_servers media_io_kwargs messages min_p min_tokens mm_processor_kwargs model n output_config
    output_format presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens
    reasoning_effort regex repetition_penalty request_id response_format resumption return_token_ids
    return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache skip_special_tokens
    spaces_between_special_tokens stop stop_sequences stop_token_ids stream stream_interval
    stream_options structural_tag structured_outputs system temperature thinking thinking_budget
    thinking_budget_tokens thinking_token_budget thread tool_choice tools top_k top_p truncate_prompt_tokens
    truncation_side use_beam_search user watermarking
  POST /v1/messages/count_tokens: add_generation_prompt allowed_token_ids bad_words best_of
    cache_salt chat_template chat_template_kwargs context_management continue_final_message
    custom_params detokenize documents ebnf echo enable_thinking extra_key frequency_penalty
    grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include_stop_str_in_output json_schema length_penalty logit_bias logprob_token_ids
    lora_path max_thinking_tokens max_tokens mcp_servers media_io_kwargs messages min_p min_tokens
    mm_processor_kwargs model n output_config output_format presence_penalty priority prompt_logprobs
    reasoning reasoning_budget_tokens reasoning_effort regex repetition_penalty request_id response_format
    resumption return_token_ids return_tokens_as_token_ids routed_experts_prompt_start seed
    skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    stream stream_interval stream_options structural_tag structured_outputs system temperature
    thinking thinking_budget thinking_budget_tokens thinking_token_budget thread tool_choice
    tools top_k top_p truncate_prompt_tokens truncation_side use_beam_search user watermarking
  POST /v1/messages/render: add_generation_prompt allowed_token_ids bad_words best_of cache_salt
    chat_template chat_template_kwargs context_management continue_final_message custom_params
    detokenize documents ebnf echo enable_thinking extra_key frequency_penalty grammar guided_choice
    guided_grammar guided_json guided_regex guided_whitespace_pattern ignore_eos include_stop_str_in_output
    json_schema length_penalty logit_bias logprob_token_ids lora_path max_thinking_tokens max_tokens
    mcp_servers media_io_kwargs messages min_p min_tokens mm_payload mm_processor_kwargs model
    n output_config output_format presence_penalty priority prompt_logprobs reasoning reasoning_budget_tokens
    reasoning_effort regex repetition_penalty request_id response_format resumption return_token_ids
    return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_sequences stop_token_ids stream
    stream_interval stream_options structural_tag structured_outputs system temperature thinking
    thinking_budget thinking_budget_tokens thinking_token_budget thread tool_choice tools top_k
    top_p truncate_prompt_tokens truncation_side use_beam_search user watermarking
  GET /v1/models: ''
  GET /v1/models/{id}: ''
  POST /v1/rerank: activation add_special_tokens cache_salt chat_template_kwargs dimensions
    documents extra_key instruction max_tokens_per_doc max_tokens_per_query media_io_kwargs
    mm_processor_kwargs model normalize padding priority prompt_name query raw_scores request_id
    return_documents return_text texts top_n truncate truncate_prompt_tokens truncation_direction
    truncation_side use_activation
  POST /v1/responses: add_generation_prompt allowed_token_ids background bad_words best_of cache_salt
    chat_template chat_template_kwargs continue_final_message custom_params detokenize documents
    ebnf echo enable_response_messages enable_thinking extra_key frequency_penalty grammar guided_choice
    guided_grammar guided_json guided_regex guided_whitespace_pattern ignore_eos include include_stop_str_in_output
    input instructions json_schema length_penalty logit_bias logprob_token_ids lora_path max_output_tokens
    max_thinking_tokens max_tokens media_io_kwargs metadata min_p min_tokens mm_processor_kwargs
    model n parallel_tool_calls presence_penalty previous_response_id priority prompt_cache_options
    prompt_logprobs reasoning reasoning_budget_tokens reasoning_effort regex repetition_penalty
    request_id response_format return_token_ids return_tokens_as_token_ids routed_experts_prompt_start
    seed skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    store stream stream_interval stream_options structural_tag structured_outputs temperature
    text thinking thinking_budget thinking_budget_tokens thinking_token_budget tool_choice tools
    top_k top_logprobs top_p truncate_prompt_tokens truncation truncation_side use_beam_search
    user watermarking
  POST /v1/responses/input_tokens: add_generation_prompt allowed_token_ids background bad_words
    best_of cache_salt chat_template chat_template_kwargs continue_final_message custom_params
    detokenize documents ebnf echo enable_response_messages enable_thinking extra_key frequency_penalty
    grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include include_stop_str_in_output input instructions json_schema length_penalty
    logit_bias logprob_token_ids lora_path max_output_tokens max_thinking_tokens max_tokens
    media_io_kwargs metadata min_p min_tokens mm_processor_kwargs model n parallel_tool_calls
    presence_penalty previous_response_id priority prompt_cache_options prompt_logprobs reasoning
    reasoning_budget_tokens reasoning_effort regex repetition_penalty request_id response_format
    return_token_ids return_tokens_as_token_ids routed_experts_prompt_start seed skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids store stream stream_interval
    stream_options structural_tag structured_outputs temperature text thinking thinking_budget
    thinking_budget_tokens thinking_token_budget tool_choice tools top_k top_logprobs top_p
    truncate_prompt_tokens truncation truncation_side use_beam_search user watermarking
  POST /v1/responses/render: add_generation_prompt allowed_token_ids background bad_words best_of
    cache_salt chat_template chat_template_kwargs continue_final_message custom_params detokenize
    documents ebnf echo enable_response_messages enable_thinking extra_key frequency_penalty
    grammar guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos include include_stop_str_in_output input instructions json_schema length_penalty
    logit_bias logprob_token_ids lora_path max_output_tokens max_thinking_tokens max_tokens
    media_io_kwargs metadata min_p min_tokens mm_payload mm_processor_kwargs model n parallel_tool_calls
    presence_penalty previous_response_id priority prompt_cache_options prompt_logprobs reasoning
    reasoning_budget_tokens reasoning_effort regex repetition_penalty request_id response_format
    return_token_ids return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start
    seed skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    store stream stream_interval stream_options structural_tag structured_outputs temperature
    text thinking thinking_budget thinking_budget_tokens thinking_token_budget tool_choice tools
    top_k top_logprobs top_p truncate_prompt_tokens truncation truncation_side use_beam_search
    user watermarking
  DELETE /v1/responses/{id}: ''
  GET /v1/responses/{id}: ''
  POST /v1/responses/{id}/cancel: ''
  POST /v1/score: activation add_special_tokens cache_salt chat_template_kwargs data_1 data_2
    dimensions documents extra_key instruction items max_tokens_per_doc max_tokens_per_query
    media_io_kwargs mm_processor_kwargs model normalize padding priority prompt_name queries
    request_id text_1 text_2 truncate_prompt_tokens truncation_side use_activation
  POST /v1/systemone: cache_salt chat_template_kwargs images instructions model priority questions
    request_id state videos
  POST /v1/unload_lora_adapter: ''
  POST /v2/chat: cache_salt chat_template_kwargs documents frequency_penalty k max_tokens messages
    model p presence_penalty priority response_format seed stop_sequences stream strict_tools
    temperature thinking tool_choice tools watermarking
  POST /v2/embed: activation add_special_tokens cache_salt chat_template_kwargs dimensions embedding_types
    extra_key input_type inputs max_tokens media_io_kwargs mm_processor_kwargs model normalize
    output_dimension padding priority prompt_name request_id texts truncate truncate_prompt_tokens
    truncation_side use_activation
  POST /v2/rerank: activation add_special_tokens cache_salt chat_template_kwargs dimensions
    documents extra_key instruction max_tokens_per_doc max_tokens_per_query media_io_kwargs
    mm_processor_kwargs model normalize padding priority prompt_name query raw_scores request_id
    return_documents return_text texts top_n truncate truncate_prompt_tokens truncation_direction
    truncation_side use_activation
  GET /version: ''
  POST /wake_up: ''
  POST /weight_checker: ''
  GET /weight_version: ''

metrics:
  http_request_duration_highr_seconds: histogram
  http_requests_total: counter
  process_cpu_seconds_total: counter
  process_max_fds: gauge
  process_open_fds: gauge
  process_resident_memory_bytes: gauge
  process_start_time_seconds: gauge
  process_virtual_memory_bytes: gauge
  python_gc_collections_total: counter generation
  python_gc_objects_collected_total: counter generation
  python_gc_objects_uncollectable_total: counter generation
  python_info: gauge implementation major minor patchlevel version
  vllm:admission_rejections_total: counter engine model_name reason
  vllm:cache_config_info: gauge block_size enable_prefix_caching engine kv_cache_max_concurrency
    kv_cache_size_tokens model_name num_gpu_blocks
  vllm:e2e_request_latency_seconds: histogram engine model_name
  vllm:engine_sleep_state: gauge engine model_name sleep_state
  vllm:external_prefix_cache_hits_total: counter engine model_name
  vllm:generation_tokens_total: counter engine model_name
  vllm:inter_token_latency_seconds: histogram engine model_name
  vllm:iteration_tokens_total: histogram engine model_name
  vllm:kv_cache_usage_perc: gauge engine model_name
  vllm:lora_requests_info: gauge engine max_lora model_name running_lora_adapters waiting_lora_adapters
  vllm:mm_cache_hits_total: counter engine model_name
  vllm:mm_cache_queries_total: counter engine model_name
  vllm:model_loads_total: counter engine model_name
  vllm:num_preemptions_total: counter engine model_name
  vllm:num_replicas_working: gauge engine model_name
  vllm:num_requests_admitted: gauge engine model_name
  vllm:num_requests_refused_total: counter engine model_name
  vllm:num_requests_running: gauge engine model_name
  vllm:num_requests_waiting: gauge engine model_name
  vllm:num_requests_waiting_by_reason: gauge engine model_name reason
  vllm:prefix_cache_hits_total: counter engine model_name
  vllm:prefix_cache_queries_total: counter engine model_name
  vllm:prompt_tokens_total: counter engine model_name
  vllm:request_decode_time_seconds: histogram engine model_name
  vllm:request_generation_tokens: histogram engine model_name
  vllm:request_inference_time_seconds: histogram engine model_name
  vllm:request_max_num_generation_tokens: histogram engine model_name
  vllm:request_num_preemptions: histogram engine model_name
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
