"""How serving points and capacity searches are compared with those of a baseline.

In an open loop, requests are paced: they arrive at a rate, whatever the server does. In a closed loop, a
fixed number of streams each send a request when their last one ends. A load is steady if it settled, and
counted if it was a fixed number of requests. `before` is the baseline's point, and `after` the new one.
"""

from typing import Any

from gratbench.config.serving import NAMED_LENGTHS
from gratbench.stages.base import DATA
from gratbench.stages.comparer import Compared, Comparer, Keys

# These keys shape the requests and how many are in flight. Two compared points must agree in them.
SHAPE_KEYS = ("serving.concurrency", "serving.api", "serving.shared_prefix_len", "serving.ignore_eos")
LIMIT_KEYS = ("serving.slo.ttft_ms", "serving.slo.tpot_ms", "serving.slo.e2el_ms")
# For these keys, 0 and a missing value count as the same work.
_UNSET_OR_ZERO = ("serving.turns", "serving.think_ms", "serving.temperature")
MOST_LENGTH_CHANGE = 0.10  # if the mean reply length changes by a larger share, the work differed
# Latency must grow by this factor to count as a collapse. Near capacity, a smaller growth can come from
# the drift between starts.
_COLLAPSED_FROM = 1.5
_LATENCIES = ("mean_ttft_ms", "mean_tpot_ms")
# These metrics count only the requests that met the latency limits, so they change with the limits.
_METRICS_OF_LIMITS = ("request_goodput", "output_goodput", "slo_attainment")


class LoadComparer(Comparer):
    """Holds what is common to the stages that send `serving`'s workload."""

    def work(self, config: Keys, data: str | None) -> dict[str, Any]:
        """Returns the work that was asked for. A dataset is identified by its content, not by its path."""
        work = super().work(config, data) | {key: config.get(key) or None for key in _UNSET_OR_ZERO}
        if config.get("serving.trace"):
            return work | {DATA: data}
        if (dataset := config.get("serving.dataset")) == "synthetic":
            length = config.get("serving.input_len")
            # Synthetic prompts are defined by their lengths. Only the digest shows a system prompt's content.
            work[DATA] = data if config.get("serving.system") else dataset
            work["serving.input_len"] = NAMED_LENGTHS.get(str(length), length)
            work["serving.output_len"] = config.get("serving.output_len")
        else:
            work[DATA] = data
        if self.paced(config):
            arrival = config.get("serving.arrival")
            work["serving.arrival"] = arrival
            # Random arrivals depend on the seed. Another seed would change the figures by more than a
            # comparison tolerates, so the seeds must match.
            work["seed"] = None if arrival == "constant" else config.get("seed")
            work["serving.burstiness"] = config.get("serving.burstiness") if arrival == "bursty" else None
        return work

    def not_comparable(self, metric: str, verdict: str, before: Compared, after: Compared) -> str | None:
        """Returns a reason if the replies changed in length, as nearly every figure depends on that."""
        old, new = before.mean("mean_output_len"), after.mean("mean_output_len")
        if not (old and new) or abs(new / old - 1) <= MOST_LENGTH_CHANGE:
            return None
        old_asked, new_asked = before.mean("mean_output_len_asked"), after.mean("mean_output_len_asked")
        if old_asked and new_asked:
            # If the requested lengths changed by the same factor, the replies did not change: the two runs
            # only happened to measure different requests.
            unasked_change = new / old * old_asked / new_asked - 1
            if abs(unasked_change) <= MOST_LENGTH_CHANGE:
                return None
        if not _may_follow_from_length(metric, verdict, before.config, longer=new > old):
            return None
        return f"the replies had {new:,.0f} tokens on average, and {old:,.0f} in the baseline"

    @staticmethod
    def paced(config: Keys) -> bool:
        """Says whether the requests arrive at a rate."""
        return True


