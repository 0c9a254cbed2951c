"""Sampling of SMPL-reID's factors. A factor can correlate only with what its RNG is keyed on."""

from collections.abc import Collection, Iterable
from functools import partial

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.people.appearance import sample_appearances
from casebench.people.body import IdentityBatch
from casebench.people.outfit import COMMON_WARDROBE, VARIED_WARDROBE, sample_bags, sample_hats, sample_outfits
from casebench.render.camera import sample_box_errors, sample_camera_parameters
from casebench.render.lighting import sample_lights
from casebench.render.occluders import sample_occluders
from casebench.render.sensor import sample_blur, sample_noise, sample_resolution
from casebench.synthesis.smpl_reid.camera_network import assign_cameras, sample_network_factors
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.factor_overrides import parse_override
from casebench.synthesis.smpl_reid.factor_table import DECIMALS, EFFECT_FACTORS, FACTORS, GROUP_BY_FACTOR
from casebench.synthesis.smpl_reid.outfit_labels import OUTFIT_FACTORS, relabel_outfits
from casebench.synthesis.smpl_reid.sources import SOURCE_FACTORS, Sources
from casebench.synthesis.smpl_reid.tracklets import expand_tracklets, sample_cadences

QUERY_POSE_INTERVAL = 5  # poses 0, 5, ... of each test view are queries


