import dataclasses
import json
import shutil

import numpy as np
import pytest

import ucq_jax
from tests import tiny
from tests.mock_server import MockServer
from ucq_jax import InputError, Predictor, make_evidence
from ucq_jax.methods import BUILTIN_METHOD_NAMES

VOTES = {"counts": [[20 - i % 9, i % 9, 0, 0] for i in range(60)], "answer": [0, 0, 0, 1] * 15}


def make_short_questions(num_questions, start=0):
    """Returns questions of similar lengths, which need few compiled shapes."""
    questions = tiny.make_questions(num_questions, start)
    return [dataclasses.replace(q, text=q.text.replace(" Think.", "")) for q in questions]


@pytest.fixture(scope="module")
def predictor_path(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "predictor.json"
    options = {"shots": 1, "samples": 30, "temperature": 2, "alpha": 0.3}
    ucq_jax.calibrate(make_short_questions(20), models=tiny_model, out=path, **options)
    return path


@pytest.mark.parametrize("method", BUILTIN_METHOD_NAMES)
def test_save_and_load_round_trip(tmp_path, method):
    rng = np.random.default_rng(0)
    evidence = make_evidence(
        logits=rng.normal(size=(60, 4)), answer=[0, 1] * 30, question=range(60)
    )
    original = ucq_jax.calibrate(evidence, method=method, out=tmp_path / "p.json")
    loaded = Predictor.load(tmp_path / "p.json")
    assert loaded.state == original.state
    assert loaded.predict(evidence) == original.predict(evidence)


def test_single_question_matches_batch_without_recompiling(predictor_path, compile_events):
    predictor = Predictor.load(predictor_path)
    inputs = [dataclasses.replace(q, id=q.text) for q in make_short_questions(12, start=100)]
    unbatched = [predictor.predict([question])[0] for question in inputs]
    compile_events.clear()  # Every batch length has now been compiled.
    predictor.predict(make_short_questions(1, start=205))
    assert not compile_events
    assert unbatched == predictor.predict(inputs)


def test_collect_evidence_uses_calibration_config(predictor_path):
    predictor = Predictor.load(predictor_path)
    evidence = predictor.collect_evidence(make_short_questions(3, start=100))
    assert evidence.counts.sum(1).tolist() == [30] * 3
    assert evidence.inference_config == predictor.state.inference_config
    assert evidence.inference_config.examples


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 1.0}, "temperature=1.0"),
        ({"samples": 20}, "samples=20"),
        ({"prompt": "{question} {options}"}, "prompt"),
        ({"revision": "other"}, "model"),
        ({"examples": tiny.make_questions(1, start=500)}, "few-shot examples"),
        ({"source": "endpoint"}, "source"),
    ],
)
def test_mismatched_inference_config_is_rejected(predictor_path, change, message):
    predictor = Predictor.load(predictor_path)
    evidence = predictor.collect_evidence(make_short_questions(3, start=100))
    assert len(predictor.predict(evidence)) == 3
    mismatched = dataclasses.replace(
        evidence, inference_config=dataclasses.replace(evidence.inference_config, **change)
    )
    with pytest.raises(InputError, match=f"does not apply.*{message}"):
        predictor.predict(mismatched)


def test_moved_model_is_accepted_and_modified_model_is_rejected(
    predictor_path, tiny_model, tmp_path
):
    inputs, moved = make_short_questions(2), shutil.copytree(tiny_model, tmp_path / "moved")
    assert Predictor.load(predictor_path, model=str(moved)).predict(inputs) == Predictor.load(
        predictor_path
    ).predict(inputs)
    tiny.write_model(moved, seed=1)
    with pytest.raises(InputError, match="not the model that was calibrated"):
        Predictor.load(predictor_path, model=str(moved)).predict(inputs)


@pytest.mark.parametrize("counts", [[10, 0, 0, 0], [40, 0, 0, 0]])
def test_mismatched_sample_count_is_rejected(counts):
    with pytest.raises(InputError, match=f"row 1 has {counts[0]} samples"):
        ucq_jax.calibrate(make_evidence(**VOTES)).predict(make_evidence(counts=[counts]))


def test_row_without_valid_votes_abstains():
    inputs = make_evidence(counts=[[20, 0, 0, 0], [0, 0, 0, 0]])
    for options in {}, {"max_error": 0.9}:
        _, prediction = ucq_jax.calibrate(make_evidence(**VOTES), **options).predict(inputs)
        assert (prediction.answer, prediction.set, prediction.abstain) == (None, list("ABCD"), True)
        assert prediction.entropy == pytest.approx(np.log(4))


