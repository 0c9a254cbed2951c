"""Pack a finished LoRA run into an adapter, and calibrate its thresholds on validation data.

python -m scripts.pack_model RUN OUTPUT_DIRECTORY --val-dataset PATH --description TEXT
"""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import save

import casebench
from casebench.core.errors import CasebenchError
from casebench.core.output_paths import check_output_paths
from casebench.datasets.dataset import Dataset
from casebench.inference.base import compute_max_error, compute_median_distance
from casebench.inference.calibration import CALIBRATION_FILE, Calibration, Threshold
from casebench.methods.lineage import CHECKSUMS_KEY, compute_weights_digest, read_lineage
from casebench.methods.nn.adapter import extract_adapter
from casebench.methods.run import RUN_METADATA_FILE, WEIGHTS_FILE, Run, read_finished_run

MAX_ADAPTER_BYTES = 8_000_000
FALSE_ACCEPT_RATES = (0.01, 0.001, 0.0001)
CHECKED_IMAGE_COUNT = 32
MAX_RELATIVE_ERROR = 0.005  # of an embedding, as a fraction of the median distance between images


def pack_model(
    run_directory: Path, output_directory: Path, dataset_path: Path, description: str, force: bool = False
) -> None:
    """Write the adapter, its run.json and its calibration to `output_directory`, if every check passes."""
    run = read_finished_run(run_directory)
    dataset = casebench.load_dataset(dataset_path)
    file_names = (WEIGHTS_FILE, RUN_METADATA_FILE, CALIBRATION_FILE)
    existing_files = [path for name in file_names if (path := output_directory / name).exists()]
    check_output_paths(files=existing_files, inputs=[run_directory], force=force)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_adapter(run, directory)
        check_embeddings(run_directory, directory, dataset)
        calibration = calibrate_thresholds(directory, dataset, description)
        (directory / CALIBRATION_FILE).write_bytes(calibration.to_json())
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in file_names:
            shutil.copyfile(directory / name, output_directory / name)


def write_adapter(run: Run, directory: Path) -> None:
    tensors = extract_adapter(run)
    if lineage := read_lineage(run.folder):
        tensors[CHECKSUMS_KEY] = torch.tensor(lineage.image_checksums)
    content = save(tensors)
    if len(content) > MAX_ADAPTER_BYTES:
        raise CasebenchError(
            f"{run.folder} packs to {len(content):,} bytes, over the limit of {MAX_ADAPTER_BYTES:,}. "
            "Train from the pretrained backbone, with a lora_rank of 32 or less."
        )
    (directory / WEIGHTS_FILE).write_bytes(content)
    settings = replace(run.settings, weights=Path(run.settings.weights).name)  # no local path is published
    (directory / RUN_METADATA_FILE).write_bytes(replace(run, settings=settings, inputs={}).to_json())
    print(f"The adapter has {len(content):,} bytes.")


def check_embeddings(run_directory: Path, adapter_directory: Path, dataset: Dataset) -> None:
    """Raise unless the adapter reproduces the run's embeddings of a sample of the queries of `dataset`."""
    names = dataset.queries["path"]
    paths = [dataset.root / name for name in names.sample(min(CHECKED_IMAGE_COUNT, len(names)), seed=0)]
    expected = casebench.embed_images(run_directory, paths, precision="fp32")
    actual = casebench.embed_images(adapter_directory, paths, precision="fp32")
    error = np.divide(compute_max_error(actual, expected), compute_median_distance(expected))
    message = f"The adapter moves an embedding by up to {error:.3%} of the distance between images."
    if not error <= MAX_RELATIVE_ERROR:
        raise CasebenchError(f"{message} The limit is {MAX_RELATIVE_ERROR:.1%}.")
    print(message)


def calibrate_thresholds(directory: Path, dataset: Dataset, description: str) -> Calibration:
    """Return the thresholds of the model in `directory`. `embed` rejects identities that it trained on."""
    submission = casebench.embed(directory, dataset, directory / "validation.npz", precision="fp32")
    result = casebench.evaluate(submission, dataset, verification=FALSE_ACCEPT_RATES)[0]
    print(f"On the validation data, rank-1 is {result.rank1:.1%} and mAP is {result.mAP:.1%}.")
    verification = result.verification
    assert verification is not None
    thresholds = [
        Threshold(point.threshold, point.false_accept_rate, point.true_accept_rate)
        for point in verification.points
        if point.task == "verification"
    ]
    return Calibration(
        weights_digest=compute_weights_digest(directory),
        data=description,
        genuine_pair_count=verification.genuine_pairs,
        impostor_pair_count=verification.impostor_pairs,
        thresholds=thresholds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--val-dataset", type=Path, required=True, help="Its queries and gallery are scored.")
    parser.add_argument("--description", required=True, help="Of the validation data, for the card.")
    parser.add_argument("--force", action="store_true", help="Replace the model in the output directory.")
    args = parser.parse_args()
    try:
        pack_model(args.run, args.output_directory, args.val_dataset, args.description, args.force)
    except CasebenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
