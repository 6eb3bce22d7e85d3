"""The real search and proof, on simulated engines. benchmarks/tune_simulation.py runs many more of them."""

import math
from dataclasses import replace

import pytest
from simulated_engines import START_S, Engine, SimulatedBench, engine_with_gain, idle_engine

from gratbench.metrics import Unknown
from gratbench.tuning import findings
from gratbench.tuning.bench import Reading
from gratbench.tuning.goal import Goal
from gratbench.tuning.procedure import Budget, Outcome, tune
from gratbench.tuning.proof import Pair, Proof
from gratbench.tuning.search import Search, Trial
from gratbench.tuning.space import OWN, Change, Setting, Space

GOAL = Goal("output_throughput", concurrency=8)
SLOTS = Setting("slots", "1", ("2", "4", "8"))
IDLE = Setting("idle", "off", ("on",))
PRECISION = Setting("precision", "bf16", ("fp8", "int4"), effect="answers")


def changes(**values):
    return frozenset(Change(*item) for item in values.items())


def engine_of(*settings, gains, guess=OWN, failing=()):
    """Returns an engine on which each change, written as setting=value, multiplies the speed by a factor."""
    effects = {frozenset({Change(*name.split("="))}): math.log(factor) for name, factor in gains.items()}
    return Engine(Space(settings, guess), effects, list(failing))


def tuned(engine, seed=0, minutes=30, kind=SimulatedBench, **options):
    bench = kind(engine, seed, seconds=60 * minutes, **options)
    return tune(engine.space, bench, Budget.of(minutes), seed), bench


def slowed_by(extra_s):
    """Returns a kind of bench on which each start takes `extra_s(order)` longer."""

    class SlowBench(SimulatedBench):
        def measure(self, order):
            seconds = extra_s(order)
            self.seconds_left -= seconds
            reading = super().measure(order)
            return replace(reading, seconds=reading.seconds + seconds)

    return SlowBench


def searched(bench):
    return [order.candidate for order in bench.orders if order.phase == "search"]


def test_it_ends_near_the_best_with_few_starts():
    near = 0
    for seed in range(20):
        engine = engine_with_gain(seed)
        outcome, bench = tuned(engine, seed)
        assert bench.starts("search") <= 20
        assert bench.starts("proof") <= 12
        if engine.speed(outcome.winner) >= 0.97 * engine.best_speed:
            near += 1
    assert near >= 18


def test_it_claims_no_gain_where_no_setting_matters():
    winners = [tuned(idle_engine(seed), seed)[0].winner for seed in range(10)]
    assert winners == [OWN] * 10


def test_a_flag_that_adds_nothing_is_left_out():
    outcome, _ = tuned(engine_of(IDLE, SLOTS, gains={"slots=8": 1.5}))
    assert outcome.winner == changes(slots="8")


def test_the_gain_is_from_the_fresh_pairs_alone():
    class LuckyInTheSearch(SimulatedBench):
        def measure(self, order):
            reading = super().measure(order)
            if order.phase == "search" and order.candidate:
                return replace(reading, figure=2 * reading.figure, score=2 * reading.score)
            return reading

    outcome, _ = tuned(engine_of(IDLE, gains={}), kind=LuckyInTheSearch)
    assert outcome.winner == OWN
    assert findings.most_missed(outcome, GOAL) < 0.1
    assert "showed no gain" in findings.summary(outcome, GOAL, 30)


def test_it_begins_where_the_predictor_points():
    _, bench = tuned(engine_of(SLOTS, gains={"slots=4": 1.5}, guess=changes(slots="4")))
    assert searched(bench)[:2] == [OWN, changes(slots="4")]


def test_a_failure_is_not_proposed_again():
    engine = engine_of(SLOTS, IDLE, gains={"slots=2": 1.3}, failing=[changes(slots="4")])
    outcome, bench = tuned(engine)
    assert sum(changes(slots="4") <= candidate for candidate in searched(bench)) == 1
    assert outcome.winner == changes(slots="2")


def test_no_start_goes_to_a_value_beyond_a_clear_loser():
    _, bench = tuned(engine_of(SLOTS, gains={"slots=2": 0.6}))
    assert set(searched(bench)) == {OWN, changes(slots="2")}


