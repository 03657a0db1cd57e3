"""Resolves methods by name, fits the learned ones, and computes scores from evidence."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ucq_jax import methods
from ucq_jax.errors import InputError
from ucq_jax.records import Evidence, InferenceConfig
from ucq_jax.records.method import Method, ScalingParams
from ucq_jax.scoring.custom import load_custom_method
from ucq_jax.stats.metrics import compute_vote_entropy
from ucq_jax.stats.random import RandomStream, sample_uniforms
from ucq_jax.stats.scores import Scores

_NUM_FOLDS = 5  # One of this many folds is used to fit the learned methods.


def resolve_methods(specs: Iterable[str | Callable[..., Any]]) -> list[Method]:
    """Returns a method for each built-in name, `file.py:function` or function."""
    methods_by_name: dict[str, Method] = {}
    for spec in specs:
        is_builtin = isinstance(spec, str) and spec in methods.BUILTIN_METHOD_NAMES
        method = methods.get_builtin_method(str(spec)) if is_builtin else load_custom_method(spec)
        if method.name in methods_by_name:
            raise InputError(f"Two methods are named {method.name}. Rename one of the functions.")
        methods_by_name[method.name] = method
    return list(methods_by_name.values())


def select_default_method(evidence: Evidence) -> Method:
    """Returns the method that `--method=auto` stands for."""
    return methods.get_builtin_method("tight" if evidence.logits is None else "logit")


def validate_methods(requested: Sequence[Method], configs: Iterable[InferenceConfig]) -> None:
    """Raises `InputError`, before any inference, if no method applies to one of the models."""
    for config in configs:
        if not config.samples_from_logits and all(method.needs_logits for method in requested):
            raise make_missing_logits_error(requested[0], config.model)


def supports_method(evidence: Evidence, method: Method) -> bool:
    """Returns whether `evidence` has the inputs that `method` requires."""
    return evidence.logits is not None or not method.needs_logits


def make_missing_logits_error(method: Method, model: str) -> InputError:
    """Returns the error for a `method` that requires logits, when `model` has only votes."""
    return InputError(
        f"The method {method.name} needs logits, but {model} has only votes. "
        "Use tight or learned_counts, or pass --logprobs to get logits from an endpoint."
    )


def fit_methods(
    evidence: Evidence, requested_methods: Iterable[Method], seed: int
) -> tuple[Evidence, dict[str, ScalingParams]]:
    """Fits the learned methods on a random tuning fold, which is independent of the labels.

    Returns:
        The evidence outside the tuning fold, and the fitted parameters by method name.
    """
    learned_methods = [method for method in requested_methods if method.fit]
    if not learned_methods:
        return evidence, {}
    for method in learned_methods:
        _require_support(evidence, method)
    if len(evidence) < _NUM_FOLDS:
        raise InputError(
            f"The method {learned_methods[0].name} needs at least {_NUM_FOLDS} questions, not "
            f"{len(evidence)}. Add questions, or use a method that is not fitted, such as tight."
        )
    permutation = np.argsort(sample_uniforms(evidence.fingerprints, seed, RandomStream.TUNING_FOLD))
    fold_rows, evaluation_rows = np.split(permutation, [len(permutation) // _NUM_FOLDS])
    fold = evidence.take_rows(fold_rows)
    scaling_params = {method.name: method.fit(fold) for method in learned_methods if method.fit}
    return evidence.take_rows(np.sort(evaluation_rows)), scaling_params


def compute_scores(
    evidence: Evidence,
    method: Method,
    seed: int,
    scaling_params: ScalingParams | None = None,
    uniforms: np.ndarray | None = None,
) -> Scores:
    """Returns the score of every option, with its tie-breaks.

    The [N] `uniforms` randomize scores and tie-breaks. They default to those of the fingerprints.
    """
    _require_support(evidence, method)
    if uniforms is None:
        uniforms = sample_uniforms(evidence.fingerprints, seed)
    kwargs: dict[str, Any] = {}
    if method.fit:
        kwargs["tuning"] = scaling_params
    if method.randomized:
        kwargs["uniforms"] = uniforms
    tie_breaks = tuple(
        uniforms if kind == "random" else -compute_vote_entropy(evidence.counts, evidence.mask)
        for kind in method.tie_breaks
    )
    return Scores(method.score(evidence, **kwargs), tie_breaks)


def _require_support(evidence: Evidence, method: Method) -> None:
    if not supports_method(evidence, method):
        raise make_missing_logits_error(method, evidence.model)
