"""Run a benchmark's jobs: train, embed and score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from filelock import Timeout

from casebench.core.errors import CasebenchError, summarize_exception
from casebench.core.progress import Progress
from casebench.inference.api import write_submission
from casebench.inference.base import InferenceConfig
from casebench.inference.loading import Embedder, load_embedder
from casebench.methods.lineage import check_test_identities_unseen
from casebench.report.scorecards import scorecards, write_scorecards
from casebench.studies.benchmark.result_store import Job, ResultStore
from casebench.studies.benchmark.tasks import BenchmarkTask
from casebench.training.api import train


@dataclass(kw_only=True)
class BenchmarkRunner:
    store: ResultStore
    device: str
    precision: str
    keypoints_path: Path | None
    progress: Progress
    log: Callable[[str], None]
    failures: list[str] = field(default_factory=list)

    def run_jobs(self, tasks_by_job: Mapping[Job, Sequence[BenchmarkTask]]) -> None:
        """Run the unlocked jobs, then wait for those that other processes have locked."""
        job_count = len(tasks_by_job)
        pending_jobs = [
            job for job, tasks in tasks_by_job.items() if self.store.list_pending_tasks(job, tasks)
        ]
        for blocking in (False, True):
            for job in list(pending_jobs):
                self.progress("Models", job_count - len(pending_jobs), job_count)
                try:
                    with self.store.lock_job(job, blocking) as submission_path:
                        self._run_job(
                            job, self.store.list_pending_tasks(job, tasks_by_job[job]), submission_path
                        )
                except Timeout:
                    continue
                pending_jobs.remove(job)
                self.progress("Models", job_count - len(pending_jobs), job_count)

    def _run_job(self, job: Job, tasks: Sequence[BenchmarkTask], submission_path: Path) -> None:
        """Score `job` on `tasks`. A method may raise anything, so errors are recorded and not propagated."""
        if not tasks:  # another process finished them
            return
        job_name = self.store.get_job_name(job)
        if job.config and job.config.sweep_label:
            job_name += f" ({job.config.sweep_label})"
        try:
            embedder = self._build_embedder(job)
        except Exception as error:
            self._record_failure(job_name, error)
            return
        for task in tasks:
            description = f"{job_name} on {task.title}"
            try:
                if job.train_dataset not in (None, task.test_dataset):
                    check_test_identities_unseen(self.store.get_run_directory(job), task.test_dataset)
                write_submission(
                    embedder, task.test_dataset, submission_path, task.grey, progress=self.progress
                )
                cards = scorecards(submission_path, task.test_dataset)
                write_scorecards(self.store.get_result_path(job, task), cards)
            except Exception as error:
                self._record_failure(description, error)
            else:
                self.log(f"{description}: {100 * cards[0].result.mAP:.1f} mAP")

    def _record_failure(self, description: str, error: Exception) -> None:
        reason = error if isinstance(error, CasebenchError) else summarize_exception(error)
        message = f"{description} failed: {reason}"
        self.failures.append(message)
        self.log(message)

    def _build_embedder(self, job: Job) -> Embedder:
        """Return the embedder of `job`, after training it if necessary."""
        variant = job.variant
        if job.config is None:  # handcrafted features are fast to compute and too large to cache
            return load_embedder(variant.method, InferenceConfig())
        if job.train_dataset is None:
            from casebench.methods.nn.encoder import Encoder

            settings = job.config.settings
            encoder = Encoder(settings.backbone, settings.weights, settings.size, settings.pooling)
            options = InferenceConfig(
                size=settings.size, range="0-255", device=self.device, precision=self.precision
            )
            embedder = load_embedder(encoder, options)._replace(name=settings.backbone, metric="cosine")
        else:
            run_directory = self.store.get_run_directory(job)
            train(
                variant.method,
                job.train_dataset,
                run_directory,
                overrides=job.config.user_values,
                seed=job.seed,
                without=variant.without,
                keypoints=self.keypoints_path if variant.uses_keypoints else None,
                device=self.device,
                precision=self.precision,
                progress=self.progress,
            )
            embedder = load_embedder(
                run_directory, InferenceConfig(device=self.device, precision=self.precision)
            )
        return embedder._replace(embed=partial(_embed_cached, embedder, {False: {}, True: {}}))


def _embed_cached(
    embedder: Embedder,
    caches_by_grey: dict[bool, dict[Path, np.ndarray]],
    paths: Sequence[Path],
    progress: Progress,
    grey: bool,
) -> np.ndarray:
    """Embed each image at most once in colour and once in grey, which covers all four grey settings."""
    embeddings_by_path = caches_by_grey[grey]
    if new_paths := [path for path in paths if path not in embeddings_by_path]:
        embeddings_by_path.update(zip(new_paths, embedder.embed(new_paths, progress, grey), strict=True))
    return np.stack([embeddings_by_path[path] for path in paths])
