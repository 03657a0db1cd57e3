"""Runs an experiment or a sweep: collects evidence, computes the tables and writes the report."""

import contextlib
import copy
import gc
import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from ucq_jax import __version__
from ucq_jax.analysis.analyze import analyze_runs
from ucq_jax.analysis.failures import record_failure
from ucq_jax.analysis.scored_run import select_report_alpha
from ucq_jax.datasets.benchmarks import find_benchmark_name
from ucq_jax.datasets.discovery import find_split_files, infer_split
from ucq_jax.distributed import initialize_distributed, is_main_process
from ucq_jax.errors import InputError
from ucq_jax.pipeline import collect, imported
from ucq_jax.pipeline.resolve import ResolvedSettings, prefix_model_names, resolve_settings
from ucq_jax.pipeline.sweep import find_comparable_prompts, format_settings, validate_sweep
from ucq_jax.progress import open_progress
from ucq_jax.records import Dataset, Evidence
from ucq_jax.records.progress import ProgressCallback
from ucq_jax.report.output import write_report
from ucq_jax.report.results import RunResults
from ucq_jax.scoring.apply import resolve_methods, validate_methods
from ucq_jax.scoring.plausibility import validate_plausibility
from ucq_jax.settings import Settings
from ucq_jax.storage.files import lock_directory

_REPORTED_LIBRARIES = ("jax", "flax", "transformers", "numpy")


class _Inputs(NamedTuple):
    """The validated inputs of one `Settings`.

    Attributes:
        resolved: Its `inference_configs` are keyed by the names that the report shows.
        imported_runs: The runs of `--evidence`, with all their rows.
    """

    resolved: ResolvedSettings
    datasets: list[Dataset]
    imported_runs: list[Evidence]


def run(
    settings: Settings | Mapping[str, Settings], progress: ProgressCallback | None = None
) -> RunResults:
    """Writes the evidence, tables and report into `settings.out`, and returns the tables.

    A model that fails is listed in `Results.failures` and does not affect the other models.

    Args:
        settings: One experiment, or a sweep: several by name, with one cache and one report.
        progress: Called as the run proceeds. By default, a notebook displays a progress bar.

    Raises:
        InputError: An input is invalid, or every run failed.
    """
    sweep = validate_sweep(settings)
    report_settings = next(iter(sweep.values()))
    output_directory = Path(report_settings.out).expanduser()
    if report_settings.distributed:
        initialize_distributed()
    all_inputs = [_load_inputs(sweep, name, output_directory) for name in sweep]
    input_paths = [path for inputs in all_inputs for path in inputs.resolved.input_paths]
    results = RunResults(
        alpha=select_report_alpha(report_settings),
        figure_subjects=report_settings.figure_subjects,
        settings=format_settings(sweep),
        versions=get_versions(),
    )
    lock = lock_directory(output_directory) if is_main_process() else contextlib.nullcontext()
    with lock, open_progress(progress) as progress:
        runs = []
        for inputs in all_inputs:
            # No entry may overwrite another's input.
            resolved = copy.replace(inputs.resolved, input_paths=tuple(input_paths))
            runs += _collect_runs(inputs._replace(resolved=resolved), results.failures, progress)
        analyze_runs(runs, report_settings, results, progress)
        if not results.overview:
            raise InputError("\n".join(results.failures))
        if is_main_process():
            write_report(results, output_directory, input_paths)
    return results


def _load_inputs(sweep: Mapping[str, Settings], entry_name: str, output_directory: Path) -> _Inputs:
    """Reads and validates all files before any inference, and names runs after a sweep's entry."""
    settings = sweep[entry_name]
    _validate_inputs(settings, output_directory)
    resolved = resolve_settings(
        settings, output_directory, find_comparable_prompts(sweep, settings)
    )
    configs = resolved.inference_configs
    validate_methods(resolve_methods(settings.methods), configs.values())
    datasets = collect.load_datasets(resolved) if configs else []
    run_names = [(name, dataset.name) for name in configs for dataset in datasets]
    imported_runs = imported.load_evidence_files(resolved, run_names)
    for evidence in () if settings.allow_implausible else imported_runs:
        validate_plausibility(evidence)
    if entry_name:
        names = prefix_model_names([*configs, *(run.model for run in imported_runs)], entry_name)
        configs = {names[model]: config for model, config in configs.items()}
        imported_runs = [copy.replace(run, model=names[run.model]) for run in imported_runs]
    return _Inputs(copy.replace(resolved, inference_configs=configs), datasets, imported_runs)


def _validate_inputs(settings: Settings, output_directory: Path) -> None:
    if not (settings.datasets if settings.models else settings.evidence):
        raise InputError(
            "Pass --models together with --datasets, or pass --evidence. "
            "For an example report, run: ucq run --config=offline"
        )
    for spec in settings.datasets:
        is_output_directory = (
            output_directory.is_dir()
            and Path(spec).expanduser().resolve() == output_directory.resolve()
        )
        if is_output_directory and find_benchmark_name(spec) != spec:
            evaluation_files = find_split_files(output_directory)[0]
            if not infer_split(evaluation_files[0]):
                raise InputError(
                    f"--out={settings.out} is also in --datasets, so a later run would read the "
                    "report's tables as questions. Choose another --out, or pass the individual "
                    "files to --datasets."
                )


def _collect_runs(
    inputs: _Inputs, failures: list[str], progress: ProgressCallback
) -> list[Evidence]:
    """Saves and returns the evidence of each run, and appends each error to `failures`."""
    runs = []
    for evidence in inputs.imported_runs:
        collect.save_run_evidence(evidence, inputs.resolved)
        runs.append(imported.select_evidence_rows(evidence, inputs.resolved))
    for model_name in inputs.resolved.inference_configs:
        runs += _collect_model_runs(model_name, inputs, failures, progress)
        gc.collect()  # Frees this model's weights before the next model loads.
    return runs


def _collect_model_runs(
    model_name: str, inputs: _Inputs, failures: list[str], progress: ProgressCallback
) -> Iterator[Evidence]:
    resolved, settings = inputs.resolved, inputs.resolved.settings
    with record_failure(model_name, failures):
        backend = collect.open_backend(
            resolved.inference_configs[model_name],
            settings.api_key_env,
            settings.concurrency,
            settings.request_timeout,
        )
        for dataset in inputs.datasets:
            with record_failure(model_name, failures):
                evidence = collect.collect_run_evidence(
                    backend, dataset, model_name, resolved, progress
                )
                if not settings.allow_implausible:
                    validate_plausibility(evidence)
                yield evidence


def get_versions() -> dict[str, str]:
    """Returns the versions of Python and the main libraries, and the device count and kind."""
    versions = {"python": platform.python_version(), "ucq_jax": __version__}
    for name in _REPORTED_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # Not installed.
            versions[name] = importlib.metadata.version(name)
    return versions | {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}"}
