"""Prompts: synthetic, ShareGPT and the user's own files."""

import json

import pytest

from gratbench.config.serving import ServingConfig
from gratbench.errors import BadInput
from gratbench.load.workload import Workload
from gratbench.models.tokenizer import Tokenizer, load_tokenizer

ROWS = [("007", "Say hello, world", 5), ("NA", 'Two\nlines; "quoted" é', 9)]
CSV = 'id,prompt,output_len\n007,"Say hello, world",5\nNA,"Two\nlines; ""quoted"" é",9\n'
SEMICOLONS = 'id;prompt;output_len\n007;Say hello, world;5\nNA;"Two\nlines; ""quoted"" é";9\n'
JSON_ROWS = [dict(zip(("id", "prompt", "output_len"), row, strict=True)) for row in ROWS]


@pytest.fixture
def workload(smol_files):
    return lambda seed=0, **keys: Workload(ServingConfig(**keys), load_tokenizer(smol_files), seed)


@pytest.fixture
def from_file(workload, tmp_path):
    def read(name, content, requests=2, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return workload(dataset=str(tmp_path / name), requests=requests, **keys)

    return read


@pytest.mark.parametrize(("asked", "tokens"), [(1, 1), (37, 37), ("short", 128), ("long", 4096)])
def test_synthetic_lengths_are_exact_by_transformers_own_count(workload, smol_files, asked, tokens):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(smol_files)
    for prompt in workload(input_len=asked).repeat(1, 5):
        assert len(theirs(prompt.text)["input_ids"]) == prompt.tokens == tokens
        chat = theirs.apply_chat_template(prompt.messages, add_generation_prompt=True)
        assert len(chat["input_ids"]) == prompt.request_tokens


def test_a_shared_prefix_is_shared_within_a_repeat_only(workload):
    load = workload(input_len=10, shared_prefix_len=20)
    first, second = ({tuple(p.text.split()[:20]) for p in load.repeat(number, 5)} for number in (1, 2))
    assert len(first) == len(second) == 1
    assert first != second
    assert load.repeat(1, 1)[0].tokens == 30


def test_the_seed_and_the_point_fix_the_prompts(workload):
    first = workload().repeat(1, 2)
    again = workload().repeat(1, 2)
    reseeded = workload(seed=1).repeat(1, 2)
    other = workload(rate=5).repeat(1, 2)
    assert first == again
    assert len({prompt.text for prompt in first + reseeded + other}) == 6


def test_an_endpoint_never_gets_a_prompt_twice_but_the_same_schedule(fake, serve, serve_here):
    sweep = ["-m", "serving.rate=50,100", "repeats=2", "serving.warmup=2", "serving.output_len=1"]
    server = fake()
    # The later run is another process, so that nothing which this one remembers can make them agree.
    runs = [serve_here(server, *sweep), serve(server, *sweep), serve_here(server, *sweep, "seed=1")]
    assert len({prompt[:40] for prompt in server.prompts}) == 3 * 2 * (2 + 2 * 4)
    assert len({body["cache_salt"] for body in server.bodies}) == 60
    fingerprints = [[record["fingerprint"] for record in run.records] for run in runs]
    assert fingerprints[0] == fingerprints[1]
    assert fingerprints[1] != fingerprints[2]
    due = [row["due_s"] for row in runs[0].rows]
    assert [time - due[0] for time in due[:4]] == pytest.approx(
        [time - due[4] for time in due[4:8]], abs=1e-6
    )


def test_a_dataset_is_tagged_on_an_endpoint_unless_its_switch_is_trusted(fake, serve_here, tmp_path):
    (tmp_path / "own.csv").write_text(CSV)
    load = ["serving.dataset=own.csv", "serving.requests=2", "repeats=2"]
    plain = fake()
    tagged = fake()
    run = serve_here(plain, *load, "serving.cache_guard=switch")
    assert sorted(plain.prompts) == sorted(text for _, text, _ in ROWS * 2)
    assert {(row["id"], row["output_tokens"]) for row in run.rows} == {("007", 5), ("NA", 9)}
    serve_here(tagged, *load)
    assert len({prompt[:12] for prompt in tagged.prompts}) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", SEMICOLONS),
        (
            "a.csv",
            "My prompts;;\n\n"
            + SEMICOLONS.replace("id;prompt;output_len", " ID ;Prompt;Output Len")
            + ";;\n",
        ),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, JSON_ROWS))),
        ("a.json", json.dumps(JSON_ROWS, indent=2)),
    ],
)
def test_files_as_people_save_them(from_file, name, content):
    assert sorted((row.id, row.text, row.output_len) for row in from_file(name, content).rows) == ROWS


