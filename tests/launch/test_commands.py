"""End-to-end tests of the three commands."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.mock_server import MockServer, sample_letter
from ucq_jax.storage.files import lock_directory

COVERAGE_HEADER = (
    "model,dataset,subject,method,alpha,questions,splits,emr_mean,emr_std,apss_mean,apss_std,"
    "emr_exact,apss_exact"
)
AUROC_HEADER = (
    "model,dataset,subject,questions,accuracy,auroc_logit,auroc_frequency,difference_low,"
    "difference_high"
)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_run_from_saved_evidence_reproduces_the_tables(
    launch, launch_interpreter, tiny_model, quiz, tmp_path
):
    output = launch("run", f"--models={tiny_model}", "--datasets=quiz.csv", "--out=a")
    assert "a/report.html" in output
    # Random weights assign little probability to the letters.
    assert "is on the answer letters" in " ".join(output.split())
    assert (tmp_path / "a/coverage.csv").read_text().startswith(COVERAGE_HEADER)
    assert (tmp_path / "a/auroc.csv").read_text().startswith(AUROC_HEADER)
    assert len(read_rows(tmp_path / "a/coverage.csv")) == 3 * 3 * 19
    stored = pq.read_table(tmp_path / "a/evidence/tiny__quiz.parquet").to_pydict()
    assert stored["answer"] == [question.answer for question in tiny.make_questions(60)]
    assert [(len(counts), sum(counts)) for counts in stored["counts"]] == [(3, 20), (4, 20)] * 30

    output = launch_interpreter(
        "run", "--evidence=a/evidence/tiny__quiz.parquet", "--out=b", PYTHONPROFILEIMPORTTIME="1"
    )
    imported_modules = {line.split("|")[-1].strip() for line in output.splitlines()}
    assert imported_modules & {"jax", "flax", "transformers", "openai", "orbax"} == {"jax"}
    for name in "coverage.csv", "auroc.csv":
        assert read_rows(tmp_path / "a" / name) == read_rows(tmp_path / "b" / name)


def test_flags_override_the_offline_preset(launch, tmp_path):
    launch("run", "--config=configs/offline.py", "--alphas=0.2", "--splits=7", "--methods=tight")
    rows = read_rows(tmp_path / "results/offline/coverage.csv")
    assert {(r["alpha"], r["splits"], r["method"]) for r in rows} == {("0.2", "7", "tight")}
    assert len(rows) == 2 * (1 + 4)


def test_failed_model_does_not_affect_other_models(launch, tiny_model, quiz, tmp_path):
    flags = "--config=table1", f"--models=./absent,{tiny_model}", "--datasets=quiz.csv"
    assert "absent" in launch("run", *flags, "--methods=logit", status=1)
    assert {row["model"] for row in read_rows(tmp_path / "results/table1/auroc.csv")} == {"tiny"}
    assert "absent" in (tmp_path / "results/table1/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Pass --models together with --datasets"),
        (["--split=3"], "Did you mean: splits"),
        (["--splits=many"], "--splits=many"),
        (["--splits=20000000"], "from 1 to 10,000,000"),
        (["--max_errors="], "--max_errors must have 1 to 1,000 values, not 0"),
        (["--samples=0"], "--samples must be"),
        (["--alphas=0.1,90"], "between 0 and 1, not 90"),
        (["--alphas=0.1,", "0.2"], "Separate multiple values with commas"),
        (["--columns=ctx"], "question=ctx"),
        (["--config=offline", "--shots=5"], "--shots=5 configures inference"),
        (["--methods=lac"], "one of aps, frequency"),
        (["--config=nothing.py"], "one of the presets: demo"),
        (["--evidence=absent.csv"], "absent.csv"),
        (["--models=x/y", "--datasets=absent.csv"], "absent.csv"),
        (["--models=no/such-model", "--datasets=quiz.csv"], "Check the name and the network"),
        (["--models=x/y", "--datasets=mmlu_pro"], "network"),
        (["--config=offline", "--subjects=nothing"], "nothing"),
        (["--config=offline", "--out=quiz.csv"], "is a file, but a"),
        (["--config=offline", "--out=quiz.csv/below"], "quiz.csv/below: Not a directory"),
    ],
)
def test_invalid_flags_print_a_one_line_error(launch, quiz, flags, message):
    [line] = launch("run", *flags, status=1).splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_locked_output_directory_is_rejected(launch, tmp_path):
    with lock_directory(tmp_path / "out"):
        assert "Another run" in launch("run", "--config=offline", "--out=out", status=1)


@pytest.mark.parametrize("command", ["run", "calibrate", "predict"])
def test_help_lists_the_flags_without_loading_jax(launch_interpreter, command):
    output = launch_interpreter(command, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "--evidence   Saved scores" in output
    assert "jax._src" not in output


def test_calibrate_and_predict_through_an_endpoint_detect_drift(launch, quiz, tmp_path):
    def reply_correctly(prompt, seed):
        return "ABC"[int(prompt.split("What is ")[1].split()[0]) % 3]

    tiny.write_questions(tmp_path / "new.csv", tiny.make_questions(40, start=100))
    predict = "predict", "--predictor=predictor.json", "--questions=new.csv"
    (tmp_path / "sets.jsonl.work").mkdir()
    (tmp_path / "sets.jsonl.work/mine.txt").touch()
    with MockServer(reply_correctly) as server:
        output = launch(
            "calibrate", f"--endpoint={server.url}", "--models=m", "--datasets=quiz.csv"
        )
        # The first 4 questions decide --constraint=auto, and are not asked again.
        assert "requests to make: 56" in output
        assert len(server.requests) == 60
        assert "rank 55 of 60" in output
        assert "Coverage: 1.000 (40 of 40; 95 % interval 0.912 to 1.000)" in launch(*predict)
        first_prediction = json.loads((tmp_path / "sets.jsonl").read_text().splitlines()[0])
        server.reply = lambda prompt, seed: "A"
        assert "drifted" in launch(*predict)
        server.reply = sample_letter
        assert "Drift alarm" in launch(*predict)
    assert [path.name for path in tmp_path.glob("*sets.jsonl?*/*")] == ["mine.txt"]
    expected = {
        "id": "1",
        "answer": "B",
        "set": ["B"],
        "entropy": 0,
        "abstain": False,
        "reason": None,
    }
    assert {name: first_prediction[name] for name in expected} == expected


def test_calibrate_then_predict_from_evidence(launch, tmp_path):
    counts = np.random.default_rng(0).multinomial(20, [0.7, 0.2, 0.1], 50)
    lines = "".join(f"{a},{b},{c},{'AAB'[a % 3]}\n" for a, b, c in counts)
    (tmp_path / "votes.csv").write_text("count_A,count_B,count_C,answer\n" + lines)
    (tmp_path / "new.jsonl").write_text('{"id": "x", "counts": [0, 0, 20]}\n')
    assert "rank 49 of 50" in launch("calibrate", "--evidence=votes.csv", "--delta=0.05")
    predict = "predict", "--predictor=predictor.json", "--evidence=new.jsonl"
    assert "Coverage" not in launch(*predict)
    assert json.loads((tmp_path / "sets.jsonl").read_text())["set"] == ["C"]
    assert "also an input" in launch(*predict, "--out=predictor.json", status=1)


def test_unencodable_characters_are_replaced_on_stdout(launch_interpreter, tmp_path):
    (tmp_path / "é.csv").write_text("count_A,count_B,answer\n" + "15,5,A\n8,12,A\n" * 20)
    output = launch_interpreter("run", "--evidence=é.csv", "--out=ö", PYTHONIOENCODING="ascii")
    assert "Report: ?/report.html" in output
    assert (tmp_path / "ö/report.html").exists()


def test_warning_of_an_endpoint_is_printed_once(launch, quiz):
    with MockServer(lambda prompt, seed: sample_letter(prompt, 0)) as server:
        flags = f"--endpoint={server.url}", "--models=m", "--datasets=quiz.csv"
        assert launch("calibrate", *flags).count("identical copies") == 1
