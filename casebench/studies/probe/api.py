"""`probe`: measure whether a model matches the person or the clothes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from casebench.core.csv_table import has_suffix
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.validation import check_choice
from casebench.datasets.dataset import Dataset
from casebench.datasets.loading import load_dataset
from casebench.datasets.name_index import ImageNames, NameIndex
from casebench.inference.api import append_label_suffix
from casebench.inference.base import InferenceConfig
from casebench.inference.loading import Embedder, ModelSource, is_descriptor, list_model_files, load_embedder
from casebench.scoring.config import METRICS
from casebench.scoring.evaluation import SUBMISSION_SUFFIXES, read_submissions
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.features import Features
from casebench.scoring.submissions.base import EmbeddingSubmission
from casebench.studies.probe.metrics import ModelProbe, ProbeRows, score_probe
from casebench.synthesis.probe.api import make_probe
from casebench.synthesis.probe.config import DEFAULT_IDENTITY_COUNT, is_probe_dataset

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Probe:
    edition: str | None
    fingerprint: str
    people: int
    models: list[ModelProbe]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable values that `probe --json` prints."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}


class _ProbedModel(NamedTuple):
    name: str
    get_embeddings: Callable[[Dataset], EmbeddingSubmission]


def probe(
    models: ModelSource | Sequence[ModelSource],
    dataset: StrPath | None = None,
    *,
    out: StrPath | None = None,
    identities: int | None = None,
    seed: int | None = None,
    names: Sequence[str] = (),
    metric: str | None = None,
    grey: bool = False,
    weights: StrPath | None = None,
    report: StrPath | None = None,
    chart: StrPath | None = None,
    workers: int | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Probe:
    """Probe `models`, or files of their embeddings. The parameters are the command's options.

    The probe dataset is read from `dataset`. Otherwise it is rendered, and kept only if `out` is set.
    """
    sources: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    if not sources:
        raise CasebenchError("models is empty. Pass one model or more.")
    if dataset is not None and (out, identities, seed) != (None, None, None):
        raise CasebenchError(
            "dataset (--dataset) reads an existing probe dataset. Omit out, identities and seed (--out, "
            "--identities and --seed)."
        )
    if metric is not None:
        check_choice("metric", metric, METRICS)
    _check_output_suffixes(report, chart)
    model_files = [path for source in sources for path in list_model_files(source, weights)]
    check_output_paths(files=[report, chart], directories=[out], inputs=model_files, force=True)
    # The models are loaded first, so that an error in one does not wait for rendering.
    probed_models = list(_load_models(sources, InferenceConfig(**options), weights, grey, progress))
    labels = _choose_labels([model.name for model in probed_models], names, grey)

    with TemporaryDirectory() as temporary_directory:
        if dataset is None:
            dataset = make_probe(
                out or temporary_directory,
                identities=DEFAULT_IDENTITY_COUNT if identities is None else identities,
                seed=seed or 0,
                workers=workers,
                force=force,
                progress=progress,
            ).folder
        probe_dataset = _load_probe_dataset(dataset)
        check_output_paths(files=[report, chart], inputs=probe_dataset.list_input_files(), force=True)
        scores = [
            _score_submission(label, model.get_embeddings(probe_dataset), probe_dataset, metric)
            for label, model in zip(labels, probed_models, strict=True)
        ]
        result = Probe(
            edition=probe_dataset.edition,
            fingerprint=probe_dataset.fingerprint,
            people=len(probe_dataset.gallery),
            models=scores,
        )
        if chart is not None:
            from casebench.report.probe.chart import write_probe_chart

            write_probe_chart(Path(chart), result.to_dict())
        if report is not None:
            from casebench.report.page import write_report
            from casebench.report.probe.section import render_probe_section

            write_report(Path(report), [], [render_probe_section(result.to_dict(), probe_dataset)], "Probe")
    return result


def _check_output_suffixes(report: StrPath | None, chart: StrPath | None) -> None:
    if report is not None and not has_suffix(Path(report), ".html", ".htm"):
        raise CasebenchError(f"report (--report) is {report}, but an HTML page's name must end in .html.")
    if chart is not None:
        from casebench.report.probe.chart import check_chart_suffix

        check_chart_suffix(Path(chart))


def _is_embeddings_file(source: ModelSource) -> bool:
    return not callable(source) and has_suffix(Path(source), *SUBMISSION_SUFFIXES)


def _load_models(
    sources: list[Any], options: InferenceConfig, weights: StrPath | None, grey: bool, progress: Progress
) -> Iterator[_ProbedModel]:
    """Yield every model in `sources`. `options` apply to the networks, and are rejected if there is none."""
    has_network = not all(is_descriptor(source) or _is_embeddings_file(source) for source in sources)
    for source in sources:
        if not _is_embeddings_file(source):
            embedder = load_embedder(
                source, InferenceConfig() if has_network and is_descriptor(source) else options, weights
            )
            yield _ProbedModel(embedder.name, partial(_embed_dataset, embedder, grey, progress))
            continue
        if grey:
            raise CasebenchError(f"{source} is already embedded, so grey (--grey) cannot apply. Omit it.")
        if not has_network:
            options.check_unused(str(source))
            if weights is not None:
                raise CasebenchError(f"{source} would ignore weights (--weights). Omit it.")
        yield from _read_embeddings_file(Path(source))


def _read_embeddings_file(path: Path) -> Iterator[_ProbedModel]:
    for submission in read_submissions(path):
        if not isinstance(submission, EmbeddingSubmission):
            raise CasebenchError(
                f"{submission.source} contains no embeddings, which the probe needs. Write a row of "
                "image,f0,f1,... for every image of the probe dataset."
            )
        yield _ProbedModel(submission.method or path.stem, partial(lambda stored, _: stored, submission))


def _embed_dataset(
    embedder: Embedder, grey: bool, progress: Progress, dataset: Dataset
) -> EmbeddingSubmission:
    paths = dataset.images["path"].to_list()
    embeddings = embedder.embed([dataset.root / path for path in paths], progress, grey)

    def format_location(row: int) -> str:
        return f"{embedder.name}, image {row}"

    names = ImageNames(paths, format_location)
    return EmbeddingSubmission(
        dataset.root, None, names, Features(embeddings, format_location), embedder.metric
    )


def _choose_labels(default_names: list[str], names: Sequence[str], grey: bool) -> list[str]:
    """Return a distinct table label for each model."""
    if names and len(names) != len(default_names):
        raise CasebenchError(
            f"There are {len(default_names)} models and {len(names)} names. Pass one name (--name) for each."
        )
    labels = [append_label_suffix(name, "grey" if grey else None) for name in names or default_names]
    return [
        f"{label} ({number})" if labels.count(label) > 1 else label for number, label in enumerate(labels, 1)
    ]


def _load_probe_dataset(path: StrPath) -> Dataset:
    dataset = load_dataset(path)
    if not is_probe_dataset(dataset):
        raise CasebenchError(
            f"{fspath(path)} is not a probe dataset as casebench wrote it. Render one with `casebench probe "
            "--out DIRECTORY`, or omit dataset (--dataset)."
        )
    return replace(dataset, images=dataset.images.sort("camera", "identity"))


def _score_submission(
    name: str, submission: EmbeddingSubmission, dataset: Dataset, metric: str | None
) -> ModelProbe:
    aligned = submission.align(NameIndex(dataset), name)
    for rows, images in ((aligned.gallery_rows, dataset.gallery), (aligned.query_rows, dataset.queries)):
        is_missing = rows < 0
        if is_missing.any():
            raise CasebenchError(
                f"{aligned.source} lacks {images['path'][int(is_missing.argmax())]!r}. Embed every image of "
                "the probe dataset, in query/ and in bounding_box_test/."
            )
    factors = dataset.queries["factor"].unique(maintain_order=True)
    variant_rows = dict(zip(factors, aligned.query_rows.reshape(len(factors), -1), strict=True))
    distances = EmbeddingDistances(
        submission.features, submission.features, metric or aligned.metric or "euclidean"
    )
    return score_probe(name, distances, ProbeRows(aligned.gallery_rows, variant_rows))
