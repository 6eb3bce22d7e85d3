"""The sentences below an answer, with the figures of a real tuning of vLLM."""

from gratbench.runner.tune import notes
from gratbench.tuning.bench import Reading
from gratbench.tuning.goal import Goal
from gratbench.tuning.search import Search, Trial
from gratbench.tuning.space import OWN, Change, Setting, Space

GOODPUT = Goal("request_goodput", {"ttft_ms": 1500}, attainment=0.99, rate=6)


def test_a_value_that_cannot_run_with_the_leader_is_not_blamed_on_the_budget():
    space = Space((Setting("tokens", "8192", ("512",)), Setting("sequences", "1024", ("256", "2048"))))
    search = Search(space, rules_out=lambda _: False)
    search.add(Trial(OWN, Reading(87, 1.8, 1.8)))
    search.add(Trial(frozenset({Change("tokens", "512")}), Reading(87, 3.6, 3.6)))
    said = list(notes.about_untried_values(search, left_out={"tokens=512 sequences=2048"}))
    assert said == ["Not tried within the budget: sequences=256."]


def test_an_unproved_candidate_is_offered_with_its_latencies():
    means = {"mean_ttft_ms": 622, "mean_tpot_ms": 15.5, "slo_attainment": 0.972}
    assert list(notes.about_an_unproved_candidate("engine.slots=2", means)) == [
        "In the pairs, that candidate had a mean TTFT of 622 ms and a mean TPOT of 15.5 ms.",
        "It met the limits for 97.2% of the requests.",
        "To try that candidate yourself, add engine.slots=2",
    ]


def test_an_unproved_trainer_has_no_latencies_to_give():
    said = list(notes.about_an_unproved_candidate("training.packing=true", {"step_s": 1.2}))
    assert said == ["To try that candidate yourself, add training.packing=true"]


def test_settings_are_said_to_miss_the_limits_only_if_too_few_requests_meet_them():
    (said,) = notes.about_missed_limits("Your settings", {"slo_attainment": 0.493}, GOODPUT)
    assert said.startswith("Your settings do not hold your limits at this rate: 49.3%")
    assert not list(notes.about_missed_limits("Your settings", {"slo_attainment": 0.99}, GOODPUT))
