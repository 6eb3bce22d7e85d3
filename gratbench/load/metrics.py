"""The metrics of a pass of requests. docs/serving-metrics.md defines each."""

from gratbench.metrics import Spec, cost, count, peak, speed

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}
STATISTICS = ("mean", *PERCENTILES)
LATENCIES = ("ttft", "tpot", "itl", "e2el")
FAILURES = ("connect", "http_error", "error_event", "timeout", "cut_stream", "bad_stream")
MOST_POSITIONS = 64  # of a draft, whose acceptance is recorded; llama.cpp's longest default draft
ACCEPTANCE_LENGTH = "spec_decode_acceptance_length"
ACCEPTANCE_SHARE = "spec_decode_acceptance_share"
# A name for each position of a draft, from the first.
POSITION_SHARES = [f"spec_decode_accepted_at_{position}" for position in range(1, MOST_POSITIONS + 1)]
# The kinds of natural prompt. A drafter guesses their replies with very different success.
KINDS = ("prose", "code", "rewrite", "quote")
# The metrics that each kind has too, as in code_mean_tpot_ms.
OF_EACH_KIND = (
    *("completed", "mean_output_len", "mean_ttft_ms", "mean_tpot_ms"),
    *(ACCEPTANCE_LENGTH, ACCEPTANCE_SHARE),
)

LOAD_METRICS = {
    "completed": count("requests"),
    "failed": count("requests"),
    **{f"failed_{reason}": count("requests") for reason in FAILURES},
    "total_input_tokens": count("tokens"),
    "total_output_tokens": count("tokens"),
    "duration_s": Spec("s"),
    "request_throughput": speed("req/s"),
    "output_throughput": speed("tok/s"),
    "total_token_throughput": speed("tok/s"),
    "request_goodput": speed("req/s"),
    "output_goodput": speed("tok/s"),
    "slo_attainment": speed("share"),
    **{f"{statistic}_{latency}_ms": cost("ms") for statistic in STATISTICS for latency in LATENCIES},
    "ttft_client_error_ms": cost("ms"),
    "mean_first_turn_ttft_ms": cost("ms"),
    "mean_later_turn_ttft_ms": cost("ms"),
    "conversations": count("conversations"),
    "failed_conversations": count("conversations"),
    "unsent_turns": count("requests"),
    "trace_rows_too_long": count("requests"),
    "prefix_cache_hit_share": Spec("share"),
    "mean_connect_ms": cost("ms"),
    "mean_slot_wait_ms": cost("ms"),
    "p99_slot_wait_ms": cost("ms"),
    "mean_schedule_lag_ms": cost("ms"),
    "mean_first_read_delay_ms": cost("ms"),
    "mean_last_read_delay_ms": cost("ms"),
    "request_rate": Spec("req/s"),
    "backlog_growth": Spec("req/s"),
    "settling_s": Spec("s"),
    "mean_concurrency_sent": Spec("requests"),
    "peak_concurrency_sent": Spec("requests", None, max),
    "mean_decode_batch": Spec("requests"),
    "decode_step_ms": cost("ms"),
    "prefill_stall_ms": cost("ms"),
    "prefill_throughput": speed("tok/s"),
    "mean_input_len_asked": Spec("tokens"),
    "mean_input_len_expected": Spec("tokens"),
    "mean_input_len": Spec("tokens"),
    "mean_output_len_asked": Spec("tokens"),
    "mean_output_len": Spec("tokens"),
    "cut_reply_share": Spec("share"),
    "server_input_tokens": count("tokens"),
    "server_output_tokens": count("tokens"),
    "server_ttft_ms": cost("ms"),
    "server_queue_ms": cost("ms"),
    "server_prefill_ms": cost("ms"),
    "server_decode_ms": cost("ms"),
    "mean_running": Spec("requests"),
    "peak_running": Spec("requests", None, max),
    "mean_waiting": cost("requests"),
    "peak_waiting": peak("requests"),
    "peak_kv_used_share": peak("share"),
    "peak_kv_used_gib": peak(),
    "preemptions": count("requests"),
    "prefix_cache_hit_tokens": count("tokens"),
    ACCEPTANCE_LENGTH: Spec("tokens"),
    ACCEPTANCE_SHARE: Spec("share"),
    **dict.fromkeys(POSITION_SHARES, Spec("share")),
    "spec_decode_num_drafts": count("drafts"),
    "spec_decode_draft_tokens": count("tokens"),
    "spec_decode_accepted_tokens": count("tokens"),
    "decode_steps": count("steps"),
    "tokens_per_step": Spec("tokens"),
    "mean_steps_per_token": Spec("steps"),
    "looped_share": Spec("share"),
}
LOAD_METRICS |= {f"{kind}_{name}": LOAD_METRICS[name] for kind in KINDS for name in OF_EACH_KIND}