def test_no_start_goes_to_what_is_ruled_out():
    class TooLittleMemory(SimulatedBench):
        def rules_out(self, candidate):
            return changes(slots="8") <= candidate

    outcome, _ = tuned(engine_of(SLOTS, gains={"slots=4": 1.5, "slots=8": 2}), kind=TooLittleMemory)
    assert outcome.winner == changes(slots="4")


def test_a_precision_that_fails_the_gate_loses_to_a_slower_one():
    engine = engine_of(PRECISION, SLOTS, gains={"precision=fp8": 1.3, "precision=int4": 3, "slots=4": 1.2})
    outcome, _ = tuned(engine, damaged=changes(precision="int4"))
    assert outcome.winner == changes(precision="fp8", slots="4")
    assert outcome.search.figure_of(changes(slots="4"))  # which shows what the loss of fidelity buys


def test_a_faster_candidate_that_misses_the_limits_does_not_win():
    class WithLimits(SimulatedBench):
        def measure(self, order):
            misses = changes(slots="8") <= order.candidate
            return replace(super().measure(order), attainment=0.5 if misses else 1, misses_limits=misses)

    outcome, _ = tuned(engine_of(SLOTS, gains={"slots=4": 1.5, "slots=8": 2}), kind=WithLimits)
    assert outcome.winner == changes(slots="4")


def test_a_candidate_that_breaks_in_the_proof_gives_way_to_the_next():
    class Fragile(SimulatedBench):
        def measure(self, order):
            reading = super().measure(order)
            breaks = order.phase == "proof" and changes(slots="8") <= order.candidate
            return Reading(reading.seconds) if breaks else reading

    outcome, _ = tuned(engine_of(SLOTS, gains={"slots=4": 1.5, "slots=8": 2}), kind=Fragile)
    assert outcome.winner == changes(slots="4")


@pytest.mark.parametrize("starts", [9, 12, 20])
def test_the_proof_fits_into_a_short_budget(starts):
    engine = engine_of(SLOTS, IDLE, gains={"slots=2": 2})
    outcome, bench = tuned(engine, minutes=starts * START_S / 60)
    assert changes(slots="2") <= outcome.winner
    assert bench.seconds_left >= 0


def test_without_time_for_a_proof_the_settings_are_kept():
    outcome, _ = tuned(engine_of(SLOTS, gains={"slots=2": 2}), minutes=2)
    assert outcome.winner == OWN
    assert "no time was left to prove it" in findings.summary(outcome, GOAL, 2)


def test_time_is_set_aside_for_slow_settings_of_the_users():
    class SlowOwnSettings(SimulatedBench):
        def measure(self, order):
            measuring_s = 0 if order.candidate else 3 * START_S
            self.seconds_left -= measuring_s
            reading = super().measure(order)
            return replace(reading, seconds=reading.seconds + measuring_s, measuring_s=measuring_s)

    engine = engine_of(SLOTS, IDLE, replace(IDLE, name="other"), gains={"slots=2": 2})
    outcome, bench = tuned(engine, minutes=11, kind=SlowOwnSettings)
    assert changes(slots="2") <= outcome.winner
    assert bench.seconds_left >= 0


def test_a_leader_that_is_too_slow_to_prove_gives_way_to_the_next_best():
    def longer_s(order):
        return 2 * START_S if changes(idle="on") <= order.candidate else 0

    engine = engine_of(SLOTS, IDLE, gains={"slots=2": 2, "idle=on": 1.2})
    outcome, bench = tuned(engine, minutes=12 * START_S / 60, kind=slowed_by(longer_s))
    assert changes(idle="on") <= outcome.search.leader()
    assert outcome.winner == changes(slots="2")
    assert bench.seconds_left >= 0


def test_a_far_better_leader_is_proved_if_only_its_first_start_was_slow():
    def compiling_s(order):
        compiles = order.phase == "search" and changes(idle="on") <= order.candidate
        return 0.4 * START_S if compiles else 0

    engine = engine_of(SLOTS, IDLE, gains={"slots=2": 1.15, "idle=on": 3})
    outcome, _ = tuned(engine, minutes=10 * START_S / 60, kind=slowed_by(compiling_s))
    assert changes(idle="on") <= outcome.winner


