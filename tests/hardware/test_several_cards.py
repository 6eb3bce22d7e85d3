"""Whole runs on stand-ins for 2, 4 and 8 cards, and what the plan refuses on them."""

from contextlib import ExitStack

import pytest
from fake_nvml import FakeCard, fake_nvml
from stand_in import starts
from sweeps import record as stored_record

from gratbench.config import EngineConfig, ModelConfig, Variant
from gratbench.engines.base import NO_CEILING, Server
from gratbench.engines.placement import place_replica
from gratbench.engines.vllm import Vllm
from gratbench.errors import BadInput
from gratbench.hardware.machine import environment
from gratbench.hardware.monitor import Monitor
from gratbench.hardware.nvml import visible_cards
from gratbench.load.target import Target
from gratbench.metrics import GIB, Unknown
from gratbench.runner import device
from gratbench.runner.compose import compose_jobs
from gratbench.runner.plan import make_plan
from gratbench.runner.unchanged import Changed, Conditions
from gratbench.stages.harness import Harness

OLDER = {"name": "NVIDIA GeForce RTX 3090", "memory_gib": 24}


def cards(count, **last):
    """Card n holds 10 + n GiB and draws 100 + 10n W. `last` changes the last card."""
    made = [FakeCard(uuid=f"GPU-{n}", used_gib=10 + n, watts=100 + 10 * n) for n in range(count)]
    vars(made[-1]).update(last)
    return made


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    monkeypatch.setattr(device, "require_torch_on_card", lambda _: None)
    monkeypatch.setattr("gratbench.engines.vllm.compiler_fault", lambda *_: None)
    monkeypatch.setattr("gratbench.stages.on_engine.require_memory", lambda *_: None)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, ["engine.replicas=2"]),
        (4, ["engine.args=[-tp,2,-dp,2]"]),
        (8, ["engine.tensor_parallel=4", "engine.pipeline_parallel=2"]),
    ],
)
def test_a_job_has_the_memory_of_each_of_its_cards_and_the_energy_of_all(
    gratbench_here, engine, count, layout
):
    with fake_nvml(*cards(count + 1)):  # the last card is not the job's
        record = gratbench_here(*engine, "profile=gpu", *layout).record
    value = {name: metric["value"] for name, metric in record["metrics"].items()}
    peaks = [peak for name, peak in value.items() if name.startswith("peak_device_gib_card_")]
    watts = sum(100 + 10 * n for n in range(count))
    assert peaks == [10 + n for n in range(count)]
    assert value["peak_device_gib"] == max(peaks)
    assert value["total_device_gib"] == sum(peaks)
    assert value["mean_power_w"] == pytest.approx(watts, rel=0.05)
    assert value["joules_per_token"] == pytest.approx(watts / value["output_throughput"], rel=0.1)
    assert ",".join(start["cards"] for start in starts()) == ",".join(map(str, range(count)))
    assert NO_CEILING not in record["details"]


@pytest.mark.timed
def test_replicas_on_unlike_cards_have_their_energy_but_no_ceiling(gratbench_here, engine):
    with fake_nvml(*cards(2, **OLDER)):
        record = gratbench_here(*engine, "profile=gpu", "engine.replicas=2").record
    assert record["metrics"]["mean_power_w"]["value"] == pytest.approx(210, rel=0.05)
    assert "RTX 3090" in record["details"][NO_CEILING]


def test_one_card_without_an_energy_counter_leaves_the_sum_unknown(tmp_path):
    with fake_nvml(*cards(2, watts=None)):
        first, second = (Monitor(card) for card in visible_cards())
        first.joules((0, 1))  # which takes a sample at once
        harness = Harness("gpu", visible_cards(), tmp_path, first, print, further_monitors=[second])
        assert isinstance(harness.usage((0, float("inf")))["mean_power_w"], Unknown)


