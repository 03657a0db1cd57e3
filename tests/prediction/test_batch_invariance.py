"""A question's set depends only on the predictor and that question."""

import functools
import shutil

import crepes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ucq_jax
from tests import tiny
from tests.mock_server import MockServer
from tests.reference import sample_calibrated_logits
from ucq_jax import InputError, Predictor, Question, make_evidence
from ucq_jax.storage.evidence import write_evidence

NUM_CALIBRATION, NUM_TEST = 2000, 240
SUBJECT_VARIANTS = "World History", "world_history", "WORLD HISTORY."


@functools.cache
def sample_population(column):
    """Returns nearly unanimous rows with an error rate of 0.2, so that tie-breaks decide sets."""
    rng = np.random.default_rng(0)
    probabilities = rng.permuted(
        np.tile([0.985, 0.01, 0.004, 0.001], (NUM_CALIBRATION + NUM_TEST, 1)), axis=1
    )
    answers = np.where(
        rng.random(len(probabilities)) < 0.8, probabilities.argmax(1), probabilities.argmin(1)
    )
    counts = rng.multinomial(
        20, np.column_stack([0.99 * probabilities, np.full(len(probabilities), 0.01)])
    )
    cells = {
        "counts": counts[:, :4].tolist(),
        "samples": [np.repeat(list("ABCD?"), row).tolist() for row in counts],
        "logits": np.where(probabilities < 0.01, -np.inf, np.log(probabilities)).tolist(),
    }
    return cells[column], answers


@functools.cache
def build_predictor(column, method):
    cells, answers = sample_population(column)
    columns = {
        column: cells[:NUM_CALIBRATION],
        "answer": answers[:NUM_CALIBRATION],
        "subject": SUBJECT_VARIANTS[:1] * NUM_CALIBRATION,
    }
    return ucq_jax.calibrate(make_evidence(**columns), method=method)


def predict_in_batches(column, method, batches, id_template=None, with_text=False, max_length=20):
    """Returns the set of each test row, from one `predict` call per batch."""
    cells, sets = sample_population(column)[0][NUM_CALIBRATION:], {}
    for rows in batches:
        columns = {column: [cells[row][:max_length] for row in rows]}
        columns["subject"] = [SUBJECT_VARIANTS[(row + len(rows)) % 3] for row in rows]
        if with_text:
            columns["question"] = [f"Question {row}?" for row in rows]
        if id_template:
            columns["id"] = [
                id_template.format(row=row, index=index) for index, row in enumerate(rows)
            ]
        predictions = build_predictor(column, method).predict(make_evidence(**columns))
        sets |= {row: prediction.set for row, prediction in zip(rows, predictions, strict=True)}
    return [sets[row] for row in range(NUM_TEST)]


@st.composite
def draw_batches(draw):
    order = np.random.default_rng(draw(st.integers(0, 99))).permutation(NUM_TEST)
    return [
        rows.tolist() for rows in np.array_split(order, draw(st.sampled_from([1, 7, NUM_TEST])))
    ]


COLUMNS = st.sampled_from(["counts", "samples", "logits"])
METHODS = st.sampled_from(["tight", "frequency", "aps"])


@settings(max_examples=25)
@given(
    COLUMNS, METHODS, draw_batches(), st.sampled_from([None, "1", "{index}", "q{row}"]), st.data()
)
def test_coverage_is_valid_or_input_is_rejected(column, method, batches, id_template, data):
    max_length = data.draw(st.sampled_from([20, 20, 5]))
    try:
        sets = predict_in_batches(
            column, method, batches, id_template, data.draw(st.booleans()), max_length
        )
    except InputError:
        assert (column, max_length) == ("samples", 5)
        return
    answers = sample_population(column)[1][NUM_CALIBRATION:]
    covered = [
        "ABCD"[answer] in prediction_set
        for answer, prediction_set in zip(answers, sets, strict=True)
    ]
    assert np.mean(covered) > 0.9 - 4 * np.sqrt(0.09 / NUM_TEST + 0.09 / NUM_CALIBRATION)


@settings(max_examples=15)
@given(COLUMNS, METHODS, draw_batches(), st.sampled_from([None, "1", "q{row}"]))
def test_sets_with_text_are_batch_invariant(column, method, batches, id_template):
    expected = predict_in_batches(column, method, [range(NUM_TEST)], id_template, with_text=True)
    assert predict_in_batches(column, method, batches, id_template, with_text=True) == expected


def test_duplicates_get_identical_sets():
    predictor = build_predictor("counts", "tight")
    for text in "abcdefgh":
        duplicates = make_evidence(question=[text] * 9, counts=[[20, 0, 0, 0]] * 9)
        assert len({tuple(prediction.set) for prediction in predictor.predict(duplicates)}) == 1
    with MockServer() as server:
        served = ucq_jax.calibrate(tiny.make_questions(20), endpoint=server.url, models="m")
        server.requests.clear()
        first, second = served.predict([Question("Twin?", ["x", "y", "z", "w"])] * 2)
    assert (first.entropy, first.set, len(server.requests)) == (second.entropy, second.set, 1)


