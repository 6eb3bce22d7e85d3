"""A point is invalid if the client's own delays could distort its latencies."""

import runpy

import pytest

from gratbench.load import checks
from gratbench.record import Metric

NO_DELAYS = dict.fromkeys(("mean_first_read_delay_ms", "mean_last_read_delay_ms", "mean_schedule_lag_ms"), 0)


@pytest.fixture(scope="module")
def verdict():
    """Runs the module afresh, as the imported one tolerates the stalls of a test machine."""
    client_delay = runpy.run_path(checks.__file__)["client_delay"]

    def of(delays, ttft_ms, decode_ms, paced=True):
        values = {"mean_ttft_ms": ttft_ms, "mean_e2el_ms": ttft_ms + decode_ms, "mean_tpot_ms": 1}
        metrics = {name: Metric(ms, "ms", []) for name, ms in (values | NO_DELAYS | delays).items()}
        return client_delay(metrics, paced).verdict

    return of


@pytest.mark.parametrize(
    ("metric", "paced", "most_ms"),
    [
        ("mean_first_read_delay_ms", True, 5),
        ("mean_last_read_delay_ms", True, 20),
        ("mean_schedule_lag_ms", True, 5),
        ("mean_schedule_lag_ms", False, 25),
    ],
)
def test_a_delay_may_be_a_twentieth_of_the_latency_that_it_distorts(verdict, metric, paced, most_ms):
    assert verdict({metric: most_ms - 0.1}, ttft_ms=100, decode_ms=400, paced=paced) == "pass"
    assert verdict({metric: most_ms + 0.1}, ttft_ms=100, decode_ms=400, paced=paced) == "fail"


@pytest.mark.parametrize("metric", NO_DELAYS)
def test_two_milliseconds_are_harmless_beside_any_latency(verdict, metric):
    assert verdict({metric: 1.9}, ttft_ms=5, decode_ms=5) == "pass"
    assert verdict({metric: 2.1}, ttft_ms=5, decode_ms=5) == "fail"