@pytest.fixture
def planned(smol_files):
    def plan(**keys):
        overrides = {"profile": ["gpu"], "stages": [["serving"]], "engine.executable": ["sh"]}
        overrides |= {"model.weights": ["random"], "model.tokenizer": [str(smol_files)]}
        overrides |= {"serving.concurrency": [1], "serving.input_len": [16]}
        overrides |= {key.replace("__", "."): values for key, values in keys.items()}
        return make_plan(compose_jobs(overrides))

    return plan


@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_sweep_locks_its_cards_and_no_other(planned, count):
    def is_free(card):
        with device.card_if_free(card) as free:
            return free

    with fake_nvml(*cards(count + 1)):
        stages = [job.stage for job in planned(engine__tensor_parallel=[1, count]).jobs]
        with device.device_for(stages, print):
            assert [is_free(card) for card in visible_cards()] == [False] * count + [True]
        assert all(is_free(card) for card in visible_cards())


@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_sweep_that_waits_for_its_last_card_holds_none_meanwhile(planned, count):
    first_was_free = []
    with fake_nvml(*cards(count)), ExitStack() as other_sweep:
        other_sweep.enter_context(device.card_if_free(visible_cards()[-1]))

        def say(_):
            first_was_free.append(other_sweep.enter_context(device.card_if_free(visible_cards()[0])))
            other_sweep.close()

        with device.device_for([planned(engine__pipeline_parallel=[count]).jobs[0].stage], say):
            assert first_was_free == [True]


@pytest.mark.parametrize(
    ("machine", "keys", "why"),
    [
        (cards(2), {"engine__tensor_parallel": [2, 4]}, "tensor parallelism of 4 needs 4 cards, and only 2"),
        (cards(2), {"engine__args": ["-tp 4"], "stages": [["bandwidth", "serving"]]}, "parallelism of 4"),
        (cards(3), {"engine__args": ["-tp 2 -dp 2"]}, "needs 4 cards"),
        (cards(1), {"engine": ["llamacpp"], "engine__args": ["-ts 1,1"]}, "needs 2 cards"),
        (cards(2), {"engine": ["llamacpp"], "engine__args": ["-dev CUDA2"]}, "needs 3 cards"),
        (cards(2, **OLDER), {"engine__tensor_parallel": [2]}, "RTX 3090, 24 GiB. are not alike"),
        (cards(2, memory_gib=16), {"engine__pipeline_parallel": [2]}, "not alike"),
        (cards(4, **OLDER), {"engine__tensor_parallel": [2], "engine__replicas": [2]}, "card 2 .* card 3"),
        (cards(2, **OLDER), {"engine": ["llamacpp"], "engine__args": ["-sm layer"]}, "not alike"),
        (cards(3), {"engine__tensor_parallel": [3]}, "32 attention heads"),
        (cards(3), {"engine__args": ["-tp 3"]}, "32 attention heads"),
        (cards(40), {"engine__pipeline_parallel": [40]}, "36 layers"),
        (cards(2), {"stages": [["bandwidth"]], "bandwidth__cards": [3]}, "bandwidth.cards=3 needs 3 cards"),
    ],
)
def test_the_plan_refuses_a_layout_that_cannot_run(planned, machine, keys, why):
    with fake_nvml(*machine), pytest.raises(BadInput, match=why):
        planned(**keys)


def test_a_grid_leaves_out_a_layout_that_the_heads_forbid(planned):
    with fake_nvml(*cards(4)):
        plan = planned(engine__tensor_parallel=[1, 3, 4])
    assert [len(job.stage.cards) for job in plan.jobs] == [1, 4]
    assert "tp3: the model's 32 attention heads" in plan.left_out[0]


@pytest.mark.parametrize(
    ("keys", "fits"),
    [
        ({"engine__tensor_parallel": [2]}, False),
        ({"engine__tensor_parallel": [4]}, True),
        ({"engine__pipeline_parallel": [4]}, True),
        ({"engine__replicas": [4]}, False),
        ({"engine__tensor_parallel": [4], "engine__replicas": [2]}, False),
    ],
)
def test_the_plan_holds_each_card_s_share_against_its_memory(planned, keys, fits):
    with fake_nvml(*cards(4)):
        warnings = planned(model=["qwen3-32b"], **keys).warnings
    assert ("will not fit" not in str(warnings)) == fits


