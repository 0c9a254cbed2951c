"""Small trees of empty files in the published layouts. Each writer returns the identity of every image."""

from itertools import product

import numpy as np
from helpers.scoring import create_empty_files
from scipy.io import savemat

IDENTITIES_BY_SPLIT = {
    "train": range(1, 4),
    "val": range(4, 7),
    "query": range(11, 35),
    "gallery": range(12, 37),
}


def sample_embeddings(identity_by_path):
    """Return an embedding for each path: a centre for its identity, plus noise."""
    rng = np.random.RandomState(0)  # its stream is frozen
    centres = {identity: rng.normal(size=8) for identity in sorted(set(identity_by_path.values()))}
    return {path: centres[identity_by_path[path]] + rng.normal(size=8) for path in sorted(identity_by_path)}


def _write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def _create_images(root, identity_by_path):
    create_empty_files(root, identity_by_path)
    return identity_by_path


def _iter_items(split, query_count=2, gallery_count=5):
    """Yield (identity, number, camera, outfit) for each image or tracklet of `split`."""
    numbers = range(1, 1 + query_count) if split == "query" else range(8, 8 + gallery_count)
    for identity, number in product(IDENTITIES_BY_SPLIT[split], numbers):
        yield identity, number, 1 + (identity + number) % 3, 1 + (identity // 2 + number) % 2


def write_celeb_reid(root):
    images = {
        f"train/{identity + 10}_{number}_0.jpg": -identity for identity, number, *_ in _iter_items("train")
    }
    for split in ("query", "gallery"):
        images |= {
            f"{split}/{identity}_{number}_0.jpg": identity for identity, number, *_ in _iter_items(split)
        }
    return _create_images(root, images)


def write_nkup(root):
    directories = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
    images = {
        f"{directory}/{identity:04}_D09{outfit:02}_C{camera:02}S01_{number:05}.jpg": identity
        for split, directory in directories.items()
        for identity, number, camera, outfit in _iter_items(split)
    }
    return _create_images(root, images)


def write_last(root):
    directories = [("train", "train/{:06}"), ("val", "val/query"), ("val", "val/gallery/{:06}")]
    directories += [("query", "test/query"), ("gallery", "test/gallery/{:06}")]
    images = {
        f"{directory.format(identity)}/{identity:06}_012_01066_{number:04}_01_{outfit:03}.jpg": identity
        for split, directory in directories
        for identity, number, _, outfit in _iter_items(split)
    }
    return _create_images(root, images | {"test/gallery/000000/000000_001_00001_0001_01_000.jpg": 0})


def write_deepchange(root):
    directories = [("train", "train-set"), ("val", "val-set-query"), ("val", "val-set-gallery")]
    images = {}
    for split, directory in [*directories, ("query", "test-set-query"), ("gallery", "test-set-gallery")]:
        lines = []
        for identity, number, camera, outfit in _iter_items(split):
            name = f"P{identity:04}_C{camera:02}_D{outfit:04}_{number:04}.jpg"
            lines.append(f"{name},{number % 4 + 4 * ('val-set-query' in directory)},0")
            images[f"{directory}/{name}"] = identity
        _write_lines(root / f"{directory}-bbox.txt", lines)
    return _create_images(root, images)


def write_chirla(root):
    images = {}
    for subset, (partition, split) in product(range(4), [("train", "gallery"), ("test", "query")]):
        for identity, number, camera, _ in _iter_items(split, query_count=1 + subset, gallery_count=2):
            is_unknown = partition == "test" and (identity > 32 or subset == 2)
            label = 32 - identity if is_unknown and identity > 32 else -identity if is_unknown else identity
            directory = f"{partition}/{partition}_{subset}/seq_020/imgs/camera_{camera}_2023-07-26-13_21_40"
            images[f"{directory}/{label}/frame_{number}.png"] = identity
    return _create_images(root, images)


def write_cuhk03(root):
    """`root` must be named images_detected or images_labeled."""
    rows = [
        (f"1_{identity:03}_{outfit}_{number:02}.png", identity, outfit, split)
        for split in ("gallery", "train", "query")
        for identity, number, _, outfit in _iter_items(split)
    ]
    names, identities, cameras, splits = (np.array(column)[:, None] for column in zip(*rows, strict=True))
    variables = {
        f"{split}_idx": 1 + np.argwhere(splits[:, 0] == split) for split in ("train", "query", "gallery")
    }
    variables |= {"filelist": names.astype(object), "labels": identities, "camId": cameras}
    images = _create_images(root, {name: identity for name, identity, *_ in rows})
    savemat(root.parent / f"cuhk03_new_protocol_config_{root.name.removeprefix('images_')}.mat", variables)
    return images


def write_regdb(root):
    images = {}
    for trial, partition, modality in product((1, 2), ("train", "test"), ("visible", "thermal")):
        identities = range(1 + (trial + (partition == "test")) % 2, 21, 2)
        lines = []
        for (label, identity), number in product(enumerate(identities), range(3)):
            path = f"{modality.title()}/{identity}/male_front_{modality[0]}_{number:05}_{identity}.bmp"
            lines.append(f"{path} {label}")
            images[path] = identity
        _write_lines(root / f"idx/{partition}_{modality}_{trial}.txt", lines)
    return _create_images(root, images)


def write_llcm(root):
    images = {}
    for modality, split in (("vis", "gallery"), ("nir", "query")):
        paths = {
            f"{modality}/{identity:04}/{identity:04}_c{camera:02}_s200656_f{number}_{modality}.jpg": identity
            for identity, number, camera, _ in _iter_items("train")
        }
        _write_lines(
            root / f"idx/train_{modality}.txt",
            [f"{path} {identity + 10}" for path, identity in paths.items()],
        )
        images |= paths | {
            f"test_{modality}/cam{2 * camera}/{identity:04}/{number}.jpg": identity
            for identity, number, camera, _ in _iter_items(split, query_count=5, gallery_count=8)
        }
    _write_lines(root / "idx/test_id.txt", [",".join(map(str, range(11, 36)))])
    _create_images(root, images)
    return {path: identity for path, identity in images.items() if identity != 36}  # it is in no list


def write_ccvid(root):
    images = {}
    for split in ("train", "query", "gallery"):
        lines = []
        for identity, number, _, outfit in _iter_items(split):
            directory = f"session{1 if split == 'query' else 2 + identity % 2}/{identity:03}_{number % 7:02}"
            lines.append(f"{directory}\t{identity:03}\tu{outfit}_l0_s0_c0_a0")
            images |= {f"{directory}/{frame:05}.jpg": identity for frame in range(1 + number % 3)}
        _write_lines(root / f"{split}.txt", lines)
    return _create_images(root, images)


def _write_frame_names(root, name_directory, partition, items, name_format):
    """Write a name file. Return its images, and the first and last line of each item, from 0."""
    images = {}
    line_ranges = []
    for identity, number, camera, outfit in items:
        first_line = len(images)
        prefix = "00-1" if identity == -1 else f"{identity:04}"
        for frame in range(1 + number % 3):
            images[
                f"bbox_{partition}/{prefix}/{prefix}{name_format.format(outfit, camera, number, frame)}"
            ] = identity
        line_ranges.append((first_line, len(images) - 1))
    _write_lines(name_directory / f"{partition}_name.txt", [path.rpartition("/")[2] for path in images])
    return _create_images(root, images), line_ranges


def _list_tracklets(extra_items=()):
    """Return the items of each partition, and the indices of the queries among the test items."""
    queries = list(_iter_items("query"))
    test_items = sorted([*queries, *_iter_items("gallery"), *extra_items])
    return {"train": list(_iter_items("train")), "test": test_items}, list(map(test_items.index, queries))


def write_mevid(root):
    items_by_partition, query_indices = _list_tracklets()
    images = {}
    for partition, items in items_by_partition.items():
        frames, line_ranges = _write_frame_names(root, root, partition, items, "O{:03}C{:03}T{:03}F{:05}.jpg")
        images |= frames
        rows = [
            (*lines, identity, outfit, camera)
            for lines, (identity, _, camera, outfit) in zip(line_ranges, items, strict=True)
        ]
        np.savetxt(
            root / f"track_{partition}_info.txt", [*rows, (5, 4, items[0][0], 1, 1)]
        )  # the last is empty
    np.savetxt(root / "query_IDX.txt", query_indices)
    return images


def write_mars(root):
    items_by_partition, query_indices = _list_tracklets([(-1, 1, 1, 1), (-1, 2, 2, 1), (0, 1, 1, 1)])
    images = {}
    for partition, items in items_by_partition.items():
        frames, line_ranges = _write_frame_names(
            root, root / "info", partition, items, "C{1}T{2:04}F{3:03}.jpg"
        )
        images |= frames
        rows = [
            (first + 1, last + 1, identity, camera)
            for (first, last), (identity, _, camera, _) in zip(line_ranges, items, strict=True)
        ]
        savemat(root / f"info/tracks_{partition}_info.mat", {f"track_{partition}_info": rows})
    savemat(root / "info/query_IDX.mat", {"query_IDX": np.array(query_indices) + 1})
    return images
