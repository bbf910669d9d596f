"""What the store makes of classifiers and embedding adapters: verdicts, refusals and exports."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from adapter_store.export.folder import write_folder
from adapter_store.reading.base_model import BaseModel
from adapter_store.validation import PackOptions, pack
from loradock.client.sources import open_source
from loradock.errors import InvalidArgument
from loradock.formats.packed import map_packed, read_packed
from loradock.formats.profile import TextProfile
from testkit.heads import HeadReference, load_for, make_head_adapter, make_sentence_model, randomize
from testkit.models import EOS, make_model
from tests.adapter_store.conftest import Bench

WEIGHT = "base_model.model.score.weight"
IDS = [5, 200, 17, 41]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tiny_llama):
    root = tmp_path_factory.mktemp("heads")
    return {task: make_head_adapter(root / task, tiny_llama, task) for task in ("SEQ_CLS", "FEATURE_EXTRACTION")}


@pytest.fixture
def classifier(tmp_path, tiny_llama, saved):
    return Bench(tmp_path, tiny_llama, saved["SEQ_CLS"])


@pytest.fixture
def embedder(tmp_path, tiny_llama, saved):
    return Bench(tmp_path, tiny_llama, saved["FEATURE_EXTRACTION"])


@pytest.fixture(scope="module")
def sentence_folder(tmp_path_factory, tiny_llama):
    from sentence_transformers.sentence_transformer.modules import Dense, Dropout, Normalize

    folder = tmp_path_factory.mktemp("sentence")
    modules = [Dropout(), Dense(64, 24), Dense(24, 12, bias=False, activation_function=None), Normalize()]
    model = make_sentence_model(tiny_llama, *modules, pooling="weightedmean", prompts={"query": "q: "}, truncate_dim=8)
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def sentence(tmp_path, tiny_llama, sentence_folder):
    bench = Bench(tmp_path, tiny_llama, sentence_folder)
    with open_source(sentence_folder) as files:
        bench.extra_files = {name: path.read_bytes() for name, path in files.items() if "adapter_" not in name}
    return bench


def head_of(bench, **options):
    bench.pack(**options)
    return TextProfile.decode(read_packed(bench.packed).profile).task_head


def set_keys(bench, name, **keys):
    bench.extra_files[name] = json.dumps(json.loads(bench.extra_files.get(name, "{}")) | keys).encode()


def test_a_head_is_packed_last_and_in_fp32_even_with_fp8(classifier):
    verdict = classifier.pack(fp8=True, class_names=("a", "b", "c"))
    packed = read_packed(classifier.packed)
    assert (verdict.task, packed.entries[-1].module) == ("classify", "task_head.0")
    assert verdict.text_changes == ("labels (3, softmax): 'a', 'b', 'c'",)
    assert np.array_equal(packed.tensors["task_head.0.weight"], classifier.tensors[WEIGHT].numpy())


@pytest.mark.parametrize(
    "key", ["base_model.model.score.modules_to_save.default.weight", "_orig_mod.base_model.model.classifier.weight"]
)
@pytest.mark.parametrize("task_type", ["SEQ_CLS", "CAUSAL_LM", None])
def test_a_head_is_found_however_its_key_and_its_task_are_written(classifier, key, task_type):
    expected = classifier.pack().digest
    classifier.tensors[key] = classifier.tensors.pop(WEIGHT)
    classifier.tensors["base_model.model.score.original_module.weight"] = torch.zeros(3, 64)
    classifier.config["task_type"] = task_type
    assert classifier.pack().digest == expected


def test_labels_come_from_the_flag_or_else_from_either_config(classifier):
    assert head_of(classifier).labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    assert "--class-names" in classifier.pack().warnings[0]
    set_keys(classifier, "config.json", id2label={"0": "LABEL_0", "1": "LABEL_1"})
    assert len(head_of(classifier).labels) == 3
    classifier.extra_files.clear()
    classifier.config["id2label"] = {"0": "a", "1": "b", "2": "c"}
    assert head_of(classifier).labels == ("a", "b", "c")
    set_keys(classifier, "config.json", id2label={"2": "z", "0": "x", "1": "y"})
    assert head_of(classifier).labels == ("x", "y", "z")
    assert head_of(classifier, class_names=("é", "ü", "ß")).labels == ("é", "ü", "ß")


def test_probabilities_follow_the_problem_type(classifier):
    assert head_of(classifier, multi_label=True).probabilities == "sigmoid"
    for problem, expected in {
        "multi_label_classification": "sigmoid",
        "regression": "identity",
        None: "softmax",
    }.items():
        set_keys(classifier, "config.json", problem_type=problem)
        assert head_of(classifier).probabilities == expected


def test_the_pad_token_is_the_configs_then_the_tokenizers_and_then_the_bases(tmp_path, saved, tiny_llama):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    AutoConfig.from_pretrained(base, pad_token_id=3).save_pretrained(base)
    classifier = Bench(tmp_path, base, saved["SEQ_CLS"])
    assert head_of(classifier).pad_token_id == 3
    AutoTokenizer.from_pretrained(base, pad_token="</s>").save_pretrained(tmp_path / "text")
    classifier.extra_files = {path.name: path.read_bytes() for path in (tmp_path / "text").iterdir()}
    assert head_of(classifier).pad_token_id == EOS
    set_keys(classifier, "config.json", pad_token_id=0)
    assert head_of(classifier).pad_token_id == 0


@pytest.mark.parametrize(
    ("change", "reason", "cause"),
    [
        (lambda b: b.tensors.pop(WEIGHT), "MISSING_HEAD", "would be random"),
        (lambda b: b.tensors.update({WEIGHT: torch.zeros(3, 48)}), "HEAD_WIDTH", "hidden states have 64"),
        (lambda b: b.tensors.update({WEIGHT: torch.zeros(64)}), "HEAD_WIDTH", r"its shape is \[64\]"),
        (lambda b: b.tensors.update({WEIGHT: torch.zeros(16_385, 64)}), "SIZE_LIMIT", "16,384"),
        (lambda b: b.tensors.update({WEIGHT: torch.zeros(0, 64)}), "EMPTY_TENSOR", "ZeRO-3"),
        (lambda b: b.tensors[WEIGHT].fill_(torch.nan), "NOT_FINITE", "NaN"),
        (lambda b: b.tensors.update({"score.bias": torch.zeros(2)}), "HEAD_WIDTH", "3 outputs"),
        (lambda b: b.tensors.update({"score.weight": torch.zeros(3, 64)}), "DUPLICATE", "Keep one"),
        (lambda b: b.tensors.update({"score.lora_A.weight": torch.zeros(8, 64)}), "MISSING_HEAD", "random"),
        (lambda b: b.tensors.update({"classifier.dense.weight": torch.zeros(4, 64)}), "UNSERVED_HEAD", "one linear"),
        (lambda b: b.config.update(task_type="QUESTION_ANS"), "UNSERVED_HEAD", "span"),
        (lambda b: b.config.update(alora_invocation_tokens=[1]), "LORA_VARIANT", "only generate"),
        (lambda b: b.config.update(auto_mapping={"base_model_class": "LlamaBiModel"}), "BIDIRECTIONAL", "both"),
        (lambda b: set_keys(b, "config.json", is_causal=False), "BIDIRECTIONAL", "both directions"),
        (lambda b: set_keys(b, "config.json", id2label={"0": "a"}), "HEAD_WIDTH", "names 1 labels"),
    ],
)
def test_a_bad_classifier_is_refused_with_its_cause_and_cannot_be_ignored(classifier, change, reason, cause):
    change(classifier)
    with pytest.raises(InvalidArgument, match=cause) as caught:
        classifier.pack(ignore=("config.json", "adapter_config.json"))
    assert caught.value.reason == reason


def test_a_classifier_without_a_task_type_still_needs_its_head(tmp_path, tiny_llama):
    get_peft_model(load_for("SEQ_CLS", tiny_llama), LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path / "a"
    )
    assert "would be random" in Bench(tmp_path, tiny_llama, tmp_path / "a").refusal("MISSING_HEAD")


def test_options_that_do_not_fit_the_adapter_are_refused(classifier, embedder, plain, sentence):
    assert "--pooling last or --pooling mean" in embedder.refusal("NO_POOLING")
    assert "a classifier" in classifier.refusal("BAD_OPTION", pooling="last")
    assert "a text generator" in plain.refusal("BAD_OPTION", class_names=("a",))
    assert "weighted_mean" in sentence.refusal("BAD_OPTION", pooling="last")
    assert "head has 3" in classifier.refusal("HEAD_WIDTH", class_names=("a", "b"))
    for names in (("a", "a", "b"), ("a", "b", "\x1b[2J"), ("a", "b", "")):
        classifier.refusal("BAD_LABEL", class_names=names)


def test_a_folder_of_an_older_sentence_transformers_gives_the_same_head(sentence):
    expected = head_of(sentence)
    modules = json.loads(sentence.extra_files["modules.json"])
    for module in modules:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
    flags = {
        "pooling_mode_mean_tokens": False,
        "pooling_mode_weightedmean_tokens": True,
        "word_embedding_dimension": 64,
    }
    sentence.extra_files |= {
        "modules.json": json.dumps(modules).encode("utf-16"),
        "1_Pooling/config.json": json.dumps(flags).encode(),
        "sentence_bert_config.json": b'{"max_seq_length": 1024, "do_lower_case": false}',
    }
    sentence.extra_files.pop("5_Normalize/config.json", None)
    assert head_of(sentence) == expected


def _list_modules(bench, change):
    modules = json.loads(bench.extra_files["modules.json"])
    bench.extra_files["modules.json"] = json.dumps(change(modules)).encode()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda b: set_keys(b, "1_Pooling/config.json", pooling_mode="cls"), "BIDIRECTIONAL"),
        (lambda b: set_keys(b, "1_Pooling/config.json", pooling_mode=["mean", "max"]), "UNSERVED_MODULE"),
        (lambda b: set_keys(b, "1_Pooling/config.json", embedding_dimension=96), "HEAD_WIDTH"),
        (lambda b: set_keys(b, "3_Dense/config.json", use_residual=True), "UNSERVED_MODULE"),
        (lambda b: set_keys(b, "3_Dense/config.json", activation_function="mine.Act"), "UNSERVED_MODULE"),
        (lambda b: set_keys(b, "3_Dense/config.json", module_input_name="token_embeddings"), "UNSERVED_MODULE"),
        (lambda b: set_keys(b, "sentence_bert_config.json", config_kwargs={"is_causal": False}), "BIDIRECTIONAL"),
        (lambda b: set_keys(b, "sentence_bert_config.json", do_lower_case=True), "NOT_APPLIED"),
        (lambda b: set_keys(b, "config_sentence_transformers.json", default_prompt_name="x"), "BAD_MODULE"),
        (lambda b: b.extra_files.pop("3_Dense/model.safetensors"), "MISSING_HEAD"),
        (lambda b: b.extra_files.pop("1_Pooling/config.json"), "MISSING_HEAD"),
        (lambda b: _list_modules(b, lambda m: [m[0], m[1], m[4]]), "HEAD_WIDTH"),
        (lambda b: _list_modules(b, lambda m: [m[0], m[1], m[5], m[3]]), "UNSERVED_MODULE"),
        (lambda b: _list_modules(b, lambda m: [m[0], m[3]]), "UNSERVED_MODULE"),
        (lambda b: _list_modules(b, lambda m: [m[0], m[1] | {"type": "custom.Pooling"}]), "UNSERVED_MODULE"),
        (lambda b: _list_modules(b, lambda m: [m[0], m[1] | {"path": "../1_Pooling"}]), "UNSERVED_MODULE"),
    ],
)
def test_a_module_that_is_not_served_is_refused(sentence, change, reason):
    change(sentence)
    assert sentence.refusal(reason)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.sampled_from(["", "mean", "\ud800", "a.b"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "type", "chat_template"]), inner),
    max_leaves=4,
)


def test_any_value_in_a_sentence_transformers_file_is_read_or_refused(sentence):
    originals = {
        name: data for name, data in sentence.extra_files.items() if "token" not in name and "jinja" not in name
    }
    extra = ["max_seq_length", "processing_kwargs", "config_kwargs", "truncate_dim", "model_type"]
    places = [
        (name, key)
        for name, data in originals.items()
        if name.endswith(".json")
        for key in (range(6) if name == "modules.json" else [*json.loads(data), *extra])
    ]

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(places), _JSON)
    def check(place, value):
        name, key = place
        content = json.loads(originals[name])
        content[key] = value
        sentence.extra_files = originals | {name: json.dumps(content).encode()}
        try:
            assert head_of(sentence).task == "embed"
        except InvalidArgument as error:
            assert error.problems

    check()


def round_trip(source, base, folder, **options):
    """Exports the adapter to `folder`, and checks that uploading that gives the same version."""

    def packed(source, name, **options):
        with open_source(source) as files:
            return pack(files, str(base), folder.with_suffix(name), PackOptions(**options)).digest

    first = packed(source, ".first", **options)
    write_folder(map_packed(folder.with_suffix(".first")), BaseModel.open(str(base)), folder)
    assert packed(folder, ".second") == first


@pytest.mark.parametrize("task", ["SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_an_export_gives_the_same_outputs_in_peft_and_the_same_digest(task, family, base_of, tmp_path):
    base = base_of(family)
    source = make_head_adapter(tmp_path / "source", base, task, target_modules=["q_proj", "down_proj"])
    options = {"pooling": "mean"} if task == "FEATURE_EXTRACTION" else {"class_names": (*"abc",), "multi_label": True}
    round_trip(source, base, tmp_path / "export", **options)
    np.testing.assert_allclose(
        HeadReference(base, tmp_path / "export")(IDS), HeadReference(base, source)(IDS), atol=1e-5
    )


def test_a_sentence_transformers_export_gives_the_same_digest(sentence_folder, tiny_llama, tmp_path):
    round_trip(sentence_folder, tiny_llama, tmp_path / "export")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [272]}]
)
def test_a_classifier_with_a_new_pad_token_needs_no_lm_head(tied, config, tmp_path):
    base = make_model(tmp_path / "base", tie_word_embeddings=tied)

    def resized():
        model = load_for("SEQ_CLS", base)
        model.resize_token_embeddings(273, mean_resizing=False)
        return model

    model = get_peft_model(resized(), LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"], **config)).eval()
    randomize(model)
    model.save_pretrained(tmp_path / "source")
    round_trip(tmp_path / "source", base, tmp_path / "export")
    assert all(entry.module != "lm_head" for entry in map_packed(tmp_path / "export.first").entries)
    ids = torch.tensor([[*IDS, 272]])
    exported = PeftModel.from_pretrained(resized(), tmp_path / "export").eval()
    torch.testing.assert_close(exported(input_ids=ids).logits, model(input_ids=ids).logits)


def test_an_exported_config_gives_transformers_the_labels(saved, tiny_llama, tmp_path):
    round_trip(saved["SEQ_CLS"], tiny_llama, tmp_path / "export", class_names=("a", "b", "c"))
    config = AutoConfig.from_pretrained(tmp_path / "export")
    model = AutoModelForSequenceClassification.from_pretrained(tiny_llama, config=config)
    assert PeftModel.from_pretrained(model, tmp_path / "export").config.id2label == {0: "a", 1: "b", 2: "c"}
