"""SMPL-reID's data card."""

import json
from collections.abc import Collection

import polars as pl

from casebench.datasets.constants import SPLIT_DIRECTORIES
from casebench.datasets.metadata import DatasetMetadata
from casebench.datasets.writer import ANIMATION_FILE
from casebench.geometry.mesh import Part
from casebench.people.limb_labels import LIMB_NAMES
from casebench.synthesis.smpl_reid.camera_network import CAMERA_COUNT
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.factors import QUERY_POSE_INTERVAL
from casebench.synthesis.smpl_reid.outfit_labels import OUTFIT_FACTORS
from casebench.synthesis.smpl_reid.tracklets import FRAME_RATE

CHANGE_DESCRIPTIONS = {
    "none": "keep one outfit in every view (the same-clothes control)",
    "colour": "keep their garments, but wear other colours and patterns in each view",
    "clothes": "wear another outfit in each view",
    "all": "have another outfit, skin, hair and gait in each view, so that only body shape is left",
}
OUTFIT_LABEL_TEXT = (
    "Two images of an identity have the same `outfit` label exactly when their garments, colours and "
    "patterns are equal. Market-1501's rule gives the clothes-changing score only if no outfit is in two "
    "cameras."
)
TRACKLET_TEXT = f"""
## Tracklets

![The first tracklets, side by side]({ANIMATION_FILE})

Each pose starts a tracklet: a walk past a fixed camera, at {FRAME_RATE} frames a second. Its images share a
`tracklet` label, and `frame` gives their order. `embed` and `evaluate` pool each tracklet's frames.
"""
LABEL_DESCRIPTIONS = {
    "parts": (
        "- `labels/parts/`: {parts}.\n"
        f"- `labels/limbs/`: {', '.join(f'{index} {name}' for index, name in enumerate(LIMB_NAMES))}.\n"
    ),
    "depth": "- `labels/depth/`: 16-bit millimetres along the camera's z axis; 0 is the backdrop.\n",
    "keypoints": (
        "- `labels/keypoints/`: SMPL's 22 body joints in pixels and in world metres, their visibility, "
        "and the camera's matrices in OpenCV's convention.\n"
    ),
    "silhouettes": "- `labels/silhouettes/`: 255 on the person, with their bag and hat, and 0 elsewhere.\n",
    "parameters": "- `labels/parameters/`: the body's model, shape and pose.\n",
}


def format_data_card(config: SmplReidConfig, metadata: DatasetMetadata) -> str:
    train_count = config.train_identities
    test_count = config.test_identities
    images_per_identity = config.images_per_identity
    query_poses = range(0, config.poses, QUERY_POSE_INTERVAL)
    query_count = test_count * config.views * len(query_poses) * config.frames
    training_text = (
        "never change clothes" if config.train_outfits == 1 else f"have {config.train_outfits} outfits each"
    )
    sampling_unit = "image" if config.frames == 1 else "tracklet"
    background_text = (
        "Each identity has one backdrop, as in the paper, **so a model can match on backdrops**."
        if config.backdrop_per_identity
        else f"Backdrop, light and framing are drawn for each {sampling_unit}, whoever it shows."
    )
    if "cameras" in config.variation and not config.backdrop_per_identity:
        background_text = (
            f"Each view is one of {CAMERA_COUNT} cameras, with its own backdrop, light and sensor."
        )
    change_text = f"Training people {training_text}. Test people {CHANGE_DESCRIPTIONS[config.change]}."
    if not test_count:
        change_text = f"Training people {training_text}. There are no test people."
    if "textures" in metadata.sources or config.factors.keys() & OUTFIT_FACTORS:
        change_text = OUTFIT_LABEL_TEXT
    accessories = [name for name in ("bag", "hat") if f"{name}s" in config.realism or name in config.factors]
    realism_text = ""
    if config.realism:
        realism_text = f"\nCamera realism, as drawn in the manifest: {', '.join(config.realism)}."
    if config.variation:
        realism_text += f"\nVariation of the scenes and the population: {', '.join(config.variation)}."
    if config.factors:
        realism_text += f"\nThese factor values override the above: `{json.dumps(config.factors)}`."
    return f"""\
# SMPL-reID

Rendered walkers for clothes-changing person re-identification, made by `casebench render-smpl` after the
design in "Learning Shape Representations for Clothing Variations in Person Re-Identification". **These are
not the paper's images, which we do not have, so scores are not comparable with the paper's.**

Edition `{metadata.edition}`, seed {metadata.seed}, fingerprint `{metadata.fingerprint}`.
Quote the edition and the fingerprint with any score.

![Test people on the left, training people on the right](preview.jpg)

| split | folder | identities | images |
| --- | --- | --- | --- |
| train | `bounding_box_train/` | {train_count:,} | {train_count * images_per_identity:,} |
| query | `query/` | {test_count:,} | {query_count:,} |
| gallery | `bounding_box_test/` | {test_count:,} | {test_count * images_per_identity - query_count:,} |

Each person is seen from {config.views} viewpoints in {config.poses} walking poses,
at {config.width}x{config.height} pixels.
{change_text}
{background_text}{realism_text}
{TRACKLET_TEXT * (config.frames > 1)}
## Protocol

The queries are these poses of each test view: {", ".join(map(str, query_poses))}.
Score by Market-1501's rule, which ignores gallery images of the query's own person and camera:
`casebench evaluate submissions.csv --dataset FOLDER`.
Tune on a set with another seed, never on this one's test half.

{_format_files_and_sources(config, metadata, accessories)}"""


def format_manifest_data_card(config: SmplReidConfig, metadata: DatasetMetadata, table: pl.DataFrame) -> str:
    """Return the data card of a dataset that was rendered from the user's rows in `table`."""
    split_lines = []
    for split, directory in SPLIT_DIRECTORIES.items():
        identities = table.filter(split=split)["identity"]
        split_lines.append(
            f"| {split} | `{directory}/` | {identities.n_unique():,} | {len(identities):,} |\n"
        )
    return f"""\
# SMPL-reID, from a custom manifest

Rendered by `casebench render-smpl --from-manifest`, at {config.width}x{config.height} pixels.
Edition `{metadata.edition}`, fingerprint `{metadata.fingerprint}`. Quote both with any score.
{OUTFIT_LABEL_TEXT}

![One identity in each row](preview.jpg)

| split | directory | identities | images |
| --- | --- | --- | --- |
{"".join(split_lines)}{TRACKLET_TEXT * ("tracklet" in table)}
{_format_files_and_sources(config, metadata, table.columns)}"""


def _format_files_and_sources(
    config: SmplReidConfig, metadata: DatasetMetadata, factor_names: Collection[str]
) -> str:
    """Return the last two sections. `factor_names` includes "bag" and "hat" if the manifest does."""
    absent_parts = [part for part in (Part.BAG, Part.HAT) if part.name.lower() not in factor_names]
    parts_text = ", ".join(f"{part} {part.name.lower()}" for part in Part if part not in absent_parts)
    source_lines = [f"- {name.capitalize()}: {text}.\n" for name, text in metadata.sources.items()]
    return f"""\
## Files

- `manifest.csv`: each image's path, split, identity, camera and outfit, then every other drawn factor.
- `dataset.json`: the format's version, the recipe and the sources.
{"".join(LABEL_DESCRIPTIONS[label].format(parts=parts_text) for label in config.labels)}
## Sources and terms

{"".join(source_lines)}- Renderer: {config.renderer}.

The built-in sources show no real person and put no restriction on the images.
Any other source keeps its own terms: SMPL and AMASS are for non-commercial research only.
"""
