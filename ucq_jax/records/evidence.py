"""A model's votes and logits for a set of questions."""

import collections
import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ucq_jax.records.fingerprints import compute_question_fingerprints, count_prior_duplicates
from ucq_jax.records.inference_config import InferenceConfig
from ucq_jax.records.question import Dataset

UNLABELED = -1
# Below this probability on the answer letters, most sampled replies would not be a letter.
LOW_LETTER_MASS_THRESHOLD = 0.5
_MAX_EXCERPT_LENGTH = 300


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """The outputs of one model for N questions of at most K options.

    Attributes:
        model: The model's name in tables and file names.
        dataset: The dataset's name in tables and file names.
        ids: [N] strings (dtype object): the user's ids, or else row numbers from 1.
        subjects: [N] strings (dtype object), empty for a question without a subject.
        fingerprints: [N] uint64 from `compute_fingerprints`. With the seed, they determine all
            randomness.
        anonymous: [N] bool: the row has no text. Its id alone does not distinguish it from a new
            question.
        duplicate: [N] bool: an earlier row has the same text and options.
        answers: [N] index of the correct option, or UNLABELED.
        num_options: [N] number of options. The remaining columns are padding.
        counts: [N, K] valid votes. If `inference_config.samples_from_logits`, they are zero until
            the votes are sampled.
        invalid: [N] number of replies that named no option.
        logits: [N, K] float64, -inf on padding; None if the model returns only samples.
        letter_mass: [N] total probability of the valid letters under a local model.
        has_id: [N] bool: the id is user-supplied, not a row number. None if unknown.
        texts: [N] strings (dtype object): the question texts, if known.
        options: [N] tuples of strings (dtype object): the option texts, if known.
        error_messages: [N] strings (dtype object): why inference failed for a question, or empty.
            A failed question has no votes and uniform logits.
        orders: [N, R, K] with rotations: the option that each rotation shows at each position; -1
            on padding and in the rotations that a question does not use.
        order_counts: [N, R, K] votes of each rotation, indexed by option and not by position.
        order_logits: [N, R, K] logits of each rotation, indexed likewise.
        invalid_replies: [N] strings (dtype object): an excerpt of one invalid reply, or empty.
        served_models: [N] strings (dtype object): the model name that an endpoint reported for
            each row, or empty. Several names are sorted and joined with " + ".
        served_model: The most frequent of `served_models`. Format version 2 stored only this.
        num_samples_known: False for counts that were imported without the number of invalid
            replies.
        num_options_inferred: Whether raw replies were imported without the number of options.
        parser_version: For stored evidence, the version of the parser that counted its votes.
            None for evidence that this process collected or imported.
        origin: The source of the questions or the evidence.
        notes: Messages for the report.
    """

    model: str
    dataset: str
    inference_config: InferenceConfig
    ids: np.ndarray
    subjects: np.ndarray
    fingerprints: np.ndarray
    anonymous: np.ndarray
    duplicate: np.ndarray
    answers: np.ndarray
    num_options: np.ndarray
    counts: np.ndarray
    invalid: np.ndarray
    logits: np.ndarray | None = None
    letter_mass: np.ndarray | None = None
    has_id: np.ndarray | None = None
    texts: np.ndarray | None = None
    options: np.ndarray | None = None
    error_messages: np.ndarray | None = None
    orders: np.ndarray | None = None
    order_counts: np.ndarray | None = None
    order_logits: np.ndarray | None = None
    invalid_replies: np.ndarray | None = None
    served_models: np.ndarray | None = None
    served_model: str = ""
    num_samples_known: bool = True
    num_options_inferred: bool = False
    parser_version: int | None = None
    origin: str = ""
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        max_options = self.counts.shape[1]
        min_options = self.num_options.min(initial=max_options)
        options = f"{min_options} to {max_options}" if min_options < max_options else max_options
        parts = [
            f"{len(self):,} questions ({np.count_nonzero(self.answers != UNLABELED):,} labeled)",
            f"{options} {'labels' if self.inference_config.labels else 'options'}",
            *(["logits"] if self.logits is not None else []),
        ]
        if not self.inference_config.samples_from_logits:
            parts.append(f"{self.counts.sum():,} votes, {self.invalid.sum():,} invalid replies")
        return f"<Evidence of {self.model!r} on {self.dataset!r}: {', '.join(parts)}>"

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def mask(self) -> np.ndarray:
        """[N, K] bool: False on padding."""
        return np.arange(self.counts.shape[1]) < self.num_options[:, None]

    @property
    def samples(self) -> np.ndarray:
        """[N] M per question: the requested number of votes, or the number of imported replies."""
        if self.inference_config.source == "votes":
            return self.counts.sum(1) + self.invalid
        return np.full(len(self), self.inference_config.samples)

    def take_rows(self, rows: np.ndarray) -> Evidence:
        """Returns the evidence for `rows`, an array of indices or a boolean mask."""
        columns = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return copy.replace(self, **columns)  # type: ignore[arg-type]

    def trim_padding(self) -> Evidence:
        """Returns the evidence without the columns that are padding in every row."""
        max_num_options = self.num_options.max()
        columns = {
            name: value[..., :max_num_options]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and value.ndim > 1
        }
        return copy.replace(self, **columns)  # type: ignore[arg-type]

    def group_rows_by_subject(self) -> dict[str, np.ndarray]:
        """Returns the row indices of each subject, sorted by subject."""
        rows = collections.defaultdict(list)
        for row, subject in enumerate(self.subjects):
            rows[subject].append(row)
        return {subject: np.array(rows[subject]) for subject in sorted(rows)}

    @classmethod
    def from_dataset(cls, model: str, dataset: Dataset, config: InferenceConfig) -> Self:
        """Returns evidence for `dataset` with zero counts and no logits."""
        questions = dataset.questions
        num_options = np.array([len(q.options) for q in questions])
        duplicate_counts = count_prior_duplicates((q.text, *q.options) for q in questions)
        return cls(
            model=model,
            dataset=dataset.name,
            inference_config=copy.replace(config, examples=dataset.examples or config.examples),
            ids=np.array([q.id or str(i) for i, q in enumerate(questions, 1)], object),
            subjects=np.array([q.subject for q in questions], object),
            fingerprints=compute_question_fingerprints(questions),
            anonymous=np.array([not q.text for q in questions]),
            duplicate=np.array(
                [bool(q.text and n) for q, n in zip(questions, duplicate_counts, strict=True)]
            ),
            answers=np.array([UNLABELED if q.answer is None else q.answer for q in questions]),
            num_options=num_options,
            counts=np.zeros((len(questions), num_options.max()), np.int32),
            invalid=np.zeros(len(questions), np.int32),
            has_id=np.array([bool(q.id) for q in questions]),
            texts=make_object_array(q.text for q in questions),
            options=make_object_array(tuple(q.options) for q in questions),
            origin=dataset.origin,
            notes=dataset.notes,
        )


def make_reply_excerpt(text: str) -> str:
    """Returns the start and the end of `text`, for `Evidence.invalid_replies`."""
    half_length = _MAX_EXCERPT_LENGTH // 2 - 2
    if len(text) > _MAX_EXCERPT_LENGTH:
        text = f"{text[:half_length]} … {text[-half_length:]}"
    return text.encode(errors="replace").decode()  # JSON allows lone surrogates; Parquet does not.


def make_object_array(items: Iterable[Any]) -> np.ndarray:
    """Returns [N] objects. `np.array` would convert tuples of equal length to a second axis."""
    return np.fromiter(items, object)
