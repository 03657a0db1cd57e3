"""`ucq predict` writes the input's rows and columns in the format that `--out` names."""

import json
import re

import openpyxl
import pandas as pd
import pytest

import ucq_jax
from tests.mock_server import MockServer
from tests.prediction.test_tables import LABELS, generate_label_reply, make_scores, make_tickets
from ucq_jax.prediction.batch import predict_file
from ucq_jax.settings import PredictionSettings
from ucq_jax.tables.read import read_table

NEW_CSV = "Export,,\nticket,body,note\n007,topic=1,=1+1\n008,,x\n009,topic=2,\n"


@pytest.fixture(scope="module")
def server():
    with MockServer(generate_label_reply) as mock_server:
        yield mock_server


@pytest.fixture(scope="module")
def predictor_path(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("predictor") / "predictor.json"
    ucq_jax.calibrate(
        pd.DataFrame(make_tickets(30)),
        endpoint=server.url,
        models="mock",
        labels=LABELS,
        columns={"question": "body", "answer": "team"},
        samples=2,
        out=path,
    )
    return path


@pytest.fixture
def predict(predictor_path, tmp_path):
    """Calls `predict_file`, and returns the output's path."""

    def predict_to_file(output_name, **settings):
        settings = {"predictor": predictor_path, "out": tmp_path / output_name} | settings
        predict_file(PredictionSettings(**settings))
        return settings["out"]

    return predict_to_file


def read_json_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl"])
def test_each_format_has_the_input_rows_and_columns(predict, write_file, caplog, suffix):
    table = read_table(predict(f"sets{suffix}", questions=write_file("new.csv", NEW_CSV)))
    assert " ".join(table.columns) == "id ticket body note answer set entropy abstain reason"
    assert table.get_texts(["id"]) == ["1", "2", "3"]
    assert table.get_texts(["ticket"]) == ["007", "008", "009"]
    assert table.get_texts(["note"])[0] == ("'=1+1" if suffix.endswith("sv") else "=1+1")
    assert table.get_texts(["answer"]) == ["card", "", "login"]
    assert table.get_lists(("set",)) == [["card"], LABELS, ["login"]]
    assert "empty" in table.get_texts(["reason"])[1]
    assert "Skipped 1 title row(s)" in caplog.text


def test_json_keeps_the_field_names_and_other_formats_keep_the_headers(predict, write_file):
    records = [{"id": 7, "body": "topic=1", "answer": "login", "price": 1.5}]
    questions = write_file("new.jsonl", records)
    assert read_json_lines(predict("sets.jsonl", questions=questions)) == [
        {"id": "7", "input_id": 7, "body": "topic=1", "input_answer": "login", "price": 1.5}
        | {"answer": "card", "set": ["card"], "entropy": 0, "abstain": False, "reason": None}
    ]
    header, row = openpyxl.load_workbook(predict("sets.xlsx", questions=questions)).active.values
    assert header[:5] == ("id", "body", "answer", "price", "predicted_answer")
    assert row[:8] == (7, "topic=1", "login", 1.5, "card", '["card"]', 0, False)


def test_cascade_fills_escalated_rows_from_fallback_evidence(predict, write_file, tmp_path):
    primary = make_scores(200, 0)
    answers = primary.pop("category")
    fallback = primary | {"logits": [[9 * (a == label) for label in LABELS] for a in answers]}
    evidence = [ucq_jax.make_evidence(LABELS, **columns) for columns in (primary, fallback)]
    cascade = ucq_jax.calibrate_cascade(*evidence, max_disagreement=0.1)
    cascade.save(path := tmp_path / "cascade.json")
    settings = {
        flag: write_file(f"{flag}.jsonl", pd.DataFrame(columns).to_dict("records"))
        for flag, columns in (("evidence", primary), ("fallback_evidence", fallback))
    }
    output = pd.read_parquet(predict("answers.parquet", predictor=path, **settings))
    expected = cascade.predict(evidence[0], fallback=evidence[1])
    assert 0 < output["escalated"].sum() < 200
    assert output[["text", "answer", "escalated"]].values.tolist() == [
        [text, p.answer, p.escalated] for text, p in zip(primary["text"], expected, strict=True)
    ]
    with pytest.raises(ucq_jax.InputError, match=r"no cascade\. Omit --fallback_evidence"):
        predict("sets.csv", **settings)


def test_row_without_scores_does_not_shift_row_numbers(predict, write_file, tmp_path):
    path = tmp_path / "scores.json"
    ucq_jax.calibrate(pd.DataFrame(make_scores(30, 0)), labels=LABELS, out=path)
    evidence = write_file("new.csv", "text,logits\na,\nb,[0 9 0]\n")
    lines = read_json_lines(predict("sets.jsonl", predictor=path, evidence=evidence))
    assert [(line["id"], line["answer"]) for line in lines] == [("1", None), ("2", "card")]


def test_single_column_keeps_its_row_numbers(predict, write_file):
    questions = write_file("new.csv", "body\ntopic=1\n\ntopic=0\n")
    lines = read_json_lines(predict("sets.jsonl", questions=questions))
    assert [(line["id"], line["answer"]) for line in lines] == [
        *(("1", "card"), ("2", None), ("3", "billing"))
    ]


@pytest.mark.parametrize(
    ("output_name", "message"), [("sets.xls", "unsupported"), ("sets.xlsx", "32,767 characters")]
)
def test_unusable_format_is_rejected_before_any_request(
    predict, write_file, server, output_name, message
):
    questions = write_file("new.csv", f"body,log\ntopic=1,{'x' * 40_000}\n")
    num_requests = len(server.requests)
    with pytest.raises(ucq_jax.InputError, match=message):
        predict(output_name, questions=questions)
    assert len(server.requests) == num_requests


def test_row_that_a_layout_skips_keeps_its_position(predict, write_file, tmp_path):
    questions = [ucq_jax.Question(f"{i} is", ["even", "odd"], i % 2) for i in range(20)]
    records = [{"input": "1 is\nOptions:\n(A) even\n(B) odd", "target": "(A)"}] * 3
    records[1] = {"input": "Free-form", "target": "7"}
    with MockServer(lambda prompt, seed: "AB"[bool(re.search("[13579] is", prompt))]) as server:
        path = tmp_path / "letters.json"
        ucq_jax.calibrate(questions, endpoint=server.url, models="mock", samples=2, out=path)
        output = predict("sets.jsonl", predictor=path, questions=write_file("bbh.jsonl", records))
    assert [(line["target"], line["answer"]) for line in read_json_lines(output)] == [
        *(("(A)", "B"), ("7", None), ("(A)", "B"))
    ]


def test_drift_test_of_a_cascade_has_the_same_row_limit(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr("ucq_jax.prediction.summary._MAX_DRIFT_ROWS", 30)
    scores = make_scores(80, 0)
    evidence, path = ucq_jax.make_evidence(LABELS, **scores), tmp_path / "cascade.json"
    ucq_jax.calibrate_cascade(evidence, evidence, out=path)
    new = write_file("new.jsonl", [{"logits": logits} for logits in scores["logits"]])
    settings = PredictionSettings(predictor=path, evidence=new, out=tmp_path / "out.jsonl")
    assert predict_file(settings) == [
        "Escalated: 0 of 80 questions. Calls to the fallback avoided: 100%.",
        "No drift was found in the entropies of 30 questions.",
    ]
