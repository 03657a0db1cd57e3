import openpyxl
import pytest

from ucq_jax.errors import InputError
from ucq_jax.readers.questions import read_questions
from ucq_jax.records import Question


def write_template(path, correct_answers):
    workbook = openpyxl.Workbook()
    option_headers = [f"Answer {i} - max 60 characters" for i in range(1, 5)]
    last_headers = ["Time limit (sec) - 5 or 10", "Correct answer(s) - choose at least one"]
    for row in (
        [None, "Quiz template"],
        [None, "Add questions, and at least two answers."],
        [None, "Question - max 95 characters", *option_headers, *last_headers],
        [1, "1 + 2?", 3, 1, None, None, 20, correct_answers],
        [2, None, None, None, None, None, 20],
    ):
        workbook.active.append(row)
    workbook.save(path)
    return path


def test_template_has_one_based_answers_and_unfilled_rows(tmp_path):
    path = write_template(tmp_path / "quiz.xlsx", 1)
    assert read_questions(path) == [Question("1 + 2?", ("3", "1"), 0)]
    with pytest.raises(InputError, match=r"row 4: several options are correct \(1, 2\)"):
        read_questions(write_template(path, "1, 2"))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Question,Option A,Option B,Correct,Explanation\nQ,x,y,B,Because", None),
        ("Question,A,B,Correct\nQ,x,y,B", {"answer": "Correct"}),
        ("Question,A,B,Answer,Correct\nQ,x,y,B,TRUE", None),
        ("Question,Answer 1,Answer 2,Answers\nQ,x,y,B", {"answer": "Answers"}),
        ("Question;Answer A;Answer B;Right answer\nQ;x;y;y", None),
        ("Question #,Question Text,Answer 1,Answer 2,Correct Answer(s)\n1,Q,x,y,2", None),
    ],
)
def test_reads_quiz_spreadsheets(write_file, text, columns):
    questions = read_questions(write_file("quiz.csv", text), columns=columns)
    assert questions == [Question("Q", ("x", "y"), 1)]
