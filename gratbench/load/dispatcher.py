"""Runs one load: it orders each request from a client, and takes in what the clients report.

There is one dispatcher however many processes send the load. So the schedule, the cap on concurrency, the
conversations and the judge of a steady load are the same with one process as with many.
"""

from collections import Counter
from collections.abc import Callable
from time import monotonic

from gratbench.load.balancer import Balancer, Place
from gratbench.load.counted import CountedLoad
from gratbench.load.endless import EndlessLoad
from gratbench.load.orders import AHEAD_S, Ended, Event, FirstToken, Order, Parsed
from gratbench.load.payloads import Payloads, RepeatedPayloads
from gratbench.load.replica_health import ReplicaHealth
from gratbench.load.row import Row

KeepRow = Callable[[int, Row, bytes], None]  # takes a request's number, its row and its gaps
_ORDERS_IN_A_ROW = 8  # making more would keep a client in this process from its sockets for too long


class Dispatcher:
    def __init__(
        self,
        load: CountedLoad | EndlessLoad,
        payloads: Payloads | RepeatedPayloads,
        keep: KeepRow,
        progress: Callable[[float], None],
        replicas: int,
        processes: int,
        silent_after_s: float | None,
    ) -> None:
        self._load = load
        self._schedule = load.schedule
        self._payloads = payloads
        self._keep = keep
        self._progress = progress
        self._replicas = replicas
        self.processes = processes
        self._balancer = Balancer(replicas, processes, keeps_users=not self._schedule.paced)
        self._health = ReplicaHealth(replicas, silent_after_s)
        # The place of each conversation, by the number of its request that is under way or comes next.
        self._places: dict[int, Place] = {}
        self._awaited: set[int] = set()  # the requests that have ended, and whose reply a next turn needs
        self._is_cut_short = False

    def first_connections(self, process: int) -> list[int]:
        """Returns how many connections to each replica the process opens before the clock starts."""
        rehearsal = Balancer(self._replicas, self.processes, keeps_users=False)
        places = Counter(rehearsal.take() for _ in range(self._schedule.arrivals_within(AHEAD_S)))
        return [places[Place(replica, process)] for replica in range(1, self._replicas + 1)]

    @property
    def finished(self) -> bool:
        return self._is_cut_short or not self._schedule.unfinished

    def begin(self) -> None:
        self._schedule.started = monotonic()

    def collect(self) -> list[Order]:
        """Returns orders for some of the requests that are due now or soon, and have a slot."""
        horizon = monotonic() + AHEAD_S
        orders: list[Order] = []
        while self._schedule.next_due <= horizon and len(orders) < _ORDERS_IN_A_ROW:
            orders.append(self._next_order())
        return orders

    def report(self, event: Event) -> None:
        match event:
            case FirstToken():
                self._load.first_token(event.time)
                self._health.first_token(self._places[event.index].replica)
            case Ended():
                self._ended(event)
            case Parsed():
                self._parsed(event)

    def do_chores(self) -> None:
        self._is_cut_short = self._load.is_over(monotonic())
        self._progress(self._load.progress(monotonic()))

    def _next_order(self) -> Order:
        index, row = self._schedule.take()
        if index not in self._places:  # it opens a conversation
            self._places[index] = self._balancer.take()
        place = self._places[index]
        row.replica = place.replica
        self._load.ordered(index, row)
        payload = self._payloads.take(index)
        is_followed = self._schedule.has_next(index)
        return Order(index, row, payload.request, payload.max_tokens, is_followed, place.process)

    def _ended(self, event: Ended) -> None:
        self._health.ended(self._places[event.index].replica, event)
        self._load.ended(event.index, event.time, event.had_token)
        if self._schedule.finish(event.index, event.time):
            self._awaited.add(event.index)
        else:
            self._balancer.release(self._places.pop(event.index))

    def _parsed(self, event: Parsed) -> None:
        self._keep(event.index, event.row, event.gaps_ms)
        if event.index in self._awaited:
            self._awaited.remove(event.index)
            self._prepare_next_turn(event.index, event.row)
        if not self._is_cut_short:
            self._health.parsed(event.row)

    def _prepare_next_turn(self, index: int, row: Row) -> None:
        """Schedules the turn that follows a request, in the same place. A failure ends the conversation."""
        place = self._places.pop(index)
        if row.error:
            self._payloads.drop(index)
            self._schedule.give_up(index, row.ended_s or 0)
            self._balancer.release(place)
        else:
            self._payloads.follow(index, row.answer or "")
            self._schedule.go_on(index, row.ended_s or 0)
            self._places[index + 1] = place
