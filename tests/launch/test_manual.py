"""Runs the manual's commands and snippets, with a tiny model and a mock server."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import ucq_jax
from tests import tiny
from tests.mock_server import MockServer, sample_letter
from ucq_jax import settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted(ROOT.glob("docs/*.md"))]
# All of a page's commands and snippets run in one process.
PRELUDE = """
import runpy, sys
def run_module(*arguments):
    sys.argv = list(arguments)
    try:
        runpy.run_module(arguments[0], run_name="__main__")
    except SystemExit as error:
        assert not error.code, (arguments, error.code)
"""
LABELS = "card_arrival", "double_charge"


def extract_snippets(page):
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            yield block
        commands = block.replace("\\\n", " ")
        for line in re.findall(r"^(?:python -m launch\.|ucq (?=\w))(.*)", commands, re.M):
            if "--endpoint=https://" in line:  # Tests never call a hosted service.
                continue
            line = f"launch.{line}"
            if re.search("--config=(?!offline)", line):  # These download models and datasets.
                line += f" --models={tiny.SMOLLM_MODEL_ID} --datasets=mine.csv --subjects="
            yield f"run_module(*{shlex.split(line.replace('mmlu,', ''), comments=True)})"


def write_inputs(directory):
    """Writes the input files that the manual refers to."""
    tiny.write_questions(directory / "mine.csv", tiny.make_questions(30))
    tiny.write_questions(directory / "new.csv", tiny.make_questions(3, start=30))
    logits = np.random.default_rng(0).normal([2, 0], size=(50, 2))
    lines = "".join(f"{a},{b},A\n" for a, b in logits)
    (directory / "scores.csv").write_text("logit_A,logit_B,answer\n" + lines)
    (directory / "labels.txt").write_text("\n".join(LABELS))
    for name, start in ("intents.csv", 0), ("new_intents.csv", 50):
        lines = "".join(f"Message {i},{LABELS[i % 2]}\n" for i in range(start, start + 24))
        (directory / name).write_text("text,category\n" + lines)
    for name, start in ("pairs.csv", 0), ("new_pairs.csv", 50):
        lines = "".join(f"Task {i},a,b,{1 + i % 2}\n" for i in range(start, start + 24))
        (directory / name).write_text("input,output_1,output_2,label\n" + lines)
    [score] = [
        snippet
        for snippet in extract_snippets(ROOT / "docs/method.md")
        if snippet.startswith("def margin")
    ]
    (directory / "mine.py").write_text(score)


def generate_reply(prompt, seed):
    if "Which output is better?" in prompt:
        return "1"
    if "Label:" in prompt:
        return LABELS["Message" in prompt and int(re.findall(r"\d+", prompt)[-1]) % 2]
    return sample_letter(prompt, seed)


# test_tutorial.py runs the tutorial, which has its own inputs.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "tutorial.md" and any(extract_snippets(page))],
    ids=lambda page: page.name,
)
def test_page_snippets_run_in_order(page, run_python, tiny_model, tmp_path):
    write_inputs(tmp_path)
    script = "\n".join([PRELUDE, *extract_snippets(page)])
    script = script.replace(tiny.SMOLLM_MODEL_ID, str(tiny_model))
    with MockServer(generate_reply) as server:
        run_python("-c", script.replace("http://127.0.0.1:8080/v1", server.url), cwd=tmp_path)


def list_anchors(page):
    """Returns the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


def test_every_flag_and_public_name_is_listed():
    settings_classes = settings.Settings, settings.CalibrationSettings, settings.PredictionSettings
    flags = {field.name for cls in settings_classes for field in dataclasses.fields(cls)}
    listed = set(re.findall(r"`--(\w+)`", (ROOT / "docs/settings.md").read_text()))
    assert listed - {"config", "help", "helpfull", "version"} == flags
    assert set(ucq_jax.__all__) <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))


def test_adding_a_builtin_method_takes_one_file(launch_interpreter, tmp_path):
    write_inputs(tmp_path)
    shutil.copytree(ROOT / "ucq_jax", tmp_path / "ucq_jax")  # It shadows the installed package.
    [source] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    (tmp_path / "ucq_jax/methods/margin.py").write_text(source)
    launch_interpreter("calibrate", "--evidence=scores.csv", "--method=margin")
    output = launch_interpreter("predict", "--predictor=predictor.json", "--evidence=scores.csv")
    assert "Sets: 50" in output
