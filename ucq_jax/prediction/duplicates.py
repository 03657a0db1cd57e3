"""Gives identical questions the same treatment in calibration and in prediction.

Every guarantee requires that calibration rows and new rows are exchangeable, including their
random variates. Those are therefore one function of a question's content on both sides. The id, the
subject and the other rows of a batch are no inputs of that function, because they may be present on
only one side. For a fixed seed, independent questions then have independent scores, however often a
text repeats. A row without a text has no content to compare, and gets independent variates.
"""

import copy
import math
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ucq_jax.errors import InputError
from ucq_jax.inference.votes import sample_votes
from ucq_jax.prediction.inputs import resolve_subject_names
from ucq_jax.records import Evidence, InferenceConfig, Question
from ucq_jax.records.calibration import CalibrationState, DuplicatePolicy
from ucq_jax.records.fingerprints import (
    build_fingerprint_row,
    compute_fingerprints,
    compute_question_fingerprints,
)
from ucq_jax.stats.metrics import compute_log_softmax

# With p pairs of identical rows per row, shared variates multiply the variance of a mean over the
# rows by at most 1 + 2 p.
_MAX_PAIRS_PER_ROW = 0.05
_MAX_REFERENCE_LOGITS = 10_000  # Bounds the size of the predictor file.
# The total variation distance that batching or bfloat16 can cause between copies of a question.
_MAX_NUMERICAL_NOISE = 0.1


def build_calibration_requests(questions: Sequence[Question]) -> dict[str, np.ndarray]:
    """Returns the `fingerprints` and `request_keys` with which an endpoint samples `questions`.

    Copies share a seed but not their requests. Their votes are then equal if the server obeys the
    seed and independent if it ignores it, exactly like those of new copies in separate calls.
    """
    fingerprints = _hash_contents((question.text, question.options) for question in questions)
    _, inverse, copy_counts = np.unique(fingerprints, return_inverse=True, return_counts=True)
    # A unique question has the key of `launch.run`, so that its cached replies are reused.
    request_keys = np.where(
        copy_counts[inverse] > 1,
        make_distinct(fingerprints),
        compute_question_fingerprints(questions),
    )
    return {"fingerprints": fingerprints, "request_keys": request_keys}


def build_prediction_requests(
    policy: DuplicatePolicy | None, questions: Sequence[Question]
) -> dict[str, np.ndarray]:
    """Returns the `fingerprints` and `request_keys` for new `questions`."""
    if policy is None:
        fingerprints = compute_question_fingerprints(questions, same_hash_for_duplicates=True)
        return {"fingerprints": fingerprints, "request_keys": fingerprints}
    fingerprints = _hash_contents((question.text, question.options) for question in questions)
    is_resampled = [value in policy.resampled_fingerprints for value in fingerprints.tolist()]
    request_keys = np.where(is_resampled, _draw_fingerprints(len(questions)), fingerprints)
    return {
        "fingerprints": request_keys if policy.has_independent_seeds else fingerprints,
        "request_keys": request_keys,
    }


def prepare_calibration_rows(evidence: Evidence) -> tuple[Evidence, DuplicatePolicy]:
    """Returns `evidence` with content fingerprints, and the policy that prediction must follow."""
    config = evidence.inference_config
    has_options = evidence.options is not None and not config.labels
    fingerprints = make_distinct(evidence.fingerprints)
    fingerprints[~evidence.anonymous] = _hash_text_rows(evidence, config.labels, has_options)
    _, first_rows, inverse, copy_counts = np.unique(
        fingerprints, return_index=True, return_inverse=True, return_counts=True
    )
    repeated_rows = first_rows[np.argsort(-copy_counts, kind="stable")[: np.sum(copy_counts > 1)]]
    first_copies = first_rows[inverse]
    is_resampled = uses_server_sampling(config) and bool(
        (evidence.counts != evidence.counts[first_copies]).any()
    )
    num_pairs = int((copy_counts * (copy_counts - 1)).sum()) // 2
    policy = DuplicatePolicy(
        has_texts=evidence.texts is not None and not evidence.anonymous.all(),
        has_options=has_options,
        has_frequent_texts=num_pairs > _MAX_PAIRS_PER_ROW * len(evidence),
        resampled_fingerprints=frozenset(
            fingerprints[repeated_rows].tolist() if is_resampled else ()
        ),
        has_independent_seeds=is_resampled
        and bool((evidence.fingerprints != evidence.fingerprints[first_copies]).any()),
        reference_logits=_get_reference_logits(evidence, fingerprints, repeated_rows),
    )
    return _remove_noise(copy.replace(evidence, fingerprints=fingerprints), policy), policy


