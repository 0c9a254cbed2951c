"""A seeded mutation fuzzer for user-supplied files.

    PYTHONPATH=tests python tests/robustness/fuzz.py TARGET [--seconds 180] [--cases N] [--first 0]

Each case must return a valid result or raise CasebenchError, within a time and memory limit. A case depends
only on its index, so `--first N --cases 1 --keep DIRECTORY` reproduces it and keeps its files. Linux and
macOS only.
"""

import argparse
import faulthandler
import gzip
import io
import json
import os
import random
import resource
import shutil
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from helpers.fake_smpl import build_model_arrays, dump_python2_pickle, generate_walk, write_clip
from helpers.fuzzing import mutate_arrays, mutate_bytes, mutate_json, mutate_lines
from PIL import Image
from scipy.io import savemat

import casebench
from casebench.datasets.images import read_image, read_labels

CASE_TIMEOUT_SECONDS = 60  # the first case may compile the renderer
MAX_MEMORY_BYTES = 4 * 2**30
TINY_RENDER_OPTIONS = {"identities": 2, "views": 2, "poses": 2, "size": (16, 32), "workers": 1}


def capture_bytes(write):
    """Return the bytes that `write(file)` writes."""
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def encode_npz(arrays):
    return capture_bytes(lambda file: np.savez(file, **arrays))


def encode_mat(arrays):
    return capture_bytes(lambda file: savemat(file, arrays))


def encode_parquet(arrays):
    return capture_bytes(pl.DataFrame(arrays).write_parquet)


def encode_with_mutation(rng, encode, arrays):
    if rng.random() < 0.1:  # without valid cases, a reader that rejects everything would pass
        return encode(arrays)
    if rng.random() < 0.7:
        with suppress(Exception, pl.exceptions.PanicException):  # the format cannot hold the mutated array
            return encode(mutate_arrays(rng, arrays))
    return mutate_bytes(rng, encode(arrays))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def check_scores(results):
    for result in results:
        assert all(score is None or 0 <= score <= 1 for score in (result.rank1, result.mAP))


def build_submission_target(fixture_directory):
    summary = casebench.render_smpl(fixture_directory, **TINY_RENDER_OPTIONS | {"identities": 6})
    dataset = casebench.load_dataset(summary.folder)
    queries = [Path(path).name for path in dataset.queries["path"]]
    gallery = [Path(path).name for path in dataset.gallery["path"]]
    names = queries + gallery
    features = np.random.default_rng(0).normal(size=(12, 3)).round(3)
    named_features = list(zip(names, features.tolist(), strict=True))
    pairs = [(query, name, rank) for query in queries for rank, name in enumerate(gallery, 1)]
    csv_seeds = [
        ["query,ranking", *(f"{query},{' '.join(gallery)}" for query in queries)],
        ["query,ranking", *(f'{query},"{gallery}"' for query in queries)],
        ["query,1,2,3", *(",".join([query, *gallery[:3]]) for query in queries)],
        [
            "method,query,gallery,distance",
            *(f"m,{query},{name},{rank / 7:.3f}" for query, name, rank in pairs),
        ],
        ["query;gallery;rank", *(f"{query};{name};{rank}" for query, name, rank in pairs)],
        ["image,f0,f1,f2", *(",".join([name, *map(str, row)]) for name, row in named_features)],
        [",embedding", *(f'{name},"{row}"' for name, row in named_features)],
    ]
    mat_variables = {
        f"{split}_{suffix}": np.array(values)
        for split, images, rows in (
            ("query", dataset.queries, features[:6]),
            ("gallery", dataset.gallery, features[6:]),
        )
        for suffix, values in (("f", rows), ("label", images["identity"]), ("cam", images["camera"]))
    }
    embedding_arrays = {"image": names, "embedding": features}
    matrix_arrays = {"query": queries, "gallery": gallery, "distance": features[:6] @ features[6:].T}
    binary_seeds = [
        ("s.npz", encode_npz, embedding_arrays | {"metric": "cosine", "format_version": 1}),
        ("s.npz", encode_npz, matrix_arrays),
        ("s.mat", encode_mat, mat_variables),
        ("s.parquet", encode_parquet, embedding_arrays),
    ]

    def run_case(rng, directory):
        if rng.random() < 0.65:
            name = "s.csv"
            content = mutate_lines(rng, "\n".join(rng.choice(csv_seeds)).encode())
            if rng.random() < 0.1:
                name = "s.csv.gz"
                content = gzip.compress(content, mtime=0)
        else:
            name, encode, arrays = rng.choice(binary_seeds)
            content = encode_with_mutation(rng, encode, arrays)
        path = write_file(directory / name, content)
        check_scores(casebench.evaluate(path, None if name == "s.mat" and rng.random() < 0.5 else dataset))

    return run_case


