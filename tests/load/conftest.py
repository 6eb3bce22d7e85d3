import pytest
from batching import on_simulated_clock
from stand_in import with_few_tokens


@pytest.fixture(scope="session")
def small_tokenizer(smol_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).write_bytes((smol_files / name).read_bytes())
    (folder / "tokenizer.json").write_text(with_few_tokens(smol_files / "tokenizer.json"))
    return folder


@pytest.fixture
def simulate(gratbench_here, fake, small_tokenizer):
    """Runs a sweep with an endpoint's defaults, but for short prompts. Its `seconds` are simulated."""
    url = fake().url

    def run(server, *overrides, **options):
        keys = ["profile=auto", "engine=endpoint", f"engine.url={url}", f"model.id={small_tokenizer}"]
        if not any(override.startswith("+experiment") for override in overrides):
            keys.append("stages=[serving]")
        with on_simulated_clock(server) as client:
            done = gratbench_here(*keys, "serving.input_len=16", *overrides, **options)
        done.seconds = client.now
        return done

    return run
