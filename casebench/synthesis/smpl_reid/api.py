"""`render_smpl`: generate SMPL-reID."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.output_paths import check_output_paths
from casebench.core.process_pool import ProcessPool
from casebench.core.progress import Progress, ignore_progress
from casebench.datasets.constants import MANIFEST_FILE
from casebench.synthesis.dask_pool import open_local_or_dask_pool
from casebench.synthesis.smpl_reid.config import LABELS, MANIFEST_KEYS, choose_default_shapes
from casebench.synthesis.smpl_reid.config_resolution import ResolvedConfig, resolve_config
from casebench.synthesis.summary import GenerationSummary

if TYPE_CHECKING:
    from casebench.synthesis.smpl_reid.manifest_rows import ManifestRows

MIN_IMAGES_PER_WORKER = 400  # fewer are rendered in the time that a process takes to start


def render_smpl(
    out: StrPath = "data/smpl-reid",
    *,
    preset: str | None = None,
    identities: int | None = None,
    train_identities: int | None = None,
    test_identities: int | None = None,
    views: int | None = None,
    poses: int | None = None,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    seed: int | None = None,
    change: str | None = None,
    train_outfits: int | None = None,
    labels: str | Iterable[str] | None = None,
    realism: str | Iterable[str] | None = None,
    variation: str | Iterable[str] | None = None,
    config: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    from_manifest: StrPath | None = None,
    smpl: StrPath | None = None,
    amass: StrPath | None = None,
    babel: StrPath | None = None,
    shapes: str | None = None,
    renderer: str | None = None,
    backgrounds: StrPath | None = None,
    textures: StrPath | None = None,
    backdrop_per_identity: bool | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> GenerationSummary:
    """Render SMPL-reID into the directory `out`, resume it there, or add `labels` to it.

    The parameters are the options of `casebench render-smpl`, with `overrides` for --set. One that is None
    takes its value from `config`, `preset` or its default. The longer side of `size` is the height.
    """
    output_directory = Path(out)
    flags = {
        "preset": preset,
        "identities": identities,
        "train_identities": train_identities,
        "test_identities": test_identities,
        "views": views,
        "poses": poses,
        "frames": frames,
        "size": size,
        "seed": seed,
        "change": change,
        "train_outfits": train_outfits,
        "backdrop_per_identity": backdrop_per_identity,
        "labels": labels,
        "shapes": shapes,
        "renderer": renderer,
        "realism": realism,
        "variation": variation,
    }
    resolved = resolve_config(config, flags, overrides, choose_default_shapes(smpl, amass))
    render_config = resolved.config
    rows = None
    if from_manifest is not None or render_config.manifest_digest:
        rows = _read_rows(from_manifest, config, resolved)
        render_config = replace(render_config, manifest_digest=rows.compute_digest())
    image_count = len(rows.table) if rows else render_config.image_count
    with open_local_or_dask_pool(
        workers, scheduler, "casebench.synthesis.smpl_reid.outputs", image_count, MIN_IMAGES_PER_WORKER
    ) as pool:
        # Imported after the workers start, so that all processes import their modules concurrently.
        from threadpoolctl import threadpool_limits

        from casebench.datasets.writer import read_stored_labels
        from casebench.render.opengl import check_opengl
        from casebench.synthesis.runner import run_plan
        from casebench.synthesis.smpl_reid.animation import make_animation_encoder
        from casebench.synthesis.smpl_reid.manifest_plan import ManifestPlan
        from casebench.synthesis.smpl_reid.plan import SmplPlan
        from casebench.synthesis.smpl_reid.sources import AssetPaths, open_sources

        asset_paths = AssetPaths(smpl, amass, babel, backgrounds, textures)
        # Without --force, a dataset's own dataset.json can only resume it.
        config_paths = (config, from_manifest) if force else (from_manifest,)
        inputs = chain(config_paths, asset_paths.list_inputs(output_directory))
        check_output_paths(directories=[output_directory], inputs=inputs)
        if not force:
            stored_labels = [label for label in read_stored_labels(output_directory) if label in LABELS]
            render_config = replace(render_config, labels=(*render_config.labels, *stored_labels))
        if render_config.renderer == "pyrender":
            check_opengl()
        with threadpool_limits(1):  # as in the workers: the same summation order, and one core per process
            # Cluster workers need no access to the assets.
            reader_pool = ProcessPool(1, "") if scheduler else pool
            sources, notes = open_sources(render_config, asset_paths, reader_pool, progress)
            sources.check_stored_sources(resolved.stored_sources)
            plan = ManifestPlan(render_config, sources, rows) if rows else SmplPlan(render_config, sources)
            encode_animation = make_animation_encoder(plan)
            summary = run_plan(plan, output_directory, pool, force, progress, encode_animation)
    return summary._replace(notes=(*notes, *summary.notes))


def _read_rows(
    manifest_path: StrPath | None, config_path: StrPath | None, resolved: ResolvedConfig
) -> ManifestRows:
    """Return the rows in `manifest_path` or, if that is None, those of the dataset.json at `config_path`."""
    from casebench.synthesis.smpl_reid.manifest_plan import read_labelled_rows, read_stored_rows

    if conflicting_keys := resolved.explicit_keys - {*MANIFEST_KEYS, "size"}:
        key = min(conflicting_keys)
        option = "a factor (--set)" if key == "factors" else f"{key} (--{key.replace('_', '-')})"
        raise CasebenchError(
            f"The rows of a manifest determine every label and factor, so {option} cannot be set as well. "
            "Remove it, and edit the rows."
        )
    if manifest_path is not None:
        return read_labelled_rows(Path(manifest_path))
    assert config_path is not None  # only a dataset.json sets manifest_digest
    return read_stored_rows(Path(config_path).with_name(MANIFEST_FILE), resolved.config)
