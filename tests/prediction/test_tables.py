"""`calibrate` and `predict_table` on pandas, Polars and Arrow tables."""

import datetime

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ucq_jax
from tests.mock_server import MockServer

LABELS = ["billing", "card", "login"]
FIELDS = ["answer", "set", "entropy", "abstain", "reason"]
LIBRARIES = pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])


def make_scores(num_rows, seed):
    """Returns the columns of an evidence table, whose correct option has a higher logit."""
    rng = np.random.default_rng(seed)
    answers = rng.integers(3, size=num_rows)
    logits = rng.normal(size=(num_rows, 3)) + 1.5 * np.eye(3)[answers]
    return {
        "text": [f"message {seed} {row}" for row in range(num_rows)],
        "logits": logits.tolist(),
        "category": [LABELS[answer] for answer in answers],
    }


def make_tickets(num_rows):
    """Returns the columns of a ticket export. `generate_label_reply` is correct on all of them."""
    return {
        "title": [f"Ticket {row}" for row in range(num_rows)],
        "body": [f"topic={row % 3}" for row in range(num_rows)],
        "team": [LABELS[row % 3] for row in range(num_rows)],
    }


def generate_label_reply(prompt, seed):
    return LABELS[int(prompt.rpartition("topic=")[2][0])]


def get_rows(frame):
    """Returns the rows of `frame` as dicts, with None for pandas' NaN."""
    rows = nw.from_native(frame).rows(named=True)
    return [
        {name: None if str(cell) == "nan" else cell for name, cell in row.items()} for row in rows
    ]


@pytest.fixture(scope="module")
def predictor():
    return ucq_jax.calibrate(ucq_jax.make_evidence(LABELS, **make_scores(100, 0)))


@LIBRARIES
def test_table_of_scores_matches_make_evidence(make_frame, predictor):
    table_predictor = ucq_jax.calibrate(make_frame(make_scores(100, 0)), labels=LABELS)
    assert table_predictor.state.thresholds == predictor.state.thresholds
    new_columns = make_scores(20, 1) | {
        "day": [datetime.date(2026, 1, 2)] * 20,
        "code": ["007"] * 20,
    }
    frame = make_frame(new_columns)
    result = table_predictor.predict_table(frame)
    assert type(result) is type(frame)
    input_schema, schema = nw.from_native(frame).schema, nw.from_native(result).schema
    assert schema.names() == [*new_columns, *FIELDS]
    assert input_schema.items() <= schema.items()
    predictions = predictor.predict(ucq_jax.make_evidence(LABELS, **make_scores(20, 1)))
    assert {len(prediction.set) for prediction in predictions} >= {1, 2}
    assert get_rows(result) == [
        row | {name: getattr(prediction, name) for name in FIELDS}
        for row, prediction in zip(get_rows(frame), predictions, strict=True)
    ]


@LIBRARIES
def test_empty_table_gets_empty_columns(make_frame, predictor):
    result = nw.from_native(predictor.predict_table(make_frame(make_scores(2, 1))[:0]))
    assert (len(result), result.columns[3:]) == (0, FIELDS)


@LIBRARIES
def test_row_without_scores_abstains(make_frame, predictor):
    scores = make_scores(3, 1)
    expected = get_rows(predictor.predict_table(make_frame(scores)))
    scores["logits"][1] = None
    first, missing, last = get_rows(predictor.predict_table(make_frame(scores)))
    assert [first, last] == expected[::2]
    assert (missing["answer"], missing["set"], missing["abstain"]) == (None, LABELS, True)
    assert "no scores" in missing["reason"]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"logits": [np.array([0, 0, 9.0]), np.full(3, np.nan)], "x": 1, "y": 2}),
        pl.DataFrame({"logits": np.array([[0, 0, 9.0], [np.nan] * 3])}),
        pa.table({"logits": [[0, 0, 9.0], []], "text": pa.array(["a", "b"], pa.string_view())}),
    ],
)
def test_array_and_view_types_are_read(frame, predictor):
    assert [row["answer"] for row in get_rows(predictor.predict_table(frame))] == ["login", None]


def test_invalid_scores_are_rejected_with_their_row(predictor):
    frame = pd.DataFrame({"logits": [None, [1, 2, 3], [1, "x", 3]]})
    with pytest.raises(ucq_jax.InputError, match="the table, row 3"):
        predictor.predict_table(frame)


def test_clashing_names_keep_the_input_columns(predictor, caplog):
    extra_columns = {"Answer": ["Refunded."], "reason": ["late"], "predicted_reason": [1]}
    frame = pd.DataFrame(make_scores(1, 1) | extra_columns, index=["T1"])
    result = predictor.predict_table(frame)
    pd.testing.assert_frame_equal(result[frame.columns], frame)
    assert list(result.columns[6:]) == [
        *("predicted_answer", "set", "entropy", "abstain", "predicted_predicted_reason")
    ]
    assert "answers were ignored" in caplog.text


def test_each_reply_row_gets_the_prediction_of_its_question():
    replies = {"id": [row // 2 for row in range(60)], "response": "A", "answer": "A"}
    predictor = ucq_jax.calibrate(pd.DataFrame(replies | {"num_options": 2}))
    new = {"id": [7, 8, 7, 8], "response": list("BABA"), "num_options": [2] * 4}
    assert predictor.predict_table(pl.DataFrame(new))["answer"].to_list() == list("BABA")


def test_table_of_questions_is_read_as_in_calibration():
    columns = {"question": "title+body", "answer": "team"}
    with MockServer(generate_label_reply) as server:
        predictor = ucq_jax.calibrate(
            pd.DataFrame(make_tickets(30)),
            endpoint=server.url,
            models="mock",
            labels=LABELS,
            columns=columns,
            samples=2,
        )
        new = pl.DataFrame({"title": ["Help", None, "Hi"], "body": ["topic=2", " ", "topic=0"]})
        result = predictor.predict_table(new)
        assert "Help\\n\\ntopic=2" in str([request.body for request in server.requests])
        assert result["answer"].to_list() == ["login", None, "billing"]
        assert result["abstain"].to_list() == [False, True, False]
        assert "empty" in result["reason"][1]
        renamed = pa.table({"message": ["topic=1"]})
        with pytest.raises(ucq_jax.InputError, match=r"calibrated with --columns=question=title\+"):
            predictor.predict_table(renamed)
        result = predictor.predict_table(renamed, columns={"question": "message"})
        assert result["answer"].to_pylist() == ["card"]


def test_table_of_questions_requires_a_model():
    with pytest.raises(ucq_jax.InputError, match=r"no scores or replies.*models="):
        ucq_jax.calibrate(pd.DataFrame(make_tickets(3)), labels=LABELS)


def test_rows_are_not_hashed_again_without_a_tie_at_the_threshold(predictor, monkeypatch):
    frame = pa.table(make_scores(20, 1))
    expected = predictor.predict_table(frame)
    monkeypatch.delattr("ucq_jax.prediction.duplicates.compute_fingerprints")
    assert predictor.predict_table(frame) == expected


def test_cascade_takes_the_arguments_of_a_predictor():
    tickets, progress_calls = pa.table(make_tickets(4)), []
    with MockServer(generate_label_reply) as server:
        options = {"endpoint": server.url, "labels": LABELS, "columns": {"question": "body"}}
        cascade = ucq_jax.calibrate_cascade(tickets, "large", models="small", samples=2, **options)
        result = cascade.predict_table(
            tickets, 60, progress=lambda *arguments: progress_calls.append(arguments)
        )
    assert result["answer"].to_pylist() == tickets["team"].to_pylist()
    assert progress_calls