@pytest.mark.parametrize(("draft", "fits"), [("qwen3-0.6b", True), ("qwen3-8b", False)])
def test_the_plan_counts_a_draft_model_s_memory(planned, draft, fits):
    with fake_nvml(*cards(1)):
        warnings = planned(model=["qwen3-8b"], engine__draft_model=[draft]).warnings
    assert ("the model with its draft model will not fit" not in str(warnings)) == fits


@pytest.mark.parametrize(
    ("flags", "used"), [("-dev CUDA0", [0]), ("-sm none -mg 2", [2]), ("-ts 1,0,1", [0, 2])]
)
def test_llamacpp_is_measured_on_the_cards_that_its_flags_choose(planned, flags, used):
    with fake_nvml(*cards(3)):
        (job,) = planned(engine=["llamacpp"], engine__args=[flags]).jobs
    assert [card.index for card in job.measured_cards] == used


def test_llamacpp_on_a_card_of_another_kind_is_no_change_of_the_machine(planned):
    with fake_nvml(*cards(2, **OLDER)):
        first, second = planned(engine=["llamacpp"], engine__args=["-dev CUDA0", "-dev CUDA1"]).jobs
        conditions = Conditions([stored_record("bandwidth", facts=environment(first.measured_cards))])
        conditions.require(second.stage, environment(second.measured_cards), {})
        with pytest.raises(Changed, match="RTX 3090"):
            conditions.require(first.stage, environment(second.measured_cards), {})


@pytest.mark.parametrize(
    ("machine", "keys", "probed"),
    [
        (cards(4), {"stages": [["bandwidth"]]}, [4]),
        (cards(4, pids=(2**22 + 1,)), {"stages": [["bandwidth"]]}, [3]),
        (cards(2, **OLDER), {"stages": [["bandwidth"]]}, [1]),
        (cards(4), {"stages": [["bandwidth", "serving"]]}, [1]),
        (cards(4), {"stages": [["bandwidth", "serving"]], "engine__tensor_parallel": [1, 2, 4]}, [1, 2, 4]),
    ],
)
def test_the_link_is_measured_among_the_cards_that_the_sweep_is_about(planned, machine, keys, probed):
    with fake_nvml(*machine):
        jobs = planned(**keys).jobs
    assert [len(job.stage.cards) for job in jobs if job.stage.name == "bandwidth"] == probed


BLOCKS = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="1000"} 1.0\n'


def placed(fake, args, model="Qwen/Qwen3-8B"):
    """Returns a vLLM whose log gave a cache of 1 GiB on one card, and whose /metrics give 16,000 tokens."""
    engine = Vllm(Variant("gpu", ModelConfig(model), "bf16", "auto", EngineConfig(args=args.split())))
    server = Server(
        Target.parse(fake(pages={"/metrics": BLOCKS}).url), "model", None, None, kv_cache_bytes=GIB
    )
    server.environment["kv_cache_precision"] = "bf16"
    server.learn(engine.description)
    place_replica(server, engine)
    return server


@pytest.mark.parametrize(
    ("args", "size"),
    [("", GIB), ("-tp 4", 4 * GIB), ("-tp 2 -dp 4", 8 * GIB), ("-pp 5", 16_000 * 147_456), ("-pcp 2", None)],
)
def test_the_cache_covers_all_cards(fake, args, size):
    assert placed(fake, args).kv_cache_bytes == size


def test_data_parallel_ranks_of_a_mixture_are_no_replicas(fake):
    assert "experts" in placed(fake, "-dp 2", "Qwen/Qwen3-30B-A3B").details[NO_CEILING]