def build_manifest_target(fixture_directory):
    options = TINY_RENDER_OPTIONS | {"realism": "all"}
    dataset = casebench.load_dataset(casebench.render_smpl(fixture_directory / "dataset", **options).folder)
    paths = dataset.images["path"].to_list()
    submission_path = fixture_directory / "s.csv"
    casebench.write_embeddings(submission_path, paths, np.eye(len(paths)))

    def run_case(rng, directory):
        shutil.copytree(dataset.root, directory, dirs_exist_ok=True)
        name, mutate = rng.choice([("manifest.csv", mutate_lines)] * 2 + [("dataset.json", mutate_json)])
        write_file(directory / name, mutate(rng, (directory / name).read_bytes()))
        match rng.choice(["count", "score", "score as CSV", "mesh", "mesh", "force", "resume", "grey"]):
            case "count":
                casebench.load_dataset(directory).count_splits()
            case "score":
                check_scores(casebench.evaluate(submission_path, directory))
            case "score as CSV":
                (directory / "dataset.json").unlink()
                check_scores(casebench.evaluate(submission_path, directory))
            case "mesh":
                casebench.export_mesh(directory / rng.choice(paths), directory / "mesh.glb")
            case "grey":
                casebench.make_grey(directory, directory.with_name("grey"), "query")
            case operation:
                casebench.render_smpl(directory, **options, seed=int(operation == "force"), force=True)

    return run_case


def build_file_name_target(fixture_directory):
    layouts = [
        [
            "query/0001_c1s1_001051_00.jpg",
            "bounding_box_test/-1_c2s1_000001_00.jpg",
            "bounding_box_train/10002_c3s1_000001_00.jpg",
        ],
        ["query/0005_c2_f0046985.jpg", "bounding_box_test/0005_c1_f0046986.jpg"],
        ["query/001_1_c4_015855.png", "test/001_2_c3_015856.png", "train/002_1_c1_000001.png"],
        ["query/0001-02-03-04.jpg", "gallery/0001-01-01-04.jpg"],
        [
            "rgb/test/A/001/cropped_rgb010.jpg",
            "rgb/test/C/001/cropped_rgb011.jpg",
            "rgb/train/092/A_cropped_rgb010.jpg",
        ],
        ["cam3/0006/0001.jpg", "cam1/0006/0001.jpg", "exp/test_id.txt"],
        ["list_query.txt", "list_gallery.txt"],
    ]
    list_contents = {
        "test_id.txt": b"6,10,17",
        "list_query.txt": b"0000/0000_009_01_0303morning_0019_2.jpg 0\n",
        "list_gallery.txt": b"0000/0000_001_02_0303noon_0001_0.jpg 0\n",
    }

    def run_case(rng, directory):
        layout = rng.choice(layouts)
        for name in layout:
            content = list_contents.get(Path(name).name, b"")
            write_file(directory / name, mutate_bytes(rng, content) if rng.random() < 0.5 else content)
        original_name = rng.choice(layout)
        mutated_name = os.fsdecode(mutate_bytes(rng, original_name.encode())).replace("..", "_").lstrip("/")
        with suppress(OSError, ValueError):  # not a valid file name
            write_file(directory / mutated_name, b"")
            if rng.random() < 0.5:
                (directory / original_name).unlink()
        dataset = casebench.load_dataset(directory)
        assert dataset.fingerprint
        assert dataset.count_splits()["images"].sum() == len(dataset.images)
        assert not dataset.images["identity"].has_nulls()

    return run_case


def build_body_model_target(fixture_directory):
    arrays = build_model_arrays("smpl", "male")
    arrays |= {"shapedirs": arrays["shapedirs"][..., :10], "posedirs": arrays["posedirs"].astype("f4")}

    def run_case(rng, directory):
        name, encode = rng.choice([("SMPL_MALE.npz", encode_npz), ("SMPL_MALE.pkl", dump_python2_pickle)])
        model_path = write_file(directory / name, encode_with_mutation(rng, encode, arrays))
        casebench.render_smpl(
            directory / "dataset",
            **TINY_RENDER_OPTIONS,
            smpl=model_path,
            realism="bags,hats",
            labels="parts,keypoints",
        )

    return run_case


