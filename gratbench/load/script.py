"""Turns a workload into the script of a steady load: which conversations it sends, and in which order."""

import math
import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from gratbench.load.budget import asked_tokens
from gratbench.load.endless import Script
from gratbench.load.natural import NATURAL
from gratbench.load.payloads import CacheGuard
from gratbench.load.prompt import Prompt
from gratbench.load.stagger import GOLDEN_RATIO
from gratbench.load.timetable import Timetable
from gratbench.load.workload import Workload

Turns = list[Prompt]  # of one conversation
# The share by which the chosen conversations' mean reply length may differ from the whole sample's. The
# throughput is off by as much.
_MOST_MEAN_ERROR = 0.03
# Conversations are dealt like cards into hands of about this many, each with the whole range of lengths.
_HAND = 16


@dataclass(frozen=True)
class Templates:
    """All that the client needs to make a steady load's requests."""

    prompts: list[Prompt]  # in the script's numbering
    script: Script
    guard: CacheGuard


def templates_of(workload: Workload, timetable: Timetable, tagged: bool) -> Templates:
    """Returns the workload's conversations, in the order in which a steady load sends them.

    With `tagged`, the words alone keep the prompts apart, so the server's cache need not obey us.
    """
    words_mark = f"mark{secrets.token_hex(8)}"
    salt_mark = f"mark{secrets.token_hex(8)}"
    openings = workload.openings(words_mark, tagged)
    repeats_cycles = not workload.unrepeated_requests
    conversations = _in_order(_conversations(openings.prompts), workload, timetable)
    shortened: list[Turns] = []
    if not timetable.cycle_arrivals:  # a closed loop
        shortened = _shortened(conversations, users=workload.serving.concurrency or 0)

    prompts: list[Prompt] = []
    first_templates = []
    for turns in conversations + shortened:
        first_templates.append(len(prompts))
        prompts += turns
    script = Script(
        max_tokens=[prompt.output_len for prompt in prompts],
        pauses_s=[prompt.pause_s if prompt.turn > 1 else None for prompt in prompts],
        order=first_templates[: len(conversations)],
        shortened=first_templates[len(conversations) :],
        asked_tokens=asked_tokens(prompts),
        repeats_cycles=repeats_cycles,
    )
    guard = CacheGuard(
        words_mark=words_mark,
        words=openings.words,
        word_count=openings.word_count,
        seed=openings.seed,
        salt_mark=salt_mark,
        shared=workload.shares,
    )
    return Templates(prompts, script, guard)


def _conversations(prompts: Sequence[Prompt]) -> list[Turns]:
    conversations: list[Turns] = []
    for prompt in prompts:
        if prompt.turn == 1:
            conversations.append([])
        conversations[-1].append(prompt)
    return conversations


def _in_order(conversations: list[Turns], workload: Workload, timetable: Timetable) -> list[Turns]:
    """Returns the conversations to send."""
    # This is 0 unless every cycle sends the same conversations.
    cycle_arrivals = 0 if workload.unrepeated_requests else timetable.cycle_arrivals
    # Natural prompts come one of each kind in turn. A shuffle would give each window its own mix of kinds,
    # and a drafter is several times faster on some than on others.
    if workload.serving.dataset == NATURAL:
        return conversations[:cycle_arrivals] if cycle_arrivals else conversations
    if cycle_arrivals:
        conversations = _representatives(conversations, cycle_arrivals)
    if timetable.spell_attainment:
        return _evenly_mixed(conversations)
    return _dealt(conversations, workload.arrival_seed)


def _reply_tokens(turns: Turns) -> int:
    return sum(turn.output_len for turn in turns)


def _size(turns: Turns) -> tuple[int, int]:
    return _reply_tokens(turns), sum(turn.tokens for turn in turns)


def _representatives(conversations: list[Turns], count: int) -> list[Turns]:
    """Returns `count` of them at even steps of their length, so that a slow rate has the sample's mix."""
    if len(conversations) <= count:
        return conversations
    by_size = sorted(conversations, key=_size)
    chosen = [by_size[int((number + 0.5) * len(by_size) / count)] for number in range(count)]
    wanted_tokens = count * fmean(map(_reply_tokens, conversations))
    if abs(sum(map(_reply_tokens, chosen)) / wanted_tokens - 1) <= _MOST_MEAN_ERROR:
        return chosen
    return _with_total(chosen, wanted_tokens, longest=by_size[-1])


def _with_total(chosen: list[Turns], wanted_tokens: float, longest: Turns) -> list[Turns]:
    """Returns the chosen conversations, changed so that their replies add up to about `wanted_tokens`.

    A few conversations cannot hold a rare long reply in its true share. So the longest conversation replaces
    the last ones until there are enough tokens, and the very last is then cut to remove the excess.
    """
    for place in reversed(range(len(chosen))):
        if sum(map(_reply_tokens, chosen)) >= wanted_tokens:
            break
        chosen[place] = longest
    excess_tokens = sum(map(_reply_tokens, chosen)) - wanted_tokens
    kept_share = max(0, 1 - excess_tokens / _reply_tokens(chosen[-1]))
    chosen[-1] = [
        replace(turn, output_len=max(1, round(kept_share * turn.output_len))) for turn in chosen[-1]
    ]
    return chosen


def _dealt(conversations: list[Turns], seed: int) -> list[Turns]:
    """Returns the conversations in a random order in which every hand has short ones and long ones alike.

    In a plain shuffle, one window could get far more long replies than another.
    """
    draw = random.Random(f"order {seed}")
    by_size = sorted(conversations, key=_size)
    hands: list[list[Turns]] = [[] for _ in range(math.ceil(len(by_size) / _HAND))]
    for first in range(0, len(by_size), len(hands)):
        alike = by_size[first : first + len(hands)]
        for hand, turns in zip(draw.sample(hands, len(alike)), alike, strict=True):
            hand.append(turns)
    for hand in hands:
        draw.shuffle(hand)
    return [turns for hand in hands for turns in hand]


def _evenly_mixed(conversations: list[Turns]) -> list[Turns]:
    """Returns the conversations in an order in which even a few neighbours have a typical mix of lengths.

    The last few arrivals of a busy spell decide a probe, so chance must not make them all short or all long.
    """
    # Steps of the golden ratio spread evenly between 0 and 1. Counted from the end, they begin at the median.
    count = len(conversations)
    quantiles = [(0.5 + GOLDEN_RATIO * (count - 1 - place)) % 1 for place in range(count)]
    places = sorted(range(count), key=quantiles.__getitem__)
    by_place = dict(zip(places, sorted(conversations, key=_size), strict=True))
    return [by_place[place] for place in range(count)]


def _shortened(conversations: list[Turns], users: int) -> list[Turns]:
    """Returns a first conversation for each user, cut so that no two users end theirs together."""
    shortened = []
    for user in range(users):
        turns = conversations[-1 - user % len(conversations)]
        first, *later = turns[: user % len(turns) + 1]
        share = (user + 1) / users
        first = replace(first, output_len=math.ceil(share * first.output_len))
        if later:
            later[0] = replace(later[0], pause_s=share * later[0].pause_s)
        shortened.append([first, *later])
    return shortened
