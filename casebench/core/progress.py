"""The callback through which library code reports progress without printing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a task's description, its completed item count and its total item count."""


def ignore_progress(description: str, completed: int, total: int) -> None:
    """Discard a progress update."""
