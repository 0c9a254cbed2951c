"""The search index on disk: one SQLite file for each model, with embeddings keyed by image checksum."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

INDEX_DIRECTORY = "search-1"  # ends in the format version
LOCK_TIMEOUT = 30  # seconds
EMBEDDING_DTYPE = np.dtype("<f4")
SCHEMA = """
CREATE TABLE IF NOT EXISTS embeddings (checksum BLOB PRIMARY KEY, embedding BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS model (id INTEGER PRIMARY KEY, metric TEXT NOT NULL);
"""


class EmbeddingStore:
    """A best-effort cache. After an error it calls `log` and stores nothing, as with `model_digest` None."""

    def __init__(self, model_digest: str | None, log: Callable[[str], None]) -> None:
        self._path: Path | None = None
        if model_digest:
            self._path = user_cache_path("casebench") / INDEX_DIRECTORY / f"{model_digest}.sqlite"
        self._log = log

    def read_embeddings(self, checksums: Iterable[int]) -> tuple[dict[int, np.ndarray], str | None]:
        """Return the stored embeddings among `checksums`, and the model's metric if any is stored."""
        if self._path is None or not self._path.is_file():
            return {}, None
        with self._handle_errors(self._path), _open_transaction(self._path) as connection:
            embeddings = {}
            for checksum in checksums:
                query = "SELECT embedding FROM embeddings WHERE checksum = ?"
                if row := connection.execute(query, (checksum.to_bytes(8),)).fetchone():
                    embeddings[checksum] = np.frombuffer(row[0], EMBEDDING_DTYPE)
            [metric] = connection.execute("SELECT max(metric) FROM model").fetchone()
            return embeddings, metric
        return {}, None

    def write_embeddings(self, embeddings: dict[int, np.ndarray], metric: str) -> None:
        if self._path is None:
            return
        rows = ((key.to_bytes(8), row.astype(EMBEDDING_DTYPE).tobytes()) for key, row in embeddings.items())
        with self._handle_errors(self._path), _open_transaction(self._path) as connection:
            connection.execute("REPLACE INTO model VALUES (0, ?)", (metric,))
            connection.executemany("REPLACE INTO embeddings VALUES (?, ?)", rows)

    @contextmanager
    def _handle_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            # Exactly this type means a damaged file. The next write then creates a new one.
            if type(error) is sqlite3.DatabaseError and _delete_file(path):
                self._log(f"Deleted the damaged search index {path} ({error}).")
            else:
                self._log(f"Cannot use the search index {path} ({error}), so embeddings are not cached.")
                self._path = None


@contextmanager
def _open_transaction(path: Path) -> Iterator[sqlite3.Connection]:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)  # embeddings of people are personal data
    with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT)) as connection, connection:
        connection.executescript(f"{SCHEMA}BEGIN;")
        yield connection


def _delete_file(path: Path) -> bool:
    """Return whether `path` was deleted."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