class ServingComparer(LoadComparer):
    also_compared = (
        "output_throughput",
        "mean_ttft_ms",
        "mean_tpot_ms",
        "p99_e2el_ms",
        "request_goodput",
        "peak_kv_used_gib",
        "joules_per_token",
    )

    def work(self, config: Keys, data: str | None) -> dict[str, Any]:
        return super().work(config, data) | {"serving.trace_speed": config.get("serving.trace_speed") or 1}

    @staticmethod
    def paced(config: Keys) -> bool:
        return config.get("serving.rate") != "inf"

    def gated_metrics(self, pinned: Compared) -> tuple[str, ...]:
        memory = "peak_device_gib" if pinned.config.get("profile") == "gpu" else "peak_resident_gib"
        if not pinned.settled:  # an unsettled point has no latencies to compare a later run with
            return "output_throughput", memory
        if any(pinned.config.get(key) for key in LIMIT_KEYS):
            return *_LATENCIES, "output_throughput", "request_goodput", "slo_attainment", memory
        return *_LATENCIES, "output_throughput", memory

    def collapse(self, before: Compared, after: Compared) -> str | None:
        if before.load != "steady":
            return None
        if after.load == "overloaded":
            return "the load was steady, and is now overloaded"
        # At one rate, the requests in flight are in proportion to the latency.
        old, new = before.mean("mean_concurrency_sent"), after.mean("mean_concurrency_sent")
        if after.load == "unsettled" and old and new and new > _COLLAPSED_FROM * old:
            return (
                f"the load no longer settles, and has {new:,.0f} requests in flight where it had {old:,.0f}"
            )
        return None

    def not_comparable(self, metric: str, verdict: str, before: Compared, after: Compared) -> str | None:
        other_limits = [key for key in LIMIT_KEYS if before.config.get(key) != after.config.get(key)]
        if metric in _METRICS_OF_LIMITS and other_limits:
            return f"the baseline had another {other_limits[0]}"
        if after.load == "unsettled" and after.mean(metric) is None:
            return "this run's load did not settle"
        if _only_one_parted_crowds(before, after) and not metric.startswith("peak_"):
            return "one side is from a release that let a closed loop's users bunch up: measure it again"
        # With fewer requests, ramping up and down takes a larger share of the run. With more requests, a
        # queue can build up that a shorter run never sees.
        old = before.config.get("serving.requests") or 0
        new = after.config.get("serving.requests") or 0
        is_throughput = metric in ("output_throughput", "request_goodput", "output_goodput")
        # Without a rate, all requests start together, so the ramp is in the latencies too.
        ramps_matter = is_throughput or not self.paced(before.config)
        count_matters = new > old or (new < old and ramps_matter)
        if verdict in ("regressed", "improved") and count_matters:
            return f"the baseline sent {old} requests and this run {new}: set serving.requests={old}"
        return super().not_comparable(metric, verdict, before, after)

    def repeats_alike(self, before: Compared, after: Compared) -> bool:
        """Says whether both points are steady open loops, whose windows get the same arrivals each run."""
        same_windows = all(
            before.config.get(k) == after.config.get(k) for k in ("serving.duration_s", "repeats")
        )
        return before.load == after.load == "steady" and self.paced(before.config) and same_windows

    def limits_behind(self, metric: str, config: Keys) -> dict[str, float]:
        """Returns each limit under the mean that it bounds: serving.slo.ttft_ms under mean_ttft_ms."""
        if metric not in _METRICS_OF_LIMITS:
            return {}
        return {key.replace("serving.slo.", "mean_"): config[key] for key in LIMIT_KEYS if config.get(key)}


class CapacityComparer(LoadComparer):
    def collapse(self, before: Compared, after: Compared) -> str | None:
        if before.mean("sustainable_rate") and after.mean("sustainable_rate") is None:
            return "no rate meets the limits any more"
        return None

    def not_comparable(self, metric: str, verdict: str, before: Compared, after: Compared) -> str | None:
        if before.load != after.load:
            return "the baseline's probes were counted, and these are steady: pin again"
        return super().not_comparable(metric, verdict, before, after)


def _may_follow_from_length(metric: str, verdict: str, config: Keys, longer: bool) -> bool:
    """Says whether longer or shorter replies could explain this verdict.

    Token latencies and memory depend on reply length only because longer replies add load.
    """
    per_token = "tpot" in metric or "itl" in metric
    # Any other metric, such as throughput or a whole request's latency, depends on length directly.
    if not (per_token or "ttft" in metric or metric.endswith("_gib")):
        return True
    streams = config.get("serving.concurrency")
    # A lone stream's first token waits for no other reply.
    if streams == 1 and "ttft" in metric:
        return False
    if per_token and streams and streams > 1 and verdict != "same":
        # In a closed loop, shorter replies bring more prefills between the tokens.
        return True
    return verdict == ("regressed" if longer else "improved")


def _only_one_parted_crowds(before: Compared, after: Compared) -> bool:
    """Says whether one side cut replies to keep its users apart, and the other's release could not."""
    shares = [side.mean("cut_reply_share") for side in (before, after)]
    return None in shares and any(shares)