def test_a_proof_is_begun_if_it_fits_once_the_kernels_are_compiled():
    def compiling_s(order):
        return 0.2 * START_S if order.phase == "search" else 0

    engine = engine_of(SLOTS, gains={"slots=2": 2})
    outcome, _ = tuned(engine, minutes=8.5 * START_S / 60, kind=slowed_by(compiling_s))
    assert outcome.winner == changes(slots="2")


def test_a_trial_that_is_stopped_for_time_leaves_enough_for_the_proof():
    class Hanging(SimulatedBench):
        def measure(self, order):
            if not changes(idle="on") <= order.candidate:
                return super().measure(order)
            seconds = order.most_seconds + 5  # an engine takes a moment to stop
            self.seconds_left -= seconds
            return Reading(seconds)

    outcome, _ = tuned(engine_of(SLOTS, IDLE, gains={"slots=2": 2}), minutes=12, kind=Hanging)
    assert outcome.winner == changes(slots="2")


def test_a_fidelity_check_that_runs_out_of_time_asks_for_more():
    class SlowCheck(SimulatedBench):
        def keeps_answers(self, candidate):
            self.seconds_left = 0
            return False

    outcome, _ = tuned(engine_of(PRECISION, gains={"precision=fp8": 2}), kind=SlowCheck)
    assert outcome.winner == OWN
    assert "give --minutes 60" in findings.summary(outcome, GOAL, 30)


def test_candidates_that_all_failed_are_not_called_slower():
    outcome, _ = tuned(engine_of(IDLE, gains={}, failing=[changes(idle="on")]))
    assert "No candidate gave a figure" in findings.summary(outcome, GOAL, 30)


def test_without_a_lead_the_users_settings_are_repeated_to_bound_what_was_missed():
    outcome, bench = tuned(engine_of(SLOTS, gains={"slots=2": 0.8}))
    assert [order.candidate for order in bench.orders if order.phase == "repeat"] == [OWN] * 3
    assert findings.most_missed(outcome, GOAL) == 0
    assert "The most that could have been missed" in findings.summary(outcome, GOAL, 30)


def test_the_bound_holds_a_gain_that_was_too_small_to_prove():
    for seed in range(10):
        outcome, _ = tuned(engine_of(IDLE, SLOTS, gains={"idle=on": 1.015}), seed, minutes=12 * START_S / 60)
        assert outcome.winner == OWN
        assert findings.most_missed(outcome, GOAL) >= 0.015


def test_no_repeat_is_begun_if_too_few_would_fit_into_the_budget():
    outcome, bench = tuned(engine_of(SLOTS, gains={"slots=2": 0.8}), minutes=4.5 * START_S / 60)
    assert bench.starts("repeat") == 0
    assert isinstance(findings.most_missed(outcome, GOAL), Unknown)


def test_a_repeat_that_fails_is_the_last():
    class FailsLater(SimulatedBench):
        def measure(self, order):
            reading = super().measure(order)
            return Reading(reading.seconds) if order.phase == "repeat" else reading

    outcome, bench = tuned(engine_of(SLOTS, gains={"slots=2": 0.8}), kind=FailsLater)
    assert bench.starts("repeat") == 1
    assert "too few starts were repeated" in findings.summary(outcome, GOAL, 30)


GOODPUT = Goal("request_goodput", {"ttft_ms": 500}, attainment=0.99, rate=2)


def with_goodputs(own, candidate):
    """Returns a kind of bench whose proof gives these goodputs in turn. A goodput of 0 did not settle."""
    left = {False: list(own), True: list(candidate)}

    class Scripted(SimulatedBench):
        def measure(self, order):
            seconds = super().measure(order).seconds
            figure = 1.8 if order.candidate else 1.0
            if order.phase == "proof":
                figure = left[bool(order.candidate)].pop(0)
            return Reading(seconds, figure, figure + 0.5, attainment=figure / 2 or None)

    return Scripted


def proved_with(own, candidate):
    kind = with_goodputs(own, candidate)
    return tuned(engine_of(IDLE, gains={}), minutes=9 * START_S / 60, kind=kind)[0]