def test_parquet(workload, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(JSON_ROWS), tmp_path / "a.parquet")
    rows = workload(dataset=str(tmp_path / "a.parquet"), requests=2).rows
    assert sorted((row.id, row.text, row.output_len) for row in rows) == ROWS


def test_one_column_keeps_its_commas(from_file):
    assert {row.text for row in from_file("a.csv", "prompt\nOne, two\nThree\n").rows} == {"One, two", "Three"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "holds no rows"),
        ("a.csv", "id,prompt\n", "holds no rows"),
        ("a.csv", "id,prompt\n1,a\n1,b\n", "row 3: the id '1' is also in row 2"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "row 3: the prompt is missing"),
        ("a.csv", "id,prompt\n1,a\n2,b,c\n", "line 3: more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: broken quotes"),
        ("a.csv", "prompt,output_len\na,1.234\n", "row 2: output_len is '1.234'"),
        ("a.csv", "prompt\né".encode("cp1252"), "line 2: not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2: not JSON"),
        (
            "a.json",
            '{\n "data": [{"prompt": "a"}]\n}\n',
            "one list of objects, or have one whole object per line",
        ),
        ("a.jsonl", '{"body": "a"}', "needs a column prompt or messages or .*; it has body"),
        ("a.jsonl", '{"prompt": ["a"]}', "row 1: the prompt is not text"),
        ("a.xlsx", "x", "must end in one of"),
    ],
)
def test_a_bad_file_names_its_row(from_file, name, content, message):
    with pytest.raises(BadInput, match=message):
        from_file(name, content)


def test_sharegpt_follows_vllm_s_rules(from_file):
    def conversation(name, *lengths):
        return {"id": name, "conversations": [{"value": " ".join(["the"] * length)} for length in lengths]}

    kept = [conversation("smallest", 4, 4), conversation("largest", 1024, 1024)]
    dropped = [(9,), (3, 9), (9, 3), (1025, 9), (1024, 1025)]
    text = json.dumps(kept + [conversation("dropped", *lengths) for lengths in dropped])
    rows = from_file("sharegpt.json", text).rows
    assert sorted((row.id, row.tokens, row.output_len) for row in rows) == [
        ("largest", 1024, 1024),
        ("smallest", 4, 4),
    ]
    assert "1 have no answer" in from_file("sharegpt.json", text, requests=3).warnings[0]
    with pytest.raises(BadInput, match="0 usable rows, by the rules of vllm bench for ShareGPT: 1 have no"):
        from_file("unanswered.json", json.dumps([conversation("alone", 9)]))


def test_a_prompt_past_the_context_is_refused_with_its_id_before_any_request(fake, serve_here, tmp_path):
    (tmp_path / "own.csv").write_text(f"id,prompt\nfine,hello\nessay,{'the ' * 300}\n")
    server = fake()
    run = serve_here(server, "serving.dataset=own.csv", "serving.requests=2", "engine.max_model_len=256")
    assert run.code == 2
    assert server.bodies == []
    assert run.folder.exists() is False
    assert "prompt 'essay'" in run.err
    assert "engine.max_model_len" in run.err


@pytest.mark.parametrize("guard", ["auto", "none"])
@pytest.mark.parametrize("shared", [{}, {"system": "Be brief.", "shared_prefix_len": 20}])
def test_the_context_is_checked_against_the_longest_request_that_is_sent(from_file, guard, shared):
    point = from_file("rows.csv", CSV, cache_guard=guard, **shared)
    sent = point.repeat(1, 2, tagged=guard == "auto")
    longest = max(prompt.request_tokens + prompt.output_len for prompt in sent)
    point.check_fits(longest, "a limit")
    with pytest.raises(BadInput, match="prompt 'NA' takes"):
        point.check_fits(longest - 1, "a limit")


def test_texts_with_the_same_bytes_in_memory_keep_their_own_counts(smol_files):
    apart = [Tokenizer(smol_files).count([text])[0] for text in ("no", "潮")]
    assert apart[0] != apart[1]
    assert Tokenizer(smol_files).count(["no", "潮"]) == apart


def test_other_points_and_seeds_do_not_tokenize_a_dataset_again(from_file, monkeypatch):
    rows = "prompt\n" + "".join(f"Question {number}\n" for number in range(50))
    from_file("many.csv", rows, requests=50, system="Be brief.").check_fits(4096, "a limit")
    count_anew = Tokenizer._count_anew
    tokenized = []

    def watched(tokenizer, texts, special_tokens):
        tokenized.extend(texts)
        return count_anew(tokenizer, texts, special_tokens)

    monkeypatch.setattr(Tokenizer, "_count_anew", watched)
    from_file("many.csv", rows, requests=50, system="Be brief.", seed=1, rate=4).check_fits(4096, "a limit")
    assert not tokenized