def build_motion_target(fixture_directory):
    clips = [
        dict(np.load(write_clip(fixture_directory / name, *generate_walk()), allow_pickle=True))
        for name in ("a_poses.npz", "a_stageii.npz")
    ]
    label = {"act_cat": ["walk"], "start_t": 0, "end_t": 3}
    babel_json = json.dumps({"1": {"feat_p": "Lab/s/a_poses.npz", "frame_ann": {"labels": [label]}}}).encode()

    def run_case(rng, directory):
        clip = rng.choice(clips)
        if rng.random() < 0.25:
            babel_path = write_file(directory / "train.json", mutate_json(rng, babel_json))
            content = encode_npz(clip)
        else:
            babel_path = None
            content = encode_with_mutation(rng, encode_npz, clip)
        write_file(directory / "amass/s/a_poses.npz", content)
        casebench.render_smpl(
            directory / "dataset", **TINY_RENDER_OPTIONS, amass=directory / "amass", babel=babel_path
        )

    return run_case


def build_image_target(fixture_directory):
    source_image = Image.fromarray(np.random.default_rng(0).integers(0, 7, (24, 12), np.uint8))
    exif = Image.Exif()
    exif.update({274: 6, 271: "maker"})  # Orientation and Make

    def encode_image(image_format, mode):
        return capture_bytes(lambda file: source_image.convert(mode).save(file, image_format, exif=exif))

    seeds = [
        encode_image(image_format, mode)
        for image_format in ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
        for mode in ("L", "RGB")
    ]

    def run_case(rng, directory):
        path = write_file(directory / "a.jpg", mutate_bytes(rng, rng.choice(seeds)))
        if rng.random() < 0.3:
            assert read_labels(path).ndim == 2
        else:
            image = read_image(path, rng.choice([None, (4, 4)]))
            assert image.dtype == np.uint8
            assert image.shape[2] == 3
            assert image.size

    return run_case


TARGET_BUILDERS = {
    "submissions": build_submission_target,
    "manifests": build_manifest_target,
    "names": build_file_name_target,
    "bodies": build_body_model_target,
    "motions": build_motion_target,
    "images": build_image_target,
}


def run_fuzzer(target, case_indices, timeout_seconds, working_directory):
    """Return the count of each outcome, and the first failing case for each exception type and location."""
    run_case = TARGET_BUILDERS[target](working_directory / "fixtures")
    case_directory = working_directory / "case"
    outcome_counts = Counter()
    failures = {}
    deadline = time.monotonic() + timeout_seconds
    for case_index in case_indices:
        if time.monotonic() > deadline:
            break
        shutil.rmtree(case_directory, ignore_errors=True)
        (case_directory / "files").mkdir(parents=True)
        (working_directory / "case_index").write_text(str(case_index))  # survives a crash or a hang
        faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        try:
            with warnings.catch_warnings(action="ignore"):
                run_case(random.Random(f"{target} {case_index}"), case_directory / "files")
            outcome_counts["accepted"] += 1
        except casebench.CasebenchError:
            outcome_counts["rejected"] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a Polars panic is not an Exception
            outcome_counts["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in frames[::-1] if "casebench/" in frame.filename), frames[-1])
            signature = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            failures.setdefault(signature, f"case {case_index}: {str(error)[:200]!a}")
        finally:
            faulthandler.cancel_dump_traceback_later()
    return outcome_counts, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGET_BUILDERS)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with TemporaryDirectory() as temporary_directory:
        os.environ["XDG_CACHE_HOME"] = temporary_directory
        working_directory = args.keep or Path(temporary_directory)
        working_directory.mkdir(parents=True, exist_ok=True)
        case_indices = range(args.first, args.first + args.cases)
        outcome_counts, failures = run_fuzzer(args.target, case_indices, args.seconds, working_directory)
    print(args.target, dict(outcome_counts))  # noqa: T201
    for signature, first_case in failures.items():
        print(f"  {signature}, {first_case}")  # noqa: T201
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
