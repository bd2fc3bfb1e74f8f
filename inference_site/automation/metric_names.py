"""The metrics that each model has: our name for each, vLLM's, its meaning, and the statistic that it shows."""

from typing import NamedTuple


class Name(NamedTuple):
    """One metric. It is exported as `inference_` and our name, and again as `vllm:` and each of vLLM's."""

    ours: str
    source: str  # an attribute of `TrafficStats`, or for a gauge, of `Gauges`
    meaning: str
    vllm: tuple[str, ...] = ()


COUNTERS = (
    Name("prompt_tokens", "prompt_tokens", "Tokens of prompts.", ("prompt_tokens", "prefix_cache_queries")),
    Name(
        "cached_tokens", "cached_tokens", "Prompt tokens from the cache.", ("prompt_tokens_cached", "prefix_cache_hits")
    ),
    Name("completion_tokens", "completion_tokens", "Tokens generated.", ("generation_tokens",)),
    Name("preemptions", "details.preemptions", "Sequences that had to give up their KV cache.", ("num_preemptions",)),
    Name("draft_tokens", "details.draft_tokens", "Draft tokens verified.", ("spec_decode_num_draft_tokens",)),
    Name(
        "accepted_draft_tokens",
        "details.accepted_draft_tokens",
        "Draft tokens that were right.",
        ("spec_decode_num_accepted_tokens",),
    ),
)
CHOICES = Name("choices", "details.finish_reasons", "Answers that have ended, by the reason.", ("request_success",))
HISTOGRAMS = (
    Name("first_token_seconds", "first_token", "From arrival to the first token.", ("time_to_first_token_seconds",)),
    Name(
        "per_token_seconds",
        "per_token",
        "A request's mean time for later tokens.",
        ("request_time_per_output_token_seconds",),
    ),
    Name(
        "inter_token_seconds",
        "details.inter_token",
        "From one token of an answer to the next, in the engine.",
        ("inter_token_latency_seconds",),
    ),
    Name("request_seconds", "details.request", "From arrival to the end.", ("e2e_request_latency_seconds",)),
    Name("queue_seconds", "details.queue", "From arrival to a request's first step.", ("request_queue_time_seconds",)),
    Name(
        "prefill_seconds",
        "details.prefill",
        "From a request's first step to its first token.",
        ("request_prefill_time_seconds",),
    ),
    Name("decode_seconds", "details.decode", "From the first token to the end.", ("request_decode_time_seconds",)),
    Name("prompt_length_tokens", "details.prompt_length", "The length of a prompt.", ("request_prompt_tokens",)),
    Name(
        "completion_length_tokens",
        "details.completion_length",
        "The length of an answer.",
        ("request_generation_tokens",),
    ),
    Name(
        "longest_completion_tokens",
        "details.longest_completion",
        "The length of a request's longest answer.",
        ("request_max_num_generation_tokens",),
    ),
    Name("step_tokens", "details.step_length", "Tokens computed in one step.", ("iteration_tokens_total",)),
)
GAUGES = (
    Name(
        "queue_depth",
        "queued",
        "Requests and sequences that are waiting, without rows of batches.",
        ("num_requests_waiting",),
    ),
    Name("running_sequences", "running", "Sequences in the engines.", ("num_requests_running",)),
    Name(
        "kv_cache_use_ratio",
        "cache_use",
        "The share of the fullest replica's KV cache that is held.",
        ("kv_cache_usage_perc",),
    ),
)
