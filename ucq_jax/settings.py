"""The settings of each command. Every field is also a flag, with the help text defined here.

This module does not import JAX, so that `--help` is fast.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ucq_jax import limits
from ucq_jax.errors import InputError
from ucq_jax.methods import BUILTIN_METHOD_NAMES
from ucq_jax.prompting.placeholders import parse_prompt
from ucq_jax.readers.answers import ANSWER_FORMATS
from ucq_jax.settings_fields import (
    BOOLEAN,
    FRACTION,
    JSON_OBJECT,
    POSITIVE,
    Constraint,
    define_field,
    require_choice,
    require_integer,
    require_real,
    validate_field,
)
lazy from ucq_jax.prompting.parsing.answer_pattern import compile_answer_pattern
lazy from ucq_jax.readers.logs.discovery import expand_paths

DEFAULT_METHODS = ("frequency", "tight", "logit")
# The settings that configure inference. Each is also a field of `InferenceConfig`.
INFERENCE_SETTINGS = (
    *("shots", "prompt", "system", "rotations", "scoring", "template", "dtype"),
    *("endpoint", "logprobs", "max_tokens", "request", "protocol", "constraint"),
)


_METHOD = Constraint(
    f"one of {', '.join(BUILTIN_METHOD_NAMES)}, or a custom FILE.py:FUNCTION",
    lambda value: callable(value) or value in BUILTIN_METHOD_NAMES or ".py:" in str(value),
)
_CALIBRATION_METHOD = Constraint(
    f"auto, or {_METHOD.description}", lambda value: value == "auto" or _METHOD.is_valid(value)
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CommonSettings:
    """The settings that all three commands share."""

    evidence: tuple[str, ...] = define_field(
        (),
        "Files of scores or replies, or a directory or glob of logs, used instead of running a "
        "model. NAME=FILE names a run.",
    )
    answer_format: str = define_field(
        "auto",
        "How files encode the correct answer: as a letter, as text, or as an index from 0 (index0) "
        "or from 1 (index1). With auto, an ambiguous file is rejected.",
        require_choice(*ANSWER_FORMATS),
    )
    columns: dict[str, str] | None = define_field(
        None,
        "The header of each column role, such as question=ctx,options=endings.",
        Constraint("a mapping from role to header, such as question=ctx", JSON_OBJECT.is_valid),
    )
    endpoint: str | None = define_field(None, "The base URL of an OpenAI-compatible server.")
    api_key_env: str | None = define_field(
        None, "The environment variable that contains the API key for --endpoint."
    )
    concurrency: int = define_field(
        limits.DEFAULT_CONCURRENCY,
        "The maximum number of in-flight requests to --endpoint.",
        require_integer(1, 1000),
    )
    request_timeout: float | None = define_field(
        None, "The timeout of one request to --endpoint, in seconds.", POSITIVE
    )
    store: str | None = define_field(
        None, "A directory that caches the model's results by prompt. Several runs can share it."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, validate_field(field, getattr(self, field.name)))

    @property
    def input_paths(self) -> list[str]:
        """The files and directories that the command may read, and therefore must not overwrite."""
        values = vars(self)
        evidence_paths = [parse_evidence_spec(spec)[1] for spec in self.evidence]
        paths = list(map(str, expand_paths(evidence_paths)))
        paths += [
            *values.get("datasets", ()),
            values.get("predictor", ""),
            values.get("questions", ""),
            values.get("fallback_evidence", ""),
        ]
        if len(values["labels"]) == 1:
            paths += values["labels"]
        if isinstance(method := values.get("method"), str):
            paths.append(method.rpartition(":")[0])  # The FILE of FILE.py:FUNCTION.
        return [path for path in paths if path]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvidenceSettings(_CommonSettings):
    """The source of labeled evidence, and the type of guarantee that its thresholds provide."""

    models: tuple[str, ...] = define_field(
        (), "Hugging Face model ids, local directories, or model names at --endpoint."
    )
    datasets: tuple[str, ...] = define_field(
        (), "Benchmark names (mmlu, arc, gpqa and others), hf:OWNER/NAME, files or directories."
    )
    labels: tuple[str, ...] = define_field(
        (), "For classification: the labels that all questions share, or a file that lists them."
    )
    subjects: tuple[str, ...] = define_field((), "Keep only the questions of these subjects.")
    limit: int | None = define_field(
        None,
        "Keep a seeded sample of this many questions from each dataset or evidence run.",
        require_integer(1, limits.MAX_QUESTIONS),
    )
    shots: int = define_field(
        0, "The number of few-shot examples before each question.", require_integer(0, 100)
    )
    prompt: str | None = define_field(
        None, "A prompt template, with {question}, {options}, {subject} and any {COLUMN}."
    )
    system: str = define_field("", "A system message that precedes each prompt.")
    rotations: int = define_field(
        1,
        "The number of option orders per question. The samples are divided among them.",
        require_integer(1, limits.MAX_LETTERS),
    )
    samples: int | None = define_field(
        None,
        "The number of votes to sample per question. The default is 20, or the evidence's value.",
        require_integer(1, limits.MAX_SAMPLES),
    )
    temperature: float | None = define_field(
        None, "The sampling temperature. The default is 1, or the evidence's value.", POSITIVE
    )
    top_p: float | None = define_field(
        None,
        "Sample only from the most probable options whose cumulative probability reaches this "
        "value. The default is 1, or the evidence's value.",
        require_real("above 0 and at most 1", lambda value: 0 < value <= 1),
    )
    seed: int = define_field(
        0, "The random seed of the samples, tie-breaks and splits.", require_integer(0, 2**32 - 1)
    )
    scoring: str | None = define_field(
        None,
        "What a local model scores: each option's letter, or its full text. "
        "The default is letter, or text with --labels.",
        require_choice("letter", "text"),
    )
    template: str = define_field(
        "auto",
        "Whether to apply a local model's chat template (auto) or to pass the raw prompt (none).",
        require_choice("auto", "none"),
    )
    dtype: str | None = define_field(
        None,
        "A local model's compute dtype. The default is float32 on a CPU, and bfloat16 elsewhere.",
        require_choice("float32", "bfloat16"),
    )
    logprobs: bool = define_field(
        False, "Request log-probabilities from --endpoint once, instead of many samples.", BOOLEAN
    )
    max_tokens: int | None = define_field(
        None,
        "The maximum number of tokens in a reply from --endpoint. The default is 16, plus the "
        "length of the longest label. Increase it for a reasoning model.",
        require_integer(1, 10**6),
    )
    request: Mapping[str, Any] | None = define_field(
        None, "Extra fields for each request to --endpoint, as a JSON object.", JSON_OBJECT
    )
    protocol: str = define_field(
        "chat",
        "The API of --endpoint: chat completions, OpenAI's decisions or TypeSafe's systemone.",
        require_choice("chat", "decisions", "systemone"),
    )
    constraint: str = define_field(
        "auto",
        "Whether a JSON schema restricts each reply from --endpoint to the options. With auto, "
        "it does if the first replies are not bare answers and the server enforces the schema.",
        require_choice("auto", "on", "off"),
    )
    answer_pattern: str | None = define_field(
        None, "A regular expression that extracts a reply's answer: the group of its last match."
    )
    allow_implausible: bool = define_field(
        False,
        "Accept evidence that is significantly less accurate than chance, or that fits another "
        "order of its columns.",
        BOOLEAN,
    )
    by_subject: bool = define_field(False, "Calibrate one threshold per subject.", BOOLEAN)
    by_class: bool = define_field(False, "Calibrate one threshold per true class.", BOOLEAN)
    delta: float | None = define_field(
        None,
        "Guarantee coverage conditional on the calibration set, with probability 1 - delta.",
        FRACTION,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer_pattern:
            compile_answer_pattern(self.answer_pattern)
        if self.prompt is not None:
            parse_prompt(self.prompt, requires_options=not self.labels and self.scoring != "text")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(EvidenceSettings):
    """The settings of `ucq run` and `ucq_jax.run`."""

    alphas: tuple[float, ...] = define_field(
        tuple(i / 20 for i in range(1, 20)),
        "The target miscoverage rates; 0.1 means 90 % coverage.",
        FRACTION,
    )
    splits: int = define_field(
        1000,
        "The number of random splits into calibration and test sets.",
        require_integer(1, limits.MAX_SPLITS),
    )
    calibration_fraction: float = define_field(
        0.5, "The fraction of the questions in each split's calibration set.", FRACTION
    )
    methods: tuple[str | Callable[..., Any], ...] = define_field(
        DEFAULT_METHODS, f"The scores to compare. Each is {_METHOD.description}.", _METHOD
    )
    max_errors: tuple[float, ...] = define_field(
        (0.01, 0.02, 0.05, 0.1),
        "The error bounds at which selection.csv reports the share of accepted answers.",
        FRACTION,
    )
    redact: bool = define_field(
        False, "Omit the texts of questions and replies from the report and its tables.", BOOLEAN
    )
    figure_subjects: tuple[str, ...] = define_field(
        (), "The subjects to plot. The default is the largest ones."
    )
    distributed: bool = define_field(
        False, "Run as one of several processes that execute the same command.", BOOLEAN
    )
    out: str = define_field("results", "The output directory for the evidence, tables and report.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.methods:
            raise InputError("--methods is empty. Pass at least one method.")
        max_num_values = min(limits.MAX_ALPHAS, limits.MAX_SPLIT_ALPHA_PAIRS // self.splits)
        for name in "alphas", "max_errors":
            if not 1 <= (num_values := len(getattr(self, name))) <= max_num_values:
                raise InputError(
                    f"With --splits={self.splits}, --{name} must have 1 to {max_num_values:,} "
                    f"values, not {num_values:,}."
                )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrationSettings(EvidenceSettings):
    """The settings of `ucq calibrate` and `ucq_jax.calibrate`."""

    alpha: float = define_field(
        0.1, "The target miscoverage rate; 0.1 means 90 % coverage.", FRACTION
    )
    method: str | Callable[..., Any] = define_field(
        "auto",
        f"The score: {_CALIBRATION_METHOD.description}. With auto, it uses the logits if "
        "there are any, and is tight otherwise.",
        _CALIBRATION_METHOD,
    )
    max_error: float | None = define_field(
        None, "Abstain so that the error rate on answered questions stays below this.", FRACTION
    )
    fallback: str | None = define_field(
        None, "Calibrate a cascade, which escalates uncertain questions to this larger model."
    )
    fallback_endpoint: str | None = define_field(
        None, "The base URL of the --fallback model. The default is --endpoint."
    )
    fallback_api_key_env: str | None = define_field(
        None, "The environment variable that contains the API key for --fallback_endpoint."
    )
    fallback_evidence: str | None = define_field(
        None, "The larger model's evidence on the questions of --evidence, instead of --fallback."
    )
    max_disagreement: float | None = define_field(
        None,
        "The maximum share of questions on which a cascade's answer may differ from the larger "
        "model's. The default is 0.05.",
        FRACTION,
    )
    out: str | None = define_field(None, "The predictor file to write, such as predictor.json.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fallback and self.fallback_evidence:
            raise InputError("Pass either --fallback or --fallback_evidence, not both.")
        if self.fallback_endpoint and not self.fallback:
            raise InputError("--fallback_endpoint requires --fallback, the model's name there.")
        if self.max_disagreement and not self.is_cascade:
            raise InputError("--max_disagreement requires --fallback or --fallback_evidence.")

    @property
    def is_cascade(self) -> bool:
        """Whether a fallback model or its evidence is specified."""
        return bool(self.fallback or self.fallback_evidence)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionSettings(_CommonSettings):
    """The settings of `ucq predict`."""

    predictor: str | None = define_field(None, "The predictor file that `ucq calibrate` wrote.")
    questions: str | None = define_field(None, "A file of new questions for the predictor's model.")
    model: str | None = define_field(
        None, "The current location of the predictor's local model, if it has moved."
    )
    fallback: str | None = define_field(
        None, "The current location of a cascade's local fallback model, if it has moved."
    )
    fallback_endpoint: str | None = define_field(
        None, "The current base URL of a cascade's fallback model, if it has moved."
    )
    fallback_api_key_env: str | None = define_field(
        None, "The environment variable that contains the API key for a cascade's fallback model."
    )
    fallback_evidence: str | None = define_field(
        None, "For a cascade: the fallback model's evidence on the escalated rows of --evidence."
    )
    method: str | None = define_field(
        None, "The FILE.py:FUNCTION of the predictor's custom score, if it has one.", _METHOD
    )
    labels: tuple[str, ...] = define_field(
        (), "The expected labels. A predictor with different labels is rejected."
    )
    out: str = define_field(
        "sets.jsonl",
        "The output file, with the input's columns and the predictions. Its extension selects the "
        "format: .csv, .tsv, .xlsx, .parquet, .json or .jsonl.",
    )


def validate_setting(name: str, value: Any) -> Any:
    """Checks one value of a calibration or prediction setting, and returns it normalized."""
    fields = *dataclasses.fields(CalibrationSettings), *dataclasses.fields(PredictionSettings)
    return validate_field(next(field for field in fields if field.name == name), value)


def parse_evidence_spec(spec: str) -> tuple[str, str]:
    """Splits NAME=FILE. The name is empty if `spec` has no `=` or is itself an existing path."""
    name, separator, path = spec.partition("=")
    return (name, path) if separator and not Path(spec).expanduser().exists() else ("", spec)
