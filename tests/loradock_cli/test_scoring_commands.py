"""`classify`, `embed` and `compare` on adapters with task heads, against transformers with PEFT."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from transformers import AutoTokenizer

from loradock.client.comparing_scores import rank_correlation
from testkit.heads import HeadReference, make_head_adapter

TEXTS = ["Refund me", "It crashed [b]", "Ünïcode ✓", "Where is it?", "Hello", "No"]
LINES = "\n".join(TEXTS).encode()
NAMES = ["billing", "bug", "other"]
# By name: the PEFT task, the number of labels, and the options of the upload.
ADAPTERS = {
    "router": ("SEQ_CLS", 3, {"class_names": NAMES}),
    "reversed": ("SEQ_CLS", 3, {"class_names": NAMES[::-1]}),
    "topics": ("SEQ_CLS", 3, {"class_names": NAMES, "multi_label": True}),
    "reward": ("SEQ_CLS", 1, {}),
    "reward2": ("SEQ_CLS", 1, {}),
    "tagger": ("TOKEN_CLS", 3, {"class_names": NAMES}),
    "tagger2": ("TOKEN_CLS", 3, {"class_names": NAMES[::-1]}),
    "search": ("FEATURE_EXTRACTION", 0, {"pooling": "last"}),
    "search2": ("FEATURE_EXTRACTION", 0, {"pooling": "last"}),
}


@pytest.fixture(autouse=True)
def _point_at_the_server(monkeypatch, served, loradock):
    for name, value in served.env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def folders(served, tiny_llama, tmp_path_factory):
    root, before = tmp_path_factory.mktemp("heads"), {adapter.name for adapter in served.client.adapters()}
    for seed, (name, (task, labels, options)) in enumerate(ADAPTERS.items()):
        served.client.upload(
            name, make_head_adapter(root / name, tiny_llama, task, labels=labels, seed=seed), **options
        )
    yield root
    for name in {adapter.name for adapter in served.client.adapters()} - before:
        served.client.delete(name)


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def expected(folders, tiny_llama, tokenizer):
    """Gives PEFT's outputs for an adapter and some texts or ids."""
    reference = cache(lambda name: HeadReference(tiny_llama, folders / name, ADAPTERS[name][1]))
    return lambda name, texts=TEXTS: [
        reference(name)(tokenizer.encode(text) if isinstance(text, str) else text) for text in texts
    ]


