"""What the stages that send load to an engine have in common."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from gratbench.config import UNKNOWN_PRECISION, Config, Variant
from gratbench.config.serving import RequestConfig, ServingConfig
from gratbench.engines.base import Engine, Server
from gratbench.engines.registry import engine_for
from gratbench.engines.weights import EngineWithWeights, settings_at_hand
from gratbench.errors import BadInput
from gratbench.hardware.nvml import Cards
from gratbench.models.checkpoint import served_tokenizer_folder
from gratbench.models.described import check_model, settings_of
from gratbench.models.source import short_name
from gratbench.models.tokenizer import Tokenizer, load_tokenizer
from gratbench.record import flatten
from gratbench.sizing.settings import section
from gratbench.stages.base import DATA, Stage
from gratbench.stages.comparer import Comparer, Keys
from gratbench.stages.fitting import draft_bytes, fit_warnings, host_warnings, require_memory
from gratbench.stages.harness import Harness
from gratbench.stages.layout_checks import refusal_by_model, require_cards
from gratbench.stages.session import Session

_GPT_OSS = re.compile(r"gpt[-_]?oss", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"-+(hf[-_]?token|hft|api[-_]key)(=|$)")


@dataclass
class OnEngine(Stage, Variant):
    """A stage that sends requests to a serving engine.

    It inherits the fields of Variant, which say what is served: the model, its precisions and the engine.
    """

    phase = "engine"

    serving: RequestConfig
    repeats: int
    seed: int

    @property
    def variant(self) -> Variant:
        return Variant(**{key.name: getattr(self, key.name) for key in fields(Variant)})

    @property
    def backend(self) -> Engine:
        """Returns the object that checks and launches the engine. `self.engine` is only its config."""
        return engine_for(self.variant, self.cards)

    def cards_among(self, visible: Cards) -> Cards:
        return self.backend.cards_among(visible)

    @property
    def used_cards(self) -> Cards:
        return self.backend.used_cards

    @property
    def uses_device(self) -> bool:
        return self.backend.uses_device

    @property
    def on_card(self) -> bool:
        return super().on_card and self.backend.is_local

    @property
    def may_load_card(self) -> bool:
        return self.profile == "gpu" and self.backend.may_be_local

    @property
    def subject(self) -> str:
        return self.named(ask=False)

    def named(self, ask: bool) -> str:
        """Names the job by its model and engine. With `ask`, a running server is asked what it serves."""
        model, precision = self.backend.served(ask)
        words = [model]
        if precision != UNKNOWN_PRECISION:
            words.append(precision)
        if self.kv_precision != "auto":
            words.append(f"kv-{self.kv_precision}")
        words += [self.engine.name, self.backend.description.layout.label]
        if self.engine.speculate:
            words.append(f"draft={short_name(self.engine.draft_model or 'ngram')}")
        return " ".join(word for word in words if word)

    @property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(served_tokenizer_folder(self.model, self.precision))

    def check_fits(self, context: int, limit: str) -> None:
        """Raises BadInput for a prompt that is too long. `limit` says where the context length comes from."""

    def server_on(self, harness: Harness) -> Server:
        """Returns the running server, once the prompts are known to fit the context that it reports."""
        assert harness.server
        if harness.server.context:
            self.check_fits(harness.server.context, "as the server reports it")
        sets_own_effort = any(key.endswith("reasoning_effort") for key in flatten(self.engine.extra_body))
        if self.always_thinks(harness.server) and not sets_own_effort:
            harness.server.dialect = replace(harness.server.dialect, always_thinks=True)
        return harness.server

    def always_thinks(self, server: Server | None) -> bool:
        """Says whether the model is a gpt-oss, whose thinking can be shortened but not turned off."""
        names = [self.engine.served_model, server.served_model if server else None]
        if self.backend.loads_model:
            names += [self.model.id, settings_at_hand(self.model).get("model_type")]
        return any(_GPT_OSS.search(str(name)) for name in names)

    def estimated_tokens(self) -> int | None:
        """Returns about how many tokens the job will ask for, in and out, or None if that is not known."""
        return None

    def impossible(self) -> str | None:
        return self.backend.impossible()

    def check(self) -> None:
        if any(_SECRET_FLAG.match(argument) for argument in self.engine.args):
            raise BadInput("engine.args is recorded, so it may hold no secret: pass that in the environment")
        if self.engine.headers and self.uses_device:
            raise BadInput(f"engine.headers is for engine=endpoint, and engine={self.engine.name} needs none")
        check_model(self.model)
        self.backend.check()
        if self.uses_device:
            require_cards(self.backend)
        if self.backend.loads_model:
            require_memory(self.profile, self.cards, self.model, self.precision)

    def ruled_out_by_model(self) -> str | None:
        return refusal_by_model(self.backend)

    def prepare(self) -> list[str]:
        # The result is not needed yet. Asking now makes a model that cannot be found fail before any job
        # runs.
        self.backend.revision()
        self.backend.draft_revision()
        if self.serving.api == "chat" and self.backend.loads_model and not self.tokenizer.chat_template:
            raise BadInput(
                f"serving.api=chat, but {self.model.id} has no chat template: set serving.api=completions"
            )
        positions = self._model_positions()
        if positions is not None and positions < self.engine.max_model_len:
            self.check_fits(positions, "the model's own limit")
        else:
            self.check_fits(self.engine.max_model_len, "engine.max_model_len")
        if not self.backend.loads_model:
            return []
        on_card = self._fit_warnings()
        replicas = self.backend.asked_layout.replicas
        on_host = host_warnings(self.profile, self.cards, self.model, self.precision, replicas)
        return self.backend.plan_warnings() + on_card + on_host

    def _model_positions(self) -> int | None:
        """Returns the longest context that the model's config.json allows, where that is known."""
        if not self.backend.loads_model:
            return None
        settings = settings_of(self.model) or {}
        text_settings = section(settings, "text_config") or settings
        positions = text_settings.get("max_position_embeddings") or text_settings.get("n_positions")
        return positions if isinstance(positions, int) else None

    def _fit_warnings(self) -> list[str]:
        """Checks each replica, as replicas may differ in their kind of card and in their share of it."""
        backend = self.backend
        if backend.description.why_no_ceiling:  # then it is not known what each card holds
            return []
        warnings = []
        for number in range(backend.asked_layout.replicas):
            replica = backend.replica(number)
            layout = replica.description.layout
            warnings += fit_warnings(
                replica.used_cards,
                self.model,
                self.precision,
                self.kv_precision,
                replica.workload,
                layout,
                self._draft_bytes(replica),
            )
        return list(dict.fromkeys(warnings))

    def _draft_bytes(self, replica: Engine) -> int:
        """Returns the memory that engine.draft_model takes on the replica's cards."""
        drafting = replica.draft_engine if isinstance(replica, EngineWithWeights) else None
        if not (drafting and replica.used_cards):
            return 0
        draft = drafting.variant
        return draft_bytes(draft.model, draft.precision, self.kv_precision, replica.workload)

    def inputs(self) -> dict[str, Any]:
        inputs = {"model_revision": self.backend.revision()}
        if self.engine.draft_model:
            inputs["draft_revision"] = self.backend.draft_revision()
        return inputs


class RepliesComparer(Comparer):
    """Compares only jobs that answered the same prompts."""

    def work(self, config: Keys, data: str | None) -> dict[str, Any]:
        return super().work(config, data) | {DATA: data}


@dataclass
class ReadsReplies(OnEngine):
    """A stage that is about what the model says, and so lets each reply end by itself."""

    comparer_class = RepliesComparer

    @classmethod
    def of(cls, config: Config) -> Self:
        """Drops the keys of `serving` that set the load, so that a sweep over loads runs this job once."""
        requests = RequestConfig(
            **{key.name: getattr(config.serving, key.name) for key in fields(RequestConfig)}
        )
        return super().of(replace(config, serving=requests))  # type: ignore[arg-type]

    def load(self, concurrency: int) -> ServingConfig:
        """Returns the serving config for sending this stage's prompts, `concurrency` at a time."""
        return ServingConfig(**vars(self.serving), concurrency=concurrency, ignore_eos=False)

    def session(self, harness: Harness, concurrency: int, thinking: bool) -> Session:
        load = self.load(concurrency)
        extra_body = self.engine.extra_body
        return Session(harness, load, self.tokenizer, thinking, keep_answers=True, extra_body=extra_body)