def sample_factors(
    config: SmplReidConfig, sources: Sources, partition: str, identity_indices: range
) -> Columns:
    """Return one row per image of `identity_indices`, zero-based within the "train" or "test" partition."""
    identity_index, view, pose = np.indices((len(identity_indices), config.views, config.poses)).reshape(
        3, -1
    )
    identity_index = identity_indices.start + identity_indices.step * identity_index
    if partition == "test":  # numbered first, so that no training option renames a test image
        identity = identity_index + 1
        change = config.change
        split = np.where(pose % QUERY_POSE_INTERVAL == 0, "query", "gallery")
        outfit = view * (change != "none")
    else:
        identity = identity_index + 1 + config.test_identities
        change = config.change.replace("none", "clothes")
        split = np.full(len(identity_index), "train")
        outfit = (view * config.poses + pose) * config.train_outfits // (config.views * config.poses)

    # Each (identity, outfit) group is sampled once, then repeated for its images.
    group_starts = np.flatnonzero(np.r_[True, (np.diff(identity_index) != 0) | (np.diff(outfit) != 0)])
    group_sizes = np.diff(group_starts, append=len(identity_index))
    group_outfit = outfit[group_starts]
    identity_rng = KeyedRng(config.seed, partition, identity_index[group_starts])
    identity_batch = IdentityBatch(
        config.seed, partition, config.get_identity_count(partition), identity_index[group_starts]
    )
    body_columns = sources.bodies.sample_parameters(identity_rng.fold_in("build"), identity_batch)
    appearance_index = group_outfit * (change == "all")
    garment_rng = identity_rng.fold_in("garments", group_outfit * (change != "colour"))
    colour_rng = identity_rng.fold_in("colours", group_outfit)
    implied_effects = [
        effect
        for effect, (switches, _) in EFFECT_FACTORS.items()
        if effect not in config.realism and config.factors.keys() & switches
    ]
    effects = (*config.realism, *config.variation, *implied_effects)
    look_alike = "look-alikes" in effects
    if look_alike and "bmi" in body_columns:  # a narrower range, with a median of 22
        body_columns["bmi"] = 18 + 0.6 * (body_columns["bmi"] - 18)
    wardrobe = COMMON_WARDROBE if look_alike else VARIED_WARDROBE
    group_columns = {
        **body_columns,
        **sample_appearances(
            identity_rng.fold_in("appearance", appearance_index), body_columns["sex"], look_alike
        ),
        **sources.motion.sample_parameters(identity_rng.fold_in("gait", appearance_index), identity_batch),
        **sample_outfits(garment_rng, colour_rng, body_columns["sex"], wardrobe),
        **(sample_bags(garment_rng, colour_rng) if "bags" in effects else {}),
        **(sample_hats(garment_rng, colour_rng, wardrobe) if "hats" in effects else {}),
        **(sources.textures.sample_parameters(colour_rng) if sources.textures else {}),
    }

    if config.frames > 1:
        group_columns |= sample_cadences(identity_rng.fold_in("gait", appearance_index))

    # With several frames, these are the rows of tracklets until they are expanded below.
    image_rng = KeyedRng(config.seed, partition, identity_index, view, pose)
    camera = view
    camera_rng = image_rng  # without a camera network, every image has its own scene and resolution
    if "cameras" in effects:
        camera = assign_cameras(KeyedRng(config.seed, partition, identity_index), view)
        camera_rng = KeyedRng(config.seed, partition, "camera", camera)
    background_rng = (
        KeyedRng(config.seed, partition, identity_index) if config.backdrop_per_identity else camera_rng
    )
    camera_columns = sample_camera_parameters(image_rng.fold_in("shot"), 360 * view / config.views)
    columns = {
        "split": split,
        "identity": identity,
        "camera": camera + 1,
        "outfit": outfit,
        "pose": pose,
        "phase": pose / config.poses if config.frames == 1 else image_rng.uniform("first phase"),
        **{name: np.repeat(values, group_sizes) for name, values in group_columns.items()},
        **camera_columns,
        **sample_lights(image_rng.fold_in("light"), camera_columns["azimuth"]),
        **sources.backdrops.sample_parameters(background_rng.fold_in("backdrop")),
    }
    if "cameras" in effects:
        columns |= sample_network_factors(camera_rng, image_rng.fold_in("cameras"))
        if "backdrop_shift" in columns and not config.backdrop_per_identity:
            columns["backdrop_shift"] = image_rng.uniform("position in the scene")
    columns |= _sample_image_effects(effects, image_rng, camera_rng, config.height)
    # Setting `noise` must not enable `jpeg_quality`, nor `defocus` enable `motion_blur`.
    for effect in implied_effects:
        for name in EFFECT_FACTORS[effect][0]:
            columns[name] = np.full(len(identity), FACTORS[name].default)

    rng_by_group = {
        "body": identity_rng,
        "appearance": identity_rng.fold_in("appearance", appearance_index),
        "gait": identity_rng.fold_in("gait", appearance_index),
        "garments": garment_rng,
        "colours": colour_rng,
        "image": image_rng,
        "background": background_rng,
    }
    for name, value in config.factors.items():
        if name not in columns and FACTORS[name].default is None:
            raise CasebenchError(
                f"The factor {name} is set, but is not a manifest column with these --smpl, --amass, "
                "--shapes and --backgrounds options. Remove it, or change them."
            )
        group = GROUP_BY_FACTOR[name]
        values = parse_override(name, value).sample_values(rng_by_group[group])
        columns[name] = values if group in ("image", "background") else np.repeat(values, group_sizes)
    if config.factors.keys() & SOURCE_FACTORS:
        try:
            for row in _select_rows(
                columns, SOURCE_FACTORS, slice(None) if "backdrop" in config.factors else group_starts
            ):
                sources.check_row(row)
        except ValueError as error:
            raise CasebenchError(f"The factor {error}.") from None
    if sources.textures or config.factors.keys() & OUTFIT_FACTORS:
        group_rows = _select_rows(columns, ("identity", "outfit", *OUTFIT_FACTORS), group_starts)
        columns["outfit"] = np.repeat(relabel_outfits(group_rows), group_sizes)
    if config.frames > 1:
        tracklet_ids = ((identity - 1) * config.views + view) * config.poses + pose
        columns = expand_tracklets(columns, tracklet_ids, config.frames)
    # Images are rendered from the rounded values, so the manifest determines them. Adding 0.0 removes -0.0.
    return {
        name: values.round(DECIMALS) + 0.0 if values.dtype.kind == "f" else values
        for name, values in columns.items()
    }


def _sample_image_effects(
    effects: Collection[str], image_rng: KeyedRng, camera_rng: KeyedRng, height: int
) -> Columns:
    columns: Columns = {}
    for effect, sample_effect, rng in (
        ("occluders", sample_occluders, image_rng),
        ("blur", sample_blur, image_rng),
        ("low-resolution", partial(sample_resolution, height=height), camera_rng),
        ("noise", sample_noise, image_rng),
        ("boxes", sample_box_errors, image_rng),
    ):
        if effect in effects:
            columns |= sample_effect(rng.fold_in(effect))
    return columns


def _select_rows(columns: Columns, names: Iterable[str], indices: np.ndarray | slice) -> list[Row]:
    """Return the rows at `indices`, with those of `names` that `columns` has."""
    lists = {name: columns[name][indices].tolist() for name in names if name in columns}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