def field(output, name):
    return [json.loads(line)[name] for line in output.out.splitlines()]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-3, rtol=0)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_classify_takes_its_inputs_in_every_form(loradock, expected, tokenizer, tmp_path):
    def logits(*arguments, **options):
        return field(loradock("classify", "-a", "router", "--json", *arguments, **options), "logits")

    (tmp_path / "texts").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-16"))
    for found in (logits(*TEXTS), logits(stdin=LINES), logits("-", stdin=LINES), logits("-f", tmp_path / "texts")):
        assert_close(found, expected("router"))
    assert_close(logits("--whole", stdin=LINES + b"\n"), expected("router", [LINES.decode()]))
    assert_close(logits("--prompt-ids", "5,6", "--prompt-ids", "7"), expected("router", [[5, 6], [7]]))
    assert_close(logits("Hello", "--truncate-prompt-tokens", 2), expected("router", ["He"]))
    assert_close(logits("Ho", "--query", "Hi"), expected("router", [tokenizer("Hi", "Ho")["input_ids"]]))
    chat = [{"role": "system", "content": "Sort."}, {"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    assert_close(logits("Hi", "--system", "Sort."), expected("router", [ids]))
    (tmp_path / "mixed.jsonl").write_text("\n".join(map(json.dumps, ["Hi", {"messages": chat}, {"prompt_ids": [5]}])))
    assert_close(logits("-f", tmp_path / "mixed.jsonl"), expected("router", ["Hi", ids, [5]]))


def test_classify_shows_each_kind_of_head(loradock, expected):
    def rows(name, *texts):
        return [line.split() for line in loradock("classify", "-a", name, *texts).out.splitlines()[1:]]

    logits = np.array(expected("router"))
    assert [row[0] for row in rows("router", *TEXTS)] == [NAMES[n] for n in logits.argmax(1)]
    assert [row[0] for row in rows("router", TEXTS[0])] == [NAMES[n] for n in np.argsort(-logits[0])]
    assert_close([[float(row[0])] for row in rows("reward", *TEXTS)], expected("reward"))
    assert [row[2] for row in rows("tagger", "Hello")] == [NAMES[n] for n in expected("tagger", ["Hello"])[0].argmax(1)]
    for row, independent in zip(rows("topics", *TEXTS), expected("topics"), strict=True):
        assert [name in " ".join(row) for name in NAMES] == list(independent > 0)
    assert field(loradock("classify", "-a", "tagger", "Hi", "--json"), "token_texts") == [["H", "i"]]
    assert loradock("classify", "-a", "router", "Hi").err == "Answered by router@1\n"
    assert loradock("classify", "-a", "router@1", "Hi").err == ""


def test_more_inputs_than_one_call_takes_are_all_answered(loradock, expected):
    found = loradock("classify", "-a", "router", "--json", stdin=b"a\nb\n" * 1025)
    assert_close(field(found, "logits"), expected("router", "ab") * 1025)
    assert field(found, "input") == ["a", "b"] * 1025


def test_embed_prints_the_vectors(loradock, expected):
    vectors = np.array([hidden[-1] for hidden in expected("search")])
    assert_close(field(loradock("embed", "-a", "search", "--json", *TEXTS), "vector"), unit(vectors))
    cut = loradock("embed", "-a", "search", "--json", "--dimensions", 5, "--no-normalize", stdin=LINES)
    assert_close(field(cut, "vector"), vectors[:, :5])
    row = loradock("embed", "-a", "search", "lo", "--instruction", "Hel").out.splitlines()[1].split()
    assert_close(list(map(float, row[:6])), [vectors.shape[1], 1, *unit(vectors)[TEXTS.index("Hello"), :4]])


def test_labels_tokens_and_inputs_stay_text_on_one_line(loradock, served, folders):
    names = ["[/red]", "{0}", ":smile:"]  # the store refuses names that are not printable
    for name in ("router", "tagger"):
        served.client.upload(f"odd-{name}", folders / name, class_names=names)
        for arguments in (
            ["classify", "-a", f"odd-{name}", "\x1b\n"],
            ["classify", "-a", f"odd-{name}", "\x1b", "\r\u202e"],
        ):
            assert loradock(*arguments).out.replace("\n", "").isprintable()
        assert loradock("compare", name, f"odd-{name}", stdin=b"\x1bx").out.replace("\n", "").isprintable()
    assert len(loradock("classify", "-a", "odd-router", "one\ntwo", "three").out.splitlines()) == 3
    for arguments in (
        ["classify", "-a", "odd-router", "Hi"],
        ["show", "odd-router"],
        ["compare", "router", "odd-router"],
    ):
        shown = loradock(*arguments, stdin=LINES).out
        assert all(name in shown for name in names)


def test_a_regression_shows_its_scores_and_has_no_labels_to_compare(loradock, served, folders, expected, tmp_path):
    folder = shutil.copytree(folders / "router", tmp_path / "regression")
    (folder / "config.json").write_text('{"problem_type": "regression"}')
    served.client.upload("regression", folder, class_names=NAMES)
    header, *rows = (line.split()[:3] for line in loradock("classify", "-a", "regression", *TEXTS).out.splitlines())
    assert header == NAMES
    assert_close(np.array(rows, float), expected("router"))
    assert "gives 3 scores" in loradock("compare", "regression", "router", stdin=LINES, code=1).err


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "cause"),
    [
        ("classify -a a Hi", b"", 1, "is a text generator"),
        ("embed -a search Hi --prompt-name query", b"", 1, "has no prompt 'query'"),
        ("classify -a router", b"a\n\n" + b"b" * 2000, 1, "Standard input, line 3: It has 2000 tokens"),
        ("classify -a router --prompt-ids 1 --prompt-ids 99999", b"", 1, "Input 2: "),
        ("classify -a router", b"\n", 1, "has no prompts"),
        ("classify -a router --jsonl", b'{"prompt_ids": [1, "x"]}', 1, "line 1 must be"),
        ("classify -a router --chat --prompt-ids 1", b"", 1, "cannot go through the chat template"),
        ("classify -a router -f missing", b"", 1, "Cannot read"),
        ("classify -a router Hi -f x", b"", 2, "only one of"),
        ("classify -a router Hi --chat --query Ho", b"", 2, "--query goes with texts"),
        ("embed -a search Hi --whole", b"", 2, "how to read"),
        ("upload x y --class-names a,,b", b"", 2, "a name is empty"),
        ("compare router search", b"Hi", 1, "router@1 is a classifier, and search@1 is an embedding adapter"),
        ("compare - tagger", b"Hi", 1, "The base model is a text generator"),
        ("compare router reward", b"Hi", 1, "reward@1 gives one score"),
        ("compare router router --temperature 1", b"Hi", 1, "temperature does not apply to a classifier"),
        ("compare a b --prompt-name query", b"Hi", 1, "prompt_name does not apply to a text generator"),
        ("compare router router --concurrency 1", b"a\n" + b"b" * 2000, 1, "Prompt 2: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(loradock, folders, arguments, stdin, code, cause):
    assert cause in loradock(*arguments.split(), stdin=stdin, code=code).err


def test_upload_and_validate_describe_a_head_alike_and_the_task_is_shown(loradock, folders, expected, tiny_llama):
    flags = ["--class-names", 'yes, "no, never",maybe', "--multi-label"]
    for name, options, task in (("router", flags, "classify"), ("search", ["--pooling", "mean"], "embed")):
        uploaded = loradock("upload", f"flagged-{name}", folders / name, *options).out
        validated = loradock("validate", folders / name, "--model", tiny_llama, *options).out
        assert uploaded.splitlines()[1:] == validated.splitlines()[1:]
        for output in (uploaded, loradock("show", f"flagged-{name}").out):
            assert ["Task", task] in [line.split() for line in output.splitlines()]
        assert loradock("list", f"flagged-{name}").out.split()[-1] == task
    found = loradock("classify", "-a", "flagged-router", TEXTS[0], "--json").json
    assert found["labels"] == ["yes", "no, never", "maybe"]
    assert_close(found["probabilities"], expit(expected("router")[0]))
    vector = loradock("embed", "-a", "flagged-search", TEXTS[0], "--json").json["vector"]
    assert_close(vector, unit(expected("search")[0].mean(0)))


def test_bench_leaves_out_the_adapters_that_cannot_generate(loradock, folders):
    output = loradock("bench", "-n", 24, "--mix", "distinct", "--prompt-tokens", 2, "--max-tokens", 1, "--json")
    assert output.json["failed"] == 0 < output.json["adapters"] and "cannot generate text" in output.err


def test_classifiers_are_compared_by_the_names_of_their_labels(loradock, expected):
    first, second = softmax(expected("router"), 1), softmax(expected("reversed"), 1)[:, ::-1]
    found = loradock("compare", "router", "reversed", "--json", "--concurrency", 4, stdin=LINES).json
    assert [one["second"] for one in found["differences"]] == [[NAMES[n]] for n in second.argmax(1)]
    assert (found["kind"], found["unshared_labels"]) == ("labels", [])
    assert_close(found["agreement"], np.mean(first.argmax(1) == second.argmax(1)))
    assert_close(found["probability_gap"], np.abs(first - second).max(1).mean())
    assert "6 of 6 prompts labelled alike" in loradock("compare", "router", "router@1", stdin=LINES).out
    independent = loradock("compare", "topics", "router", "--json", stdin=LINES).json["differences"]
    assert [one["first"] for one in independent] == [list(np.array(NAMES)[row > 0]) for row in expected("topics")]


def test_reward_models_are_compared_by_their_scores_and_their_order(loradock, expected):
    first, second = np.ravel(expected("reward")), np.ravel(expected("reward2"))
    found = loradock("compare", "reward", "reward2", "--json", stdin=LINES).json
    wanted = [(second - first).mean(), np.abs(second - first).mean(), spearmanr(first, second).statistic]
    assert_close([found["shift"], found["absolute_shift"], found["rank_correlation"]], wanted)
    assert "rank correlation is" in loradock("compare", "reward", "reward2", stdin=LINES).out
    assert "rank correlation" not in loradock("compare", "reward", "reward2", stdin=b"Hi").out
    tied = [1, 1, 2, 3, 3, 3], [2, 1, 1, 5, 4, 5]
    assert_close(rank_correlation(*tied), spearmanr(*tied).statistic)


def test_token_classifiers_are_compared_where_their_tokens_are_equal(loradock, served, folders, expected, tmp_path):
    first, second = np.concatenate(expected("tagger")), np.concatenate(expected("tagger2"))[:, ::-1]
    found = loradock("compare", "tagger", "tagger2", "--json", stdin=LINES).json
    assert found["compared_tokens"] == len(first)
    assert_close(found["agreement"], np.mean(first.argmax(1) == second.argmax(1)))
    folder = shutil.copytree(folders / "tagger", tmp_path / "templated")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    served.client.upload("templated-tagger", folder)
    shown = loradock("compare", "tagger", "templated-tagger", "--chat", stdin=b"Hi").out
    assert "1 not compared" in shown and "only one of the two versions has these: LABEL_0" in shown


def test_embedding_adapters_are_compared_by_cosine_if_their_widths_are_equal(
    loradock, served, folders, expected, tmp_path
):
    first, second = (unit(np.array([hidden[-1] for hidden in expected(name)])) for name in ("search", "search2"))
    cosines = (first * second).sum(1)
    found = loradock("compare", "search", "search2", "--json", stdin=LINES).json
    assert_close([one["cosine"] for one in found["differences"]], cosines)
    assert_close([found["cosine"], found["lowest_cosine"]], [cosines.mean(), cosines.min()])
    assert "1.0000 on average" in loradock("compare", "search", "search", stdin=LINES).out

    folder = shutil.copytree(folders / "search", tmp_path / "narrow")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules],
        "1_Pooling/config.json": {"embedding_dimension": first.shape[1], "pooling_mode": "lasttoken"},
        "config_sentence_transformers.json": {"truncate_dim": 8},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    served.client.upload("narrow", folder)
    assert served.client.compare("search", "narrow", TEXTS).cosine is None
    assert "There is no cosine" in loradock("compare", "search", "narrow", stdin=LINES).out
