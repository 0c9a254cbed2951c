"""`export_mesh`: the avatar in any image of a rendered dataset, as a GLB file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import trimesh
from PIL import Image

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.sampling import Row
from casebench.datasets.constants import MANIFEST_FILE, METADATA_FILE
from casebench.datasets.metadata import DatasetMetadata, read_metadata
from casebench.geometry.mesh import Mesh, Part, unweld_mesh
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.factor_table import GROUP_BY_FACTOR
from casebench.synthesis.smpl_reid.factors import sample_factors
from casebench.synthesis.smpl_reid.manifest_plan import read_stored_rows
from casebench.synthesis.smpl_reid.plan import EDITION
from casebench.synthesis.smpl_reid.scenes import build_posed_avatars
from casebench.synthesis.smpl_reid.sources import AssetPaths, Sources, open_local_sources

TEXEL_SIZE = 0.002  # metres; small enough for close-up viewing
_EDITED_MESSAGE = (
    "The dataset in {directory} has been edited ({reason}). Render it again in an empty directory."
)


def export_mesh(
    image: StrPath,
    out: StrPath | None = None,
    *,
    smpl: StrPath | None = None,
    amass: StrPath | None = None,
    babel: StrPath | None = None,
    textures: StrPath | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> Path:
    """Write the posed, clothed avatar of `image` to `out`, in the world frame of its keypoints.

    `out` defaults to the stem of `image` with the suffix .glb; `force` permits replacing it. A dataset
    rendered with `smpl`, `amass`, `babel` or `textures` requires the same values again.
    """
    image_path = Path(image).absolute()
    directory = image_path.parent.parent
    output_path = Path(f"{image_path.stem}.glb" if out is None else out)
    if not (directory / METADATA_FILE).is_file():
        raise CasebenchError(
            f"{image_path} is not in a rendered dataset. Pass a path such as data/smpl-reid/query/NAME.jpg."
        )
    metadata = read_metadata(directory)
    if metadata.edition.removesuffix("-custom") != EDITION:
        raise CasebenchError(f"{directory} has edition {metadata.edition}. This casebench exports {EDITION}.")
    inputs = [image_path, directory / METADATA_FILE, directory / MANIFEST_FILE]
    inputs += [Path(path) for path in (smpl, amass, babel, textures) if path is not None]
    check_output_paths(files=[output_path], inputs=inputs, force=force)
    if output_path.suffix.lower() not in (".glb", ""):
        raise CasebenchError(
            f"{output_path}: the mesh is written as GLB. Set --out to a name ending in .glb."
        )

    image_name = f"{image_path.parent.name}/{image_path.name}"
    try:
        config = SmplReidConfig(**metadata.recipe)
        with (directory / MANIFEST_FILE).open("rb") as file:
            rows = pl.scan_csv(file).filter(path=image_name).head(1).collect().to_dicts()
    except (TypeError, pl.exceptions.PolarsError) as error:
        reason = str(error).splitlines()[0]
        raise CasebenchError(_EDITED_MESSAGE.format(directory=directory, reason=reason)) from error
    if not rows:
        raise CasebenchError(
            f"{directory / MANIFEST_FILE} does not list {image_name}. Pass an image that it lists."
        )

    sources = _open_matching_sources(
        config, metadata, AssetPaths(smpl, amass, babel, textures=textures), progress
    )
    try:
        if config.manifest_digest:
            read_stored_rows(directory / MANIFEST_FILE, config)
        else:
            _check_row_unmodified(rows[0], config, sources)
        (posed_avatar,) = build_posed_avatars([rows[0]], config, sources, TEXEL_SIZE)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        reason = f"{image_name}: {error!r}"
        raise CasebenchError(_EDITED_MESSAGE.format(directory=directory, reason=reason)) from error
    with atomic_write(output_path) as file:
        file.write(_encode_glb(posed_avatar.posed_mesh.mesh))
        check_output_paths(files=[output_path], force=force)  # a concurrent run may have written it
    return output_path


def _open_matching_sources(
    config: SmplReidConfig, metadata: DatasetMetadata, asset_paths: AssetPaths, progress: Progress
) -> Sources:
    """Load the body, motion and texture sources. Raise unless they are those that `metadata` records."""
    hint = "Set the --smpl, --amass, --babel and --textures that the dataset was rendered with."
    if config.shapes == "subjects" and None in (asset_paths.smpl, asset_paths.amass):
        raise CasebenchError(f"The dataset uses the body shapes of AMASS's subjects. {hint}")
    sources = open_local_sources(config, asset_paths, progress)
    for source_name in ("bodies", "motion", "textures"):
        actual = sources.describe_sources().get(source_name, "no file")
        expected = metadata.sources.get(source_name, "no file")
        if actual != expected:
            raise CasebenchError(f"The dataset's {source_name} came from {expected}, not {actual}. {hint}")
    return sources


def _check_row_unmodified(row: Row, config: SmplReidConfig, sources: Sources) -> None:
    """Raise ValueError if `row` differs from the plan, as its mesh would not be the one in the image."""
    is_test = row["identity"] <= config.test_identities
    identity_index = row["identity"] - 1 - (0 if is_test else config.test_identities)
    partition = "test" if is_test else "train"
    # A mesh has no background, so the dataset's background source is not loaded.
    factors = {name: value for name, value in config.factors.items() if GROUP_BY_FACTOR[name] != "background"}
    columns = sample_factors(
        replace(config, factors=factors), sources, partition, range(identity_index, identity_index + 1)
    )
    is_match = [columns[name] == row[name] for name in ("camera", "pose", "frame") if name in columns]
    row_index = np.flatnonzero(np.all(is_match, 0))[0]
    for name, values in columns.items():
        expected = values[row_index].item()
        if (
            name != "split"
            and GROUP_BY_FACTOR.get(name) != "background"
            and row.get(name, expected) != expected
        ):
            raise ValueError(f"{name} is {row[name]}, but was rendered as {expected}")


def _encode_glb(mesh: Mesh) -> bytes:
    unwelded_mesh = unweld_mesh(mesh)
    scene = trimesh.Scene()
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=Image.fromarray(mesh.texture[..., :3]),
        metallicFactor=0.0,
        roughnessFactor=0.9,
        doubleSided=True,
    )
    for part in np.unique(mesh.parts):
        vertex_indices, faces = np.unique(unwelded_mesh.faces[mesh.parts == part], return_inverse=True)
        visual = trimesh.visual.TextureVisuals(unwelded_mesh.uv[vertex_indices], material)
        visual.vertex_attributes["color"] = trimesh.visual.to_rgba(
            unwelded_mesh.linear_colours[vertex_indices]
        )
        geometry = trimesh.Trimesh(
            unwelded_mesh.vertices[vertex_indices],
            faces.reshape(-1, 3),
            vertex_normals=unwelded_mesh.normals[vertex_indices],
            visual=visual,
            process=False,
        )
        scene.add_geometry(geometry, geom_name=Part(part).name.lower())
    return trimesh.exchange.gltf.export_glb(scene, include_normals=True)
