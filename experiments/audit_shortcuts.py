"""Check that the audit passes SMPL-reID and detects injected shortcuts, by exact labels and by the parser.

python -m experiments.audit_shortcuts [--seeds 5]
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import casebench

SHORTCUT_OPTIONS = {
    "one background per identity": {"backdrop_per_identity": True},
    "unchanged clothes": {"change": "none"},
}
AFFECTED_IDENTITY_COUNTS = (5, 10)  # of 50


def render_test_dataset(directory: Path, **render_options) -> casebench.Dataset:
    """Return a test partition with absolute paths, and without the outfit labels that reveal a shortcut."""
    casebench.render_smpl(directory, train_identities=0, labels="parts", **render_options)
    dataset = casebench.load_dataset(directory)
    absolute_paths = {column: f"{directory}/" + pl.col(column) for column in ("path", "parts_path")}
    return replace(dataset, images=dataset.images.drop("outfit").with_columns(**absolute_paths))


def print_audits(title: str, datasets: list[casebench.Dataset]) -> None:
    for use_parser in (False, True):
        audits = [casebench.audit(dataset, parser=use_parser) for dataset in datasets]
        print(f"{title}, by {audits[0].regions}")
        for name in audits[0].cues:
            cues = [audit.cues[name] for audit in audits]
            rank1, mean_ap = 100 * np.mean([(cue.rank1, cue.mAP) for cue in cues], axis=0)
            status_counts = dict(Counter(cue.verdict for cue in cues))
            print(f"  {name:15} {rank1:4.1f} / {mean_ap:4.1f}  {status_counts}", flush=True)


def run_experiment(directory: Path, seed_count: int) -> None:
    clean_datasets = [render_test_dataset(directory / str(seed), seed=seed) for seed in range(seed_count)]
    print_audits(f"default, seeds 0 to {seed_count - 1}", clean_datasets)
    for title, render_options in SHORTCUT_OPTIONS.items():
        dataset = render_test_dataset(directory / title, **render_options)
        print_audits(title, [dataset])
        for identity_count in AFFECTED_IDENTITY_COUNTS:
            is_affected = pl.col("identity") <= identity_count
            images = pl.concat(
                [dataset.images.filter(is_affected), clean_datasets[0].images.remove(is_affected)]
            )
            print_audits(f"{title} for {identity_count} identities", [replace(dataset, images=images)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    with TemporaryDirectory() as temporary_directory:
        run_experiment(Path(temporary_directory), parser.parse_args().seeds)