def test_unseen_or_small_subject_gets_full_set_with_reason():
    calibration = make_evidence(**VOTES, subject=["small"] * 8 + ["Big one"] * 52)
    inputs = make_evidence(counts=[[20, 0, 0, 0]] * 3, subject=["big_one", "small", "new"])
    big, small, unseen = ucq_jax.calibrate(calibration, by_subject=True, alpha=0.11).predict(inputs)
    assert len(big.set) < 4
    assert small.set == unseen.set == list("ABCD")
    assert "8 of the 9 questions" in small.reason
    assert "no question with the subject 'new'" in unseen.reason


def test_all_rows_abstain_if_no_cutoff_passes():
    predictor = ucq_jax.calibrate(make_evidence(**VOTES), max_error=0.01)
    assert "Every question will be an abstention" in predictor.state.notes[-1]
    assert all(p.abstain for p in predictor.predict(make_evidence(**VOTES)))


def test_api_key_is_sent_only_to_explicit_endpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret-one")
    monkeypatch.setenv("OPENAI_API_KEY", "secret-two")
    path, inputs = tmp_path / "p.json", tiny.make_questions(1, start=50)
    with MockServer() as server:
        connection_options = {"endpoint": server.url, "api_key_env": "MY_KEY"}
        ucq_jax.calibrate(tiny.make_questions(20), models="m", out=path, **connection_options)
        for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
            assert b"secret" not in file.read_bytes()
        Predictor.load(path).predict(inputs)
        assert "secret" not in str(server.requests[-1].headers)
        with pytest.raises(InputError, match="requires --endpoint"):
            Predictor.load(path, api_key_env="MY_KEY")
        Predictor.load(path, **connection_options).predict(inputs)
        assert server.requests[-1].headers["authorization"] == "Bearer secret-one"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-40], "truncated"),
        (lambda text: "[]", "not a predictor"),
        (lambda text: text.replace('"format_version": 3', '"format_version": 4'), "Upgrade"),
        (lambda text: text.replace('"alpha": 0.3', '"alpha": 0.01'), "inconsistent with its alpha"),
        (lambda text: text.replace('"delta": null', '"delta": 0.1'), "inconsistent with its alpha"),
        (lambda text: text.replace('"seed": 0', '"seed": null'), "corrupt: --seed must be"),
        (lambda text: text.replace('"shots": 1', '"shots": 0'), "has been edited"),
        (lambda text: text.replace('"logit"', '"other"'), "corrupt"),
        (lambda text: text.replace('"samples": 30', '"samples": 1000000000'), "samples must be"),
        (lambda text: json.dumps(json.loads(text) | {"api_key_env": "HOME"}), "corrupt"),
    ],
)
def test_corrupt_or_newer_file_is_rejected(predictor_path, tmp_path, edit, message):
    (tmp_path / "p.json").write_text(edit(predictor_path.read_text()))
    with pytest.raises(InputError, match=message):
        Predictor.load(tmp_path / "p.json")


def test_logits_are_rejected_after_calibration_on_votes():
    with pytest.raises(InputError, match="only logits"):
        ucq_jax.calibrate(make_evidence(**VOTES)).predict(make_evidence(logits=[[1, 0, 0, 0]]))


@pytest.mark.parametrize("method", ["aps", "raps"])
def test_aps_rejects_mixed_frequencies_and_probabilities(method):
    evidence = make_evidence(counts=[[20, 0, 0, 0]], logits=[[3, 0, 0, 0]])
    with pytest.raises(InputError, match="requires logits in both"):
        ucq_jax.calibrate(make_evidence(**VOTES), method=method).predict(evidence)


def test_max_error_defaults_to_delta_of_5_percent():
    # The p-value of 20 correct answers is 0.85 ** 20 = 0.039, and that of 18 is 0.054.
    def is_answered(num_questions):
        calibration = make_evidence(counts=[[20, 0]] * num_questions, answer=[0] * num_questions)
        return not ucq_jax.calibrate(calibration, max_error=0.15).predict(calibration)[0].abstain

    assert (is_answered(18), is_answered(20)) == (False, True)


def test_entropy_cutoff_is_inclusive():
    calibration = make_evidence(counts=[[19, 1]] * 100, answer=[0] * 100)
    inputs = make_evidence(counts=[[19, 1], [18, 2]])
    predictions = ucq_jax.calibrate(calibration, max_error=0.1).predict(inputs)
    assert [p.abstain for p in predictions] == [False, True]
