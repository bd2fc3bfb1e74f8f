"""The options of `vllm serve` and of vLLM's `LLM` that have no setting here, and what to say about each.

An option that can change no answer and opens no hole is accepted with a note. Any other is refused, unless its value
asks for what happens anyway. In the lists, `name` is a switch, `name=` takes a value, and `name=*` takes several.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class VllmOption:
    """One of vLLM's options. `reason` says why it isn't needed, or else what to do instead."""

    takes: Literal["", "=", "=*"]
    reason: str
    is_needless: bool  # whatever its value
    is_neutral: Callable[[Any], bool]  # an empty, false or zero value always is
    is_moot: Callable[[Mapping[str, Any]], bool] = lambda settings: False  # given the other settings


def _options(reason: str, names: str, is_neutral: Callable[[Any], bool], *, is_needless: bool) -> dict[str, Any]:
    return {
        name.replace("-", "_"): VllmOption(
            takes=equals + star,  # type: ignore[arg-type]
            reason=reason,
            is_needless=is_needless,
            is_neutral=is_neutral,
        )
        for name, equals, star in (word.partition("=") for word in names.split())
    }


def _needless(reason: str, names: str) -> dict[str, VllmOption]:
    return _options(reason, names, lambda value: True, is_needless=True)


def _refused(advice: str, names: str, unless: tuple[Any, ...] | Callable[[Any], bool] = ()) -> dict[str, VllmOption]:
    return _options(advice, names, unless if callable(unless) else unless.__contains__, is_needless=False)


def _only_with(setting: str, start: str, options: dict[str, VllmOption]) -> dict[str, VllmOption]:
    """Returns options that are refused only beside a setting whose value, as text, has this start."""

    def is_moot(settings: Mapping[str, Any]) -> bool:
        return not str(settings.get(setting)).startswith(start)

    return {name: replace(option, is_moot=is_moot) for name, option in options.items()}


def _only_names_a_backend(config: Any) -> bool:
    harmless = ("backend", "reasoning_parser", "reasoning_parser_plugin")
    return isinstance(config, Mapping) and not any(value for name, value in config.items() if name not in harmless)


def _only_names_tags(config: Any) -> bool:
    """Tells whether a `reasoning_config` is free of words that vLLM would put into the model's thinking."""
    return isinstance(config, Mapping) and all(len(str(value).split()) <= 1 for value in config.values())