@pytest.mark.parametrize("extra", [[], ["A"]])
def test_row_with_too_few_replies_is_rejected_by_id(extra):
    replies, answers = sample_population("samples")
    calibration = make_evidence(samples=[replies[0] + extra, *replies[1:300]], answer=answers[:300])
    predictor = ucq_jax.calibrate(calibration)
    assert len(predictor.predict(make_evidence(samples=replies[300:400]))) == 100
    with pytest.raises(InputError, match=r"row 2 \(id b\) has 5 samples"):
        predictor.predict(make_evidence(samples=[replies[0], replies[1][:5]], id=["a", "b"]))


def test_small_vote_deficit_gives_full_set():
    calibration = make_evidence(counts=[[20, 0, 0]] * 50, answer=[0] * 50)
    [prediction] = ucq_jax.calibrate(calibration).predict(make_evidence(counts=[[18, 0, 0]]))
    assert prediction.set == list("ABC")
    assert "fewer than the 20 votes" in prediction.reason


def test_outlier_vote_deficit_does_not_reject_batch():
    counts = [[20, 0, 0]] * 199 + [[6, 0, 0]]
    calibration = make_evidence(counts=counts, answer=[0] * 200)
    predictor = ucq_jax.calibrate(calibration)
    assert [p.set for p in predictor.predict(calibration)] == [["A"]] * 199 + [list("ABC")]
    with pytest.raises(InputError, match="row 2 has 6 samples"):
        predictor.predict(make_evidence(counts=counts[-2:]))


def test_num_options_inferred_round_trips(tmp_path):
    five_option_predictor = ucq_jax.calibrate(
        make_evidence(counts=[[2, 0, 0, 0, 0]] * 20, answer=[0] * 20)
    )
    write_evidence(tmp_path / "e.parquet", make_evidence(samples=[["A", "B"]]))
    with pytest.raises(InputError, match="num_options"):
        five_option_predictor.predict(ucq_jax.read_evidence(tmp_path / "e.parquet", labelled=False))


def test_subject_names_are_unified_for_in_memory_questions():
    spellings = ["Anatomy"] * 59 + ["anatomy"]
    calibration = [
        Question(f"{i}?", ["x", "y"], 0, subject=name) for i, name in enumerate(spellings)
    ]
    with MockServer(lambda *_: "A") as server:
        predictor = ucq_jax.calibrate(calibration, endpoint=server.url, models="m", by_subject=True)
        [prediction] = predictor.predict([Question("New?", ["x", "y"], subject="anatomy")])
    assert prediction.set == ["A"]


def test_renamed_model_directory_uses_calibrated_chat_format(tiny_model, tmp_path):
    vicuna = shutil.copytree(tiny_model, tmp_path / "vicuna-7b")
    (vicuna / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    options = {"scoring": "text", "out": tmp_path / "p.json"}
    inputs = tiny.make_questions(2)
    predictor = ucq_jax.calibrate(inputs, models=vicuna, **options)
    before, renamed = predictor.collect_evidence(inputs), str(vicuna.rename(tmp_path / "other"))
    after = Predictor.load(tmp_path / "p.json", model=renamed).collect_evidence(inputs)
    np.testing.assert_allclose(after.logits, before.logits, atol=1e-4)
    evidence_without_template = ucq_jax.calibrate(
        inputs, models=renamed, scoring="text"
    ).collect_evidence(inputs)
    with pytest.raises(InputError, match="generated with chat_format"):
        predictor.predict(evidence_without_template)


@pytest.mark.parametrize("by_subject", [False, True])
def test_by_class_matches_crepes(by_subject):
    logits, answers = sample_calibrated_logits(np.random.default_rng(0), 500)
    subjects = np.arange(500) % 2 * by_subject
    evidence = make_evidence(logits=logits, answer=answers, subject=subjects, question=range(500))
    predictor = ucq_jax.calibrate(
        evidence.take_rows(np.arange(400)),
        method="logit",
        by_class=True,
        by_subject=by_subject,
        alpha=0.13,
    )
    predictions = predictor.predict(evidence.take_rows(np.arange(400, 500)))
    scores = np.log(np.exp(logits).sum(1, keepdims=True)) - logits
    reference = crepes.ConformalClassifier().fit(
        scores[np.arange(400), answers[:400]], bins=(4 * subjects + answers)[:400]
    )
    for option, letter in enumerate("ABCD"):
        p = reference.predict_p(scores[400:], bins=4 * subjects[400:] + option, smoothing=False)
        for prediction, is_member in zip(predictions, p[:, option] > 0.13, strict=True):
            assert (letter in prediction.set) == (is_member or letter == prediction.answer)


def test_inapplicable_settings_are_rejected():
    calibration = make_evidence(counts=[[20, 0]] * 20, answer=[0] * 20)
    with pytest.raises(InputError, match="--shots=5 configures inference"):
        ucq_jax.calibrate(calibration, shots=5)
    with MockServer() as server, pytest.raises(InputError, match="needs logits"):
        ucq_jax.calibrate(tiny.make_questions(9), endpoint=server.url, models="m", method="logit")
    assert not server.requests
