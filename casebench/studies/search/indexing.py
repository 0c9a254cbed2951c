"""Embed the image files that the index lacks. The model is loaded only if there are any."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import batched
from pathlib import Path

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.files import compute_checksum
from casebench.core.progress import Progress
from casebench.datasets.images import read_image
from casebench.inference.loading import Embedder
from casebench.studies.search.store import EmbeddingStore

IMAGES_PER_TRANSACTION = 4096  # an interrupted search loses at most this many embeddings
DEFAULT_METRIC = "euclidean"


class ImageIndex:
    """The embeddings of image files, by content. `errors` has a message for each file that is unreadable."""

    def __init__(self, store: EmbeddingStore, load_embedder: Callable[[], Embedder]) -> None:
        self._store = store
        self._load_embedder = cache(load_embedder)
        self._checksum_by_path: dict[str, int] = {}
        self._embedding_by_checksum: dict[int, np.ndarray] = {}
        self._pending_path_by_checksum: dict[int, str] = {}
        self.errors: dict[str, str] = {}
        self.metric = DEFAULT_METRIC
        self.embedded_count = 0

    def add_files(self, paths: Sequence[str], progress: Progress) -> list[str]:
        """Return the readable `paths`. Those that are not stored wait for `embed_pending_files`."""
        checksums = {}
        for path in paths:
            try:
                checksums[path] = compute_checksum(path)
            except CasebenchError as error:
                self.errors[path] = str(error)
        stored_embeddings, stored_metric = self._store.read_embeddings(set(checksums.values()))
        self._embedding_by_checksum |= stored_embeddings
        self.metric = stored_metric or self.metric
        new_paths = [path for path in checksums if checksums[path] not in self._embedding_by_checksum]
        for count, path in enumerate(new_paths, 1):
            try:
                read_image(Path(path))
                self._pending_path_by_checksum.setdefault(checksums[path], path)
            except CasebenchError as error:
                self.errors[path] = str(error)
            if len(new_paths) > IMAGES_PER_TRANSACTION:
                progress("Checking images", count, len(new_paths))
        self._checksum_by_path |= checksums
        return [path for path in paths if path not in self.errors]

    def embed_pending_files(self, progress: Progress) -> None:
        def report_progress(offset: int, description: str, completed: int, _total: int) -> None:
            progress(description, offset + completed, len(self._pending_path_by_checksum))

        for chunk in batched(self._pending_path_by_checksum.items(), IMAGES_PER_TRANSACTION, strict=False):
            embedder = self._load_embedder()
            self.metric = embedder.metric or DEFAULT_METRIC
            paths = [Path(path) for _, path in chunk]
            rows = embedder.embed(paths, partial(report_progress, self.embedded_count), False)
            embeddings = {checksum: row for (checksum, _), row in zip(chunk, rows, strict=True)}
            self._embedding_by_checksum |= embeddings
            self.embedded_count += len(chunk)
            # A file that was replaced meanwhile must not be stored under its former checksum.
            self._store.write_embeddings(
                {key: embeddings[key] for key, path in chunk if compute_checksum(path) == key}, self.metric
            )

    def get_embeddings(self, paths: Iterable[str]) -> np.ndarray:
        return np.array([self._embedding_by_checksum[self._checksum_by_path[path]] for path in paths])