def prepare_new_rows(state: CalibrationState, evidence: Evidence) -> tuple[Evidence, np.ndarray]:
    """Returns `evidence` with the fingerprints of calibration, and [N] bool `is_unmatched`.

    A row is unmatched if it has content that the calibration rows lacked, or the reverse, and
    that could invalidate a guarantee. Its tie-breaks must then include every tied option.
    """
    policy, has_text = state.duplicate_policy, ~evidence.anonymous
    is_unmatched = np.zeros(len(evidence), bool)
    if not _uses_fingerprints(state):
        return evidence, is_unmatched
    fingerprints = _draw_fingerprints(len(evidence))
    if policy is None:
        fingerprints[has_text] = _hash_v2_text_rows(state, evidence)
        return copy.replace(evidence, fingerprints=fingerprints), is_unmatched

    config = state.inference_config
    content_fingerprints = _hash_text_rows(evidence, config.labels, policy.has_options)
    # Simulated votes, unlike tie-breaks, have no conservative value.
    simulates_votes = config.samples_from_logits and not state.ignores_votes
    if policy.has_texts:
        fingerprints[has_text] = content_fingerprints
        lacks_options = policy.has_options and evidence.options is None
        is_unmatched = (evidence.anonymous | lacks_options) & policy.has_frequent_texts
    elif not (simulates_votes and (state.delta or state.max_error)):
        # The mean coverage does not depend on whether new rows share their variates. The coverage
        # of one predictor does, and calibration could not tell which texts repeat.
        fingerprints[has_text] = content_fingerprints
        is_unmatched = has_text & (state.delta is not None)

    if simulates_votes and is_unmatched.any():
        raise InputError(
            f"Row {is_unmatched.argmax() + 1} lacks its question's text or options, from which "
            f"--method={state.method} seeds the votes of repeated questions. Add the columns of "
            "the calibration evidence, or recalibrate with --method=auto."
        )
    if policy.has_frequent_texts and not policy.has_independent_seeds:
        _validate_request_seeds(evidence, fingerprints)
    return _remove_noise(copy.replace(evidence, fingerprints=fingerprints), policy), is_unmatched


def simulate_votes(evidence: Evidence, calibration_config: InferenceConfig) -> Evidence:
    """Returns `evidence` with votes from its logits and fingerprints, sampled as in calibration."""
    config = copy.replace(
        evidence.inference_config,
        samples=calibration_config.samples,
        temperature=calibration_config.temperature,
        top_p=calibration_config.top_p,
        seed=calibration_config.seed,
    )
    return sample_votes(evidence, config)


def uses_server_sampling(config: InferenceConfig) -> bool:
    """Returns whether the votes are an endpoint's replies, which cannot be resampled for free."""
    return config.source == "endpoint" and not config.samples_from_logits


def make_distinct(fingerprints: np.ndarray) -> np.ndarray:
    """Returns each of the [N] `fingerprints` plus the number of its earlier occurrences."""
    order = np.argsort(fingerprints, kind="stable")
    ordered = fingerprints[order]
    distinct = np.empty_like(fingerprints)
    num_earlier = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    distinct[order] = ordered + num_earlier.astype(np.uint64)
    return distinct


def _uses_fingerprints(state: CalibrationState) -> bool:
    """Returns whether a prediction depends on them: by votes, reference logits or a tie-break."""
    policy = state.duplicate_policy
    if not state.ignores_votes or (policy and policy.reference_logits):
        return True
    scores = (threshold.score for group in state.thresholds.values() for threshold in group)
    return any(score and math.isfinite(score[-1]) for score in scores)


def _draw_fingerprints(num_rows: int) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(8 * num_rows), np.uint64).copy()


