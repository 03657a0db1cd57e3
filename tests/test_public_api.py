"""Pins the documented names. Only appending an optional parameter or a field is compatible."""

import dataclasses
import importlib
import inspect
import operator
import re
import runpy
import sys
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import ucq_jax

SPLIT_OPTIONS = "calibration_fraction=0.5, mask=None"
READER_OPTIONS = "answer_format='auto', labelled=True, labels=(), columns=None"
SIGNATURES = {
    "aps": "probabilities, lots",
    "auroc": "uncertainty, wrong",
    "calibrate": "labelled=None, **flags",
    "compare": f"key, scores, other_scores, answers, alphas, {SPLIT_OPTIONS}",
    "entropy": "counts, mask=None",
    "expected": f"scores, answers, alphas, {SPLIT_OPTIONS}",
    "load_model": "name, *, dtype='float32'",
    "make_evidence": "labels=(), **columns",
    "p_values": "calibration_scores, scores, lots=None",
    "prediction_sets": "scores, threshold, mask=None",
    "raps": "probabilities, lots, penalty=0.01, free=1",
    "read_evidence": f"path, *, {READER_OPTIONS}",
    "read_questions": f"path, *, {READER_OPTIONS}, seed=0",
    "replay": f"key, scores, answers, alphas, split, {SPLIT_OPTIONS}",
    "resample": f"key, scores, answers, alphas, num_splits, {SPLIT_OPTIONS}, groups=None, "
    "num_groups=None",
    "resample_selection": "key, uncertainty, wrong, max_errors, num_splits, num_calibration, "
    "delta=0.05",
    "risk_coverage": "uncertainty, wrong",
    "run": "settings",
    "sample_counts": "key, logits, num_samples, temperature=1.0, top_p=1.0",
    "save_model": "model, directory",
    "simulate": "key, logits, answers, alphas, num_splits, num_samples=20, temperature=1.0, "
    f"method='frequency', {SPLIT_OPTIONS}, *, top_p=1.0, delta=None",
    "split_masks": "key, num_questions, num_calibration, num_splits",
    "threshold": "scores, alpha",
    "Question": "text, options=(), answer=None, id='', subject=''",
    "Predictor.predict": "self, new, timeout=None",
    "Predictor.apredict": "self, new, timeout=None",
    "Predictor.evaluate": "self, labelled",
    "Predictor.monitor": "self, seed=None",
    "Predictor.save": "self, path",
    "Predictor.load": "path, *, method=None, model=None, endpoint=None, api_key_env=None, "
    "concurrency=16",
}
COMMON_FLAGS = "evidence answer_format columns endpoint api_key_env concurrency store labels out"
INFERENCE_FLAGS = (
    "models datasets subjects limit shots prompt system rotations samples temperature top_p seed "
    "scoring template dtype logprobs max_tokens request by_subject by_class delta"
)
FLAGS = {
    "run": f"{COMMON_FLAGS} {INFERENCE_FLAGS} config alphas splits calibration_fraction methods "
    "figure_subjects distributed",
    "calibrate": f"{COMMON_FLAGS} {INFERENCE_FLAGS} config alpha method max_error",
    "predict": f"{COMMON_FLAGS} predictor questions model method",
}
PRESETS = "demo figure1 figure2 figure3 figure4 offline paper study table1"
# The fields of each table's rows, after `model` and `dataset`.
ROW_FIELDS = {
    "coverage": "subject method alpha questions splits emr_mean emr_std apss_mean apss_std "
    "emr_exact apss_exact empty_exact calibration_questions calibration_needed",
    "comparisons": "method other_model other_dataset other_method alpha questions difference low "
    "high",
    "auroc": "subject questions accuracy auroc_logit auroc_frequency difference_low "
    "difference_high reason",
    "tradeoff": "method alpha coverage set_size",
    "groups": "method alpha by group questions coverage set_size under_covered",
    "transfer": "method alpha calibrated_on tested_on coverage under_covered",
    "letters": "letter vote_share answer_share p_value beyond_chance",
    "rotations": "method alpha first_order_samples samples first_order_set_size set_size low high",
    "sample_sizes": "method alpha samples apss_mean apss_std auroc_mean auroc_std questions enough",
    "risk": "entropy answered error beyond_chance",
    "surprises": "method id subject answer modal_answer p_value question",
}
OVERVIEW_FIELDS = (
    "model dataset origin questions tuning_questions mean_options never_sampled full_below_alpha "
    "invalid_replies short_questions voteless_questions duplicates letter_mass notes best_method "
    "skipped_methods unasked_questions first_problem small_groups"
)


def assert_compatible(function, parameters):
    """Asserts that each call that is valid for `parameters` means the same for `function`."""
    expected = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    actual = dict(inspect.signature(function).parameters)
    positional = [n for n, p in expected.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(actual)[: len(positional)] == positional
    for name, parameter in expected.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            assert any(p.kind is p.VAR_KEYWORD for p in actual.values())
            continue
        current = actual.pop(name)
        assert current.kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD), name
        assert parameter.default in (parameter.empty, current.default), name
    for name, added in actual.items():
        assert added.kind is added.VAR_KEYWORD or added.default is not added.empty, name