VLLM_OPTIONS: dict[str, VllmOption] = {
    **_only_with(
        "kv_cache_dtype",
        "fp8",
        _refused(
            "Leave it out. An FP8 KV cache is used in every layer, with the checkpoint's scales or else 1.",
            "kv-cache-dtype-skip-layers=* calculate-kv-scales",
        ),
    ),
    **_needless(
        "the formats of messages, tool calls and thinking are read from the chat template",
        """enable-auto-tool-choice tool-call-parser= tool-parser-plugin= tool-strict-level= reasoning-parser=
        reasoning-parser-plugin= enable-reasoning chat-template-content-format= interleave-mm-strings
        anthropic-disabled-thinking-effort= cohere-format= cohere-is-reasoning-model guided-decoding-backend=""",
    ),
    **_needless(
        "that is always on",
        """enable-chunked-prefill enable-prompt-tokens-details enable-request-id-headers enable-offline-docs
        enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none trust-request-mm-kwargs""",
    ),
    **_needless(
        "the engine chooses its own kernels and graphs",
        """model-impl= attention-backend= attention-config= compilation-config= optimization-level= performance-mode=
        kernel-config= ir-op-priority= enable-flashinfer-autotune monokernel moe-backend= linear-backend=
        sparse-indexer-topk-backend= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= mamba-backend=
        mamba-ssu-algorithm= mamba-prefill-backend= use-replayssm replayssm-buffer-len= use-fp64-gumbel
        cudagraph-capture-sizes=* cuda-graph-sizes=* max-cudagraph-capture-size= max-seq-len-to-capture=
        disable-cascade-attn mm-encoder-attn-backend= enable-flash-late-interaction engram-config= additional-config=
        disable-flashinfer-autotune numa-bind numa-bind-nodes=* numa-bind-cpus=*""",
    ),
    **_needless(
        "the engine lays out its own memory and caches",
        """block-size= swap-space= num-gpu-blocks-override= enable-extensible-kv-cache prefix-caching-hash-algo=
        prefix-cache-retention-interval= prefix-match-unit=
        kv-sharing-fast-prefill swa-bounded-replay disable-sliding-window disable-hybrid-kv-cache-manager
        use-v2-block-manager mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-cache-mode= mamba-block-size=
        enable-mamba-shared-prefix-checkpoint enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds=
        enable-cumem-allocator enable-shm-tensor-arena encoder-cache-size= mm-processor-cache-gb=
        mm-processor-cache-type= disable-mm-preprocessor-cache mm-hasher-algorithm= mm-shm-cache-max-object-size-mb=
        mm-shm-cache-buffer-name= skip-mm-profiling mm-tensor-ipc= mm-processor-device= mm-ipc-gpu-memory-gb=
        mm-device-do-normalize""",
    ),
    **_needless(
        "weights and the KV cache stay on the model's device, where they must fit",
        """cpu-offload-gb= cpu-offload-params=* offload-backend= offload-group-size= offload-num-in-group=
        offload-prefetch-step= offload-params=* kv-offloading-size= kv-offloading-backend=""",
    ),
    **_needless(
        "the scheduler has no such setting",
        """scheduling-policy= async-scheduling async-scheduling-depth= num-scheduler-steps= max-num-scheduled-tokens=
        max-num-active-seqs= max-num-inflight-kv-loads= max-async-kv-loads-per-step= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills= watermark=
        disable-chunked-mm-input scheduler-reserve-full-isl prefill-schedule-interval= enable-prefill-hold
        prefill-hold-ttft-weight= prefill-hold-max-wait= cache-aware-admission-window= cache-aware-admission-threshold=
        stream-interval=""",
    ),
    **_needless(
        "a model is split only by tensor parallelism, within one machine",
        """distributed-executor-backend= master-addr= master-port= distributed-timeout-seconds=
        cpu-distributed-timeout-seconds= dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size=
        cp-kv-cache-interleave-size= data-parallel-size-local= data-parallel-address= data-parallel-rpc-port=
        data-parallel-backend= data-parallel-coordinator-startup-timeout-seconds= data-parallel-supervisor-port=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=
        dp-sync-interval= disable-nccl-for-dp-synchronization enable-hc-sp enable-expert-parallel
        enable-batch-sharded-sampling enable-ep-weight-filter all2all-backend= all2all-timeout-seconds= enable-dbo
        ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= enable-elastic-ep
        elastic-ep-max-dp-size= enable-eplb eplb-config= expert-placement-strategy= max-parallel-loading-workers=
        ray-workers-use-nsight disable-custom-all-reduce pp-microbatch-min-tokens= mm-encoder-tp-mode=""",
    ),
    **_needless(
        "weights are read from safetensors in one way, and a checkpoint's code is never run",
        """code-revision= safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns=* use-tqdm-on-load release-weight-page-cache pt-load-map-location=
        shuffle-safetensors-files allow-deprecated-quantization model-share-config=""",
    ),
    **_needless(
        "logs and metrics have one form, and the console shows each request",
        """disable-log-stats enable-log-requests disable-log-requests enable-log-outputs enable-log-deltas max-log-len=
        log-error-stack log-level= logging-config= log-config-file= uvicorn-log-level= disable-uvicorn-access-log
        disable-access-log-for-endpoints= aggregate-engine-logging enable-logging-iteration-details
        show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets=
        cudagraph-metrics enable-mfu-metrics enable-per-request-metrics per-request-spec-decode-metrics=
        enable-server-load-tracking jit-monitor-mode= jit-monitor-verbose fail-on-environ-validation""",
    ),
    **_needless(
        "there is no tracing or profiling",
        "otlp-traces-endpoint= collect-detailed-traces=* enable-layerwise-nvtx-tracing profiler-config=",
    ),
    **_needless(
        "the service runs and restarts its own processes",
        """api-server-count= renderer-num-workers= disable-frontend-multiprocessing enable-fault-tolerance
        fault-tolerance-config= watchdog-config= endpoint-plugin-stop-timeout=""",
    ),
    **_needless(
        "the requests that it would allow are still refused",
        """trust-request-chat-template enable-prompt-embeds enable-mm-embeds enable-prompt-token-ids enable-scale-out
        enable-trace-replay allowed-local-media-path= tool-server= weight-transfer-config= mm-tensor-refs-config=
        enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=*
        enable-nccl-comm-suspend checkpoint-prepare-on-startup""",
    ),
    **_needless(
        "it only tunes what is refused here",
        """max-expert-lora-rank= max-lora-cls-labels= enable-tower-connector-lora
        enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras
        video-pruning-method= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= ec-manager-config=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap""",
    ),
    **_needless(
        "the service has limits of its own",
        "max-tokenize-tokens= h11-max-incomplete-event-size= h11-max-header-count=",
    ),
    **_needless("INFERENCE_MAX_QUEUE limits a model's queue", "max-num-queued-reqs= max-num-queued-tokens="),
    **_needless("INFERENCE_DRAIN_SECONDS is how long running requests get to finish", "shutdown-timeout="),
    **_needless("a fingerprint is always the digest of the model", "fingerprint-mode= fingerprint-value="),
    **_needless("a stream's keep-alive can't be set", "sse-keep-alive-interval="),
    **_needless("/docs and /openapi.json stay open, and show no data", "disable-fastapi-docs"),
    **_needless("the API takes keys, and no cookies", "allow-credentials"),
    **_needless("the tokenizer is always loaded", "skip-tokenizer-init"),
    **_refused(
        "Put a TLS proxy in front, as docs/deployment.md shows.",
        "ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh",
    ),
    **_refused("Listen on a port of 127.0.0.1, which needs a key too.", "uds="),
    **_refused("Only serve has routes.", "root-path=", unless=("/",)),
    **_refused("Do that in a proxy in front.", "middleware= allowed-methods= allowed-headers=", unless=(["*"],)),
    **_refused("Use the HTTP API.", "grpc grpc-port= tokens-only"),
    **_refused(
        "Media URLs may name any public host, and no private one. Limit them with a firewall.",
        "allowed-media-domains=*",
    ),
    **_refused("Set the variable HF_TOKEN.", "hf-token=", unless=(True,)),
    **_refused("Set the variable CUDA_VISIBLE_DEVICES.", "device-ids="),
    **_refused(
        "A model is split only by tensor_parallel_size. For more copies of it, give serve --replicas.",
        "pipeline-parallel-size= data-parallel-size= decode-context-parallel-size= prefill-context-parallel-size=",
        unless=(1,),
    ),
    **_refused("For several machines, run the command worker on each.", "nnodes=", unless=(1,)),
    **_refused(
        "For several machines, run the command worker on each.",
        """headless headless-client-handshake-address= node-rank= data-parallel-rank= data-parallel-start-rank=
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb""",
    ),
    **_refused(
        "Each replica does all the work of a request, and shares no cache. Leave it out.",
        "kv-transfer-config= kv-events-config= ec-transfer-config= ec-events-config= mm-encoder-only",
    ),
    **_needless(
        "adapters are kept in one way", "lora-dtype= lora-split-k-reduction= fully-sharded-loras specialize-active-lora"
    ),
    **_only_with(
        "enable_lora",
        "True",
        _refused("An adapter is applied to all the modules that it has. Leave it out.", "lora-target-modules=*"),
    ),
    **_refused("Each request names its own adapter.", "default-mm-loras="),
    **_refused("Give lora_request with each call.", "lora-modules=*"),
    **_refused("Diffusion models are not served.", "diffusion-config="),
    **_refused(
        "Checkpoints are read in transformers' format. Leave it out if this one has config.json and tokenizer.json.",
        "tokenizer-mode= config-format=",
        unless=("auto", "hf", "slow"),
    ),
    **_refused("Give the changes in hf_overrides.", "hf-config-path= rope-scaling= rope-theta="),
    **_refused(
        "Use quantization, which rounds the decoder to int8 or int4.", "quantization-config= mm-encoder-attn-dtype="
    ),
    **_refused(
        "No plug-in is run. Leave it out.",
        """logits-processors=* io-processor-plugin= model-class-overrides= worker-cls= worker-extension-cls=
        scheduler-cls=""",
        unless=("auto",),
    ),
    **_refused("Send logit_bias with each request.", "masked-token-ids=*"),
    **_refused("Answers carry no watermark. Leave it out.", "watermark-config="),
    **_refused("Logprobs are always those of the raw logits.", "logprobs-mode=", unless=("raw_logprobs",)),
    **_refused(
        "Answers hold only text, tokens and logprobs. Leave it out.",
        "enable-return-routed-experts return-sampling-mask aux-output-config=",
    ),
    **_refused("Send media_io_kwargs with each request.", "media-io-kwargs="),
    **_refused("Ask for fewer frames or pixels with mm_processor_kwargs.", "video-pruning-rate="),
    **_refused("Give chat_template or default_chat_template_kwargs.", "reasoning-effort-map= chat-template-config="),
    **_refused("An answer's role is always assistant.", "response-role=", unless=("assistant",)),
    **_refused("Send stream_options.include_usage with each request.", "enable-force-include-usage"),
    **_refused("Send return_tokens_as_token_ids with each request.", "return-tokens-as-token-ids"),
    **_refused(
        "Keep only its backend and parser, and send the rest in each request's structured_outputs.",
        "structured-outputs-config=",
        unless=_only_names_a_backend,
    ),
    **_refused("Thinking is ended by the template's own tag alone.", "reasoning-config=", unless=_only_names_tags),
}