def _hash_contents(contents: Iterable[tuple[str, Sequence[str]]]) -> np.ndarray:
    """Returns a fingerprint for each (text, options). Only file readers strip a text's padding."""
    rows = (build_fingerprint_row("", "", text.strip(), options) for text, options in contents)
    return compute_fingerprints(rows, same_hash_for_duplicates=True)


def _hash_text_rows(evidence: Evidence, labels: tuple[str, ...], has_options: bool) -> np.ndarray:
    """Returns the content fingerprint of each row that is not anonymous."""
    rows = np.flatnonzero(~evidence.anonymous)
    if evidence.texts is None:  # Evidence of format version 1 has only the hash of each text.
        return evidence.fingerprints[rows]
    options: Any = [labels] * len(rows)
    if has_options and evidence.options is not None:
        options = evidence.options[rows]
    return _hash_contents(zip(evidence.texts[rows], options, strict=True))


def _hash_v2_text_rows(state: CalibrationState, evidence: Evidence) -> np.ndarray:
    """Like `_hash_text_rows`, for a predictor of version 1 or 2: includes the subject and id."""
    rows = np.flatnonzero(~evidence.anonymous)
    if evidence.texts is None or evidence.has_id is None:
        return evidence.fingerprints[rows]
    subjects = resolve_subject_names(state.subjects, evidence.subjects[rows].tolist())
    ids = np.where(evidence.has_id[rows], evidence.ids[rows], "")  # Excludes row numbers.
    options = [()] * len(rows) if evidence.options is None else evidence.options[rows]
    columns = zip(subjects, ids, evidence.texts[rows], options, strict=True)
    fingerprint_rows = (
        build_fingerprint_row(subject, id_, text, row_options or state.inference_config.labels)
        for subject, id_, text, row_options in columns
    )
    return compute_fingerprints(fingerprint_rows, same_hash_for_duplicates=True)


def _validate_request_seeds(evidence: Evidence, content_fingerprints: np.ndarray) -> None:
    """Raises `InputError` if an endpoint sampled a row with another seed than its content's."""
    has_other_seed = (evidence.fingerprints != content_fingerprints) & evidence.counts.any(1)
    if uses_server_sampling(evidence.inference_config) and has_other_seed.any():
        raise InputError(
            "The guarantee does not apply to this evidence: launch.run sampled each row with its "
            "own seed, but calibration sampled its repeated texts with one seed each. "
            "Pass --questions instead, or calibrate on evidence from launch.run."
        )


def _get_reference_logits(
    evidence: Evidence, fingerprints: np.ndarray, repeated_rows: np.ndarray
) -> frozendict[int, tuple[float, ...]]:
    """Returns the logits of the first `repeated_rows`, if this package computes new logits."""
    if evidence.logits is None or not evidence.inference_config.runs_inference:
        return frozendict()
    if evidence.error_messages is not None:
        repeated_rows = repeated_rows[evidence.error_messages[repeated_rows] == ""]
    return frozendict(
        (int(fingerprints[row]), tuple(evidence.logits[row, : evidence.num_options[row]].tolist()))
        for row in repeated_rows[: _MAX_REFERENCE_LOGITS // evidence.logits.shape[1]]
    )


def _remove_noise(evidence: Evidence, policy: DuplicatePolicy) -> Evidence:
    """Replaces the logits that differ from their question's reference only by numerical noise.

    A threshold often equals the score of a frequent question. A rounding error that depends on the
    batch would otherwise move all of its new copies across that threshold.
    """
    if evidence.logits is None or not policy.reference_logits:
        return evidence
    logits = evidence.logits.copy()
    for row, fingerprint in enumerate(evidence.fingerprints.tolist()):
        reference = policy.reference_logits.get(fingerprint, ())
        if len(reference) == evidence.num_options[row]:
            logits[row, : len(reference)] = reference
    differences = np.exp(compute_log_softmax(logits)) - np.exp(compute_log_softmax(evidence.logits))
    is_noise = np.abs(differences).sum(1, keepdims=True) / 2 <= _MAX_NUMERICAL_NOISE
    return copy.replace(evidence, logits=np.where(is_noise, logits, evidence.logits))