def assert_starts_with(fields, expected):
    assert list(fields)[: len(expected.split())] == expected.split()


def assert_has_attributes(instance, names):
    assert [name for name in names.split() if not hasattr(instance, name)] == []


def get_field_names(dataclass):
    return [field.name for field in dataclasses.fields(dataclass)]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert_compatible(operator.attrgetter(name)(ucq_jax), SIGNATURES[name])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, renamed=1: None,
        lambda a: None,
        lambda b=1, a=1: None,
        lambda a, b=2: None,
        lambda a, *, b=1: None,
        lambda a, b=1, *, required: None,
    ],
)
def test_signature_check_rejects_incompatible_changes(function):
    assert_compatible(lambda a, b=1, appended=None: None, "a, b=1")
    with pytest.raises(AssertionError):
        assert_compatible(function, "a, b=1")


def test_exported_names():
    names = {name.partition(".")[0] for name in SIGNATURES}
    assert names | {"EndpointError", "InputError", "Settings"} <= set(ucq_jax.__all__)
    assert issubclass(ucq_jax.EndpointError, ucq_jax.InputError)
    assert issubclass(ucq_jax.InputError, ValueError)
    assert inspect.iscoroutinefunction(ucq_jax.Predictor.apredict)


def test_fields_of_array_results():
    key, scores, answers = jax.random.key(0), np.arange(24.0).reshape(8, 3), np.arange(8) % 3
    arguments = scores, answers, [0.5]
    resampled = "miscoverage set_size threshold"
    for result, fields in [
        (ucq_jax.resample(key, *arguments, 2), resampled),
        (
            ucq_jax.resample(key, *arguments, 2, groups=answers),
            f"{resampled} group_miscoverage group_set_size",
        ),
        (ucq_jax.expected(*arguments), "miscoverage set_size"),
        (ucq_jax.replay(key, *arguments, 0), "calibration sets threshold"),
        (ucq_jax.compare(key, -scores, *arguments), "difference low high"),
        (ucq_jax.risk_coverage(scores[:, 0], answers == 0), "cutoff answered error"),
    ]:
        assert_starts_with(result._fields, fields)


def test_fields_of_predictor_results():
    evidence = ucq_jax.make_evidence(counts=[[3, 1]] * 10, answer=["A"] * 10)
    assert_has_attributes(
        evidence, "counts logits mask samples subjects texts options order_counts order_logits"
    )
    predictor = ucq_jax.calibrate(evidence)
    prediction = predictor.predict(evidence)[0]
    assert_starts_with(get_field_names(prediction), "id answer set entropy abstain reason")
    assert_has_attributes(
        predictor.evaluate(evidence),
        "coverage coverage_low coverage_high below_target set_size answered errors",
    )
    assert_has_attributes(predictor.monitor(), "alarm verdict")
    assert_compatible(predictor.monitor().update, "predictions")


def test_fields_of_run_results():
    tables = typing.get_type_hints(inspect.signature(ucq_jax.run).return_annotation)
    assert {"p_values", "failures"} <= tables.keys()
    row_fields = {name: tables[name].__args__[0]._fields for name in (*ROW_FIELDS, "overview")}
    for name, fields in ROW_FIELDS.items():
        assert_starts_with(row_fields[name], f"model dataset {fields}")
    overview = OVERVIEW_FIELDS.split()
    assert [name for name in row_fields["overview"] if name in overview] == overview


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    runpy.run_module(f"launch.{command}", run_name="__main__")
    flags = re.findall(r"--(\w+)", capsys.readouterr().out)
    assert set(FLAGS[command].split()) <= set(flags)


def test_settings_has_a_field_for_each_flag():
    assert set(FLAGS["run"].split()) - {"config"} <= set(get_field_names(ucq_jax.Settings))


@pytest.mark.parametrize("name", PRESETS.split())
def test_presets(name):
    config = runpy.run_path(str(Path(__file__).parents[1] / "configs" / f"{name}.py"))
    assert isinstance(config["get_config"](), ucq_jax.Settings)


@pytest.mark.parametrize(
    ("module", "attribute", "fields"),
    [
        ("model.config", "DecoderConfig", "width norm_offset embedding_scale"),
        ("records.method", "Method", "name description score tie_breaks fit"),
    ],
)
def test_fields_of_extension_types(module, attribute, fields):
    dataclass = getattr(importlib.import_module(f"ucq_jax.{module}"), attribute)
    assert set(fields.split()) <= set(get_field_names(dataclass))


def test_documented_submodule_imports():
    from ucq_jax.model.config import Family
    from ucq_jax.model.families import FAMILIES, llama
    from ucq_jax.model.families.common import read_shape
    from ucq_jax.paper import STUDY
    from ucq_jax.prompting.replies import parse_label, parse_reply

    # The manual passes these functions' arguments by position only.
    inspect.signature(read_shape).bind({}, llama.TENSORS)
    assert isinstance(FAMILIES["llama"], type(Family(("GemmaForCausalLM",), read_shape)))
    assert isinstance(STUDY, ucq_jax.Settings)
    assert parse_reply("The answer is (B).", ("x", "y")) == 1
    assert parse_label("Label: Card arrival", ("card_arrival", "card_linking")) == 0
