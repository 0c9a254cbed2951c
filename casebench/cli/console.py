"""Terminal output. Commands print through `echo`, so that user text cannot control the terminal."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from casebench.core.errors import escape_control_characters
from casebench.core.progress import Progress
from casebench.synthesis.summary import GenerationSummary

# The sequences that commands produce with `click.style`. None of them hides text or moves the cursor.
_STYLE_SEQUENCES = (
    click.style("", fg="red", bold=True, reset=False),
    click.style("", bold=True, reset=False),
    click.style("", dim=True, reset=False),
    click.style("", dim=False, reset=False),
    click.style(""),
)
_STYLE_PATTERN = re.compile(f"({'|'.join(map(re.escape, _STYLE_SEQUENCES))})")


def echo(text: str = "", *, err: bool = False, bold: bool = False) -> None:
    """Print `text` as `click.echo` does, escaping every control character outside `_STYLE_SEQUENCES`."""
    escaped_text = "".join(
        segment if segment in _STYLE_SEQUENCES else escape_control_characters(segment)
        for segment in _STYLE_PATTERN.split(text)
    )
    click.echo(click.style(escaped_text, bold=True) if bold else escaped_text, err=err)


@contextmanager
def open_progress_bar() -> Iterator[Progress]:
    """Yield a progress callback that displays one bar per description."""
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
    )
    task_ids: dict[str, progress.TaskID] = {}

    def update_progress(description: str, completed: int, total: int) -> None:
        if description not in task_ids:
            display.start()
            task_ids[description] = display.add_task(escape_control_characters(description))
        display.update(task_ids[description], completed=completed, total=total)

    try:
        yield update_progress
    finally:
        if task_ids:
            display.stop()


def print_generation_summary(summary: GenerationSummary) -> None:
    for note in summary.notes:
        echo(note, err=True)
    directory = Path(click.format_filename(summary.folder))
    existing_count = summary.images - summary.new_images
    existing_text = f" ({existing_count:,} were there already)" if existing_count else ""
    echo(
        f"{directory}: {summary.images:,} images{existing_text}, "
        f"edition {summary.edition}, fingerprint {summary.fingerprint}.\n"
        f"See {directory / 'preview.jpg'} and {directory / 'README.md'}."
    )