def test_a_start_of_the_users_settings_that_does_not_settle_does_not_count_against_the_candidate():
    outcome = proved_with(own=[0.96, 0.94, 0], candidate=[1.79, 1.82, 1.81])
    assert outcome.winner == changes(idle="on")
    assert "With your settings it was 0 in 1 of them" in findings.summary(outcome, GOODPUT, 5)


def test_a_candidate_that_does_not_settle_in_the_proof_is_given_up():
    outcome = proved_with(own=[1, 1, 1], candidate=[1.8, 0, 1.8])
    assert outcome.winner == OWN
    assert not outcome.search.is_allowed(changes(idle="on"))


def test_a_candidate_that_was_ahead_in_every_pair_is_not_said_to_show_no_gain():
    outcome = proved_with(own=[0.5, 1.2, 0.9], candidate=[1.8, 1.7, 1.9])
    summary = findings.summary(outcome, GOODPUT, 5)
    assert outcome.winner == OWN
    assert "was ahead in all 3 fresh pairs" in summary
    assert "give --minutes" in summary


class LuckyAtFirst(SimulatedBench):
    """The user's settings hold the limits under the first draw of the arrivals, and under no other."""

    def measure(self, order):
        reading = super().measure(order)
        return replace(reading, rests_on_arrivals=True, at_ceiling=order.candidate == OWN and not order.draw)


def test_settings_that_hold_a_rate_by_luck_are_tuned_on_the_arrivals_that_they_miss():
    engine = engine_with_gain(0)
    bench = LuckyAtFirst(engine, seed=0)
    outcome = tune(engine.space, bench, Budget.of(30), seed=0)
    assert outcome.winner != OWN
    assert {order.draw for order in bench.orders[1:] if order.phase == "search"} == {1}
    assert min(order.draw for order in bench.orders if order.pair) > 1


def test_a_level_pair_does_not_hide_that_a_candidate_was_ahead():
    summary = findings.summary(proved_with(own=[1.5, 1.9, 1.2], candidate=[1.9, 1.9, 1.9]), GOODPUT, 5)
    assert "was ahead in 2 of 3 fresh pairs, and behind in none" in summary


def goodput_of(figure):
    return Reading(START_S, figure, figure, attainment=figure / GOODPUT.rate, rests_on_arrivals=True)


def test_no_more_goodput_could_have_been_missed_than_the_rate_offers_over_a_low_estimate_of_your_own():
    search = Search(Space((IDLE,)), rules_out=lambda _: False)
    search.add(Trial(OWN, goodput_of(1.9)))
    search.add(Trial(changes(idle="on"), goodput_of(2)))
    outcome = Outcome(search, "out_of_time", START_S, repeats=[goodput_of(1.9)] * 3)
    lowest_own = 1.9 / math.exp(2.3534 * 0.02 / math.sqrt(4))  # Student's t, and the least drift
    assert findings.most_missed(outcome, GOODPUT) == pytest.approx(GOODPUT.rate / lowest_own - 1, abs=1e-4)


def test_the_most_that_could_have_been_missed_is_not_below_the_top_of_the_pairs_interval():
    outcome = proved_with(own=[0.5, 1.2, 0.9], candidate=[1.8, 1.7, 1.9])
    assert findings.most_missed(outcome, GOODPUT) == findings.gain_of(outcome.result).high


def with_other_arrivals_in_pairs(own, leader, with_idle, pairs):
    """Returns a tuning with these goodputs in its search, whose leader then had these pairs."""
    leading = changes(slots="2")
    search = Search(Space((SLOTS, IDLE)), rules_out=lambda _: False)
    for candidate, figure in ((OWN, own), (leading, leader), (leading | changes(idle="on"), with_idle)):
        search.add(Trial(candidate, replace(goodput_of(figure), score=figure + 0.5)))
    measured = [Pair(goodput_of(before), goodput_of(after)) for before, after in pairs]
    return Outcome(search, Proof(leading, measured, "not_shown"), START_S)


def worths_of(outcome):
    return {worth.value: worth.change for worth in findings.worth_of_values(outcome)}


@pytest.mark.parametrize("luck", [0.6, 1.6])
def test_the_luck_of_the_searchs_arrivals_is_not_taken_for_the_worth_of_a_value(luck):
    worths = worths_of(with_other_arrivals_in_pairs(0.7 * luck, luck, luck, pairs=[(0.5, 1)] * 4))
    assert worths["on"] == pytest.approx(0, abs=0.02)
    assert 0.7 < worths["2"] < 1  # the search saw a gain of 43%, and the four pairs one of 100%


def test_the_pairs_give_a_worth_where_the_users_settings_had_no_goodput_in_the_search():
    worths = worths_of(with_other_arrivals_in_pairs(0, 1.2, 1.2, pairs=[(1, 2), (0, 1.9), (0.9, 1.8)]))
    assert worths["2"] == pytest.approx(1, abs=0.1)


def test_a_candidate_without_pairs_is_held_against_your_settings_under_the_same_arrivals():
    outcome = with_other_arrivals_in_pairs(0.9, 1, 1, pairs=[(1.1, 1.1)] * 6)
    assert findings.most_missed(outcome, GOODPUT) > 1 / 0.9 * 1.1 - 1


def test_a_slow_candidate_that_does_not_settle_does_not_end_the_search():
    class Unsettled(SimulatedBench):
        def measure(self, order):
            if not changes(idle="on") <= order.candidate:
                return super().measure(order)
            self.seconds_left -= 2 * START_S
            return Reading(2 * START_S, figure=0, score=1e-6)

    engine = engine_of(SLOTS, IDLE, gains={"slots=2": 2}, guess=changes(idle="on"))
    outcome, _ = tuned(engine, minutes=13 * START_S / 60, kind=Unsettled)
    assert outcome.winner == changes(slots="2")


def test_a_candidate_is_held_against_all_starts_of_the_users_settings():
    outcome = replace(without_a_proof(own=[21.3], on=[21.0]), repeats=[Reading(START_S, 20.5, 20.5)] * 3)
    assert "was far enough ahead" in findings.summary(outcome, GOAL, 6)


def test_the_answer_says_why_a_repeat_of_0_leaves_no_bound():
    outcome = replace(without_a_proof(own=[0.6], on=[0.3]), repeats=[Reading(START_S, 0, 0.5)])
    assert "unknown, as a start of your settings gave 0" in findings.summary(outcome, GOODPUT, 6)


def without_a_proof(own, on):
    """Returns a search that ended with these figures for the user's settings, and for `idle=on`."""
    search = Search(Space((IDLE,)), rules_out=lambda _: False)
    for candidate, figures in ((OWN, own), (changes(idle="on"), on)):
        for figure in figures:
            search.add(Trial(candidate, Reading(START_S, figure, figure)))
    return Outcome(search, "no_lead", START_S)


@pytest.mark.parametrize("own", [[47.5], [47.5, 47.4, 47.6]])
def test_too_few_repeated_starts_bound_nothing(own):
    outcome = without_a_proof(own, on=[43.3])
    assert isinstance(findings.most_missed(outcome, GOAL), Unknown)
    assert "unknown, as too few starts were repeated" in findings.summary(outcome, GOAL, 6)


def test_an_estimate_has_no_interval_without_repeated_starts():
    (worth,) = findings.worth_of_values(without_a_proof(own=[47.5], on=[43.3]))
    assert worth.change < 0
    assert worth.low is None
    assert worth.high is None
    assert "too few starts were repeated" in worth.reason


def test_the_bound_rests_on_the_measured_noise_and_its_degrees_of_freedom():
    own = [100 * math.exp(shift) for shift in (-0.1, -0.1, 0.1, 0.1)]
    drift = math.sqrt(4 * 0.1**2 / 3)
    margin = 2.3534 * drift * math.sqrt(1 + 1 / 4)  # Student's t, at three degrees of freedom
    expected = 90 / (sum(own) / 4) * math.exp(margin) - 1
    assert findings.most_missed(without_a_proof(own, on=[90]), GOAL) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("figure", "said"), [(43.3, "measured higher than your settings"), (47.9, "was far enough ahead")]
)
def test_a_candidate_that_is_behind_is_not_said_to_be_ahead(figure, said):
    summary = findings.summary(without_a_proof(own=[47.5], on=[figure]), GOAL, 6)
    assert f"none that can be used {said}" in summary
