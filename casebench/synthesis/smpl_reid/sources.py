"""The sources of a rendered dataset's bodies, motion and backgrounds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.process_pool import Pool, ProcessPool
from casebench.core.progress import Progress, ignore_progress
from casebench.core.sampling import Row
from casebench.people.body import BodySource
from casebench.people.gait import MotionSource, ProceduralMotionSource
from casebench.people.makehuman import MakeHumanBodySource
from casebench.render.backgrounds.base import BackgroundSource
from casebench.render.backgrounds.procedural import ProceduralBackgrounds
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.factor_table import NO_TEXTURE
from casebench.synthesis.smpl_reid.garment_textures import DIRECTORY_BY_COLUMN, GarmentTextures
from casebench.synthesis.smpl_reid.image_directory import find_images
from casebench.synthesis.smpl_reid.photo_backgrounds import ImageBackgrounds

# The factors whose valid values depend on the sources.
SOURCE_FACTORS = (
    *("sex", "subject", "walk_file", "walk_start", "walk_end", "walk_side", "backdrop"),
    *DIRECTORY_BY_COLUMN,
)
OPTION_BY_SOURCE = {
    "bodies": "--smpl",
    "motion": "--amass",
    "backdrops": "--backgrounds",
    "textures": "--textures",
}
BUILT_IN_PREFIX = "built in"


class AssetPaths(NamedTuple):
    """Paths of user-supplied assets. A dataset records their checksums, never their paths."""

    smpl: StrPath | None = None
    amass: StrPath | None = None
    babel: StrPath | None = None
    backgrounds: StrPath | None = None
    textures: StrPath | None = None

    def list_inputs(self, output_directory: Path) -> Iterator[StrPath | None]:
        """Yield the paths that `output_directory` must not overlap."""
        # The output may be below a model or motion directory: no generated file is read as either.
        ancestors = output_directory.resolve().parents
        for path in (self.smpl, self.amass):
            if path is not None and Path(path).resolve() not in ancestors:
                yield path
        yield self.babel
        for directory, option in ((self.backgrounds, "--backgrounds"), (self.textures, "--textures")):
            if directory is not None:
                yield directory
                yield from find_images(Path(directory), option).values()  # any may be a link


class Sources(NamedTuple):
    bodies: BodySource
    motion: MotionSource
    backdrops: BackgroundSource
    textures: GarmentTextures | None = None

    @property
    def is_built_in(self) -> bool:
        return all(text.startswith(BUILT_IN_PREFIX) for text in self.describe_sources().values())

    def describe_sources(self) -> dict[str, str]:
        """Return the `sources` of dataset.json."""
        return {name: source.source for name, source in self._asdict().items() if source is not None}

    def check_row(self, row: Row) -> None:
        """Raise ValueError if one of the SOURCE_FACTORS in `row` has a value that the sources lack."""
        for source in (self.bodies, self.motion, self.backdrops):
            source.check_row(row)
        for column in DIRECTORY_BY_COLUMN:
            key = row.get(column, NO_TEXTURE)
            if key != NO_TEXTURE and key not in (self.textures or ()):
                raise ValueError(
                    f"{column} is {key!r}, but must be {NO_TEXTURE!r}, or 'sha256:' and the first 16 digits "
                    "of the checksum of an image in --textures"
                )

    def check_stored_sources(self, stored_sources: Mapping[str, str]) -> None:
        """Raise if a user's source in `stored_sources`, those of a dataset.json, is missing here."""
        actual_sources = self.describe_sources()
        for name, option in OPTION_BY_SOURCE.items():
            expected = stored_sources.get(name, BUILT_IN_PREFIX)
            actual = actual_sources.get(name, BUILT_IN_PREFIX)
            if actual.startswith(BUILT_IN_PREFIX) and not expected.startswith(BUILT_IN_PREFIX):
                raise CasebenchError(
                    f"The dataset that --config describes used {expected}. It stores no paths, so set "
                    f"{option} again."
                )


def open_local_sources(
    config: SmplReidConfig, asset_paths: AssetPaths, progress: Progress = ignore_progress
) -> Sources:
    """Return the sources, loaded without worker processes."""
    with ProcessPool(1, __name__) as pool:
        return open_sources(config, asset_paths, pool, progress)[0]


def open_sources(
    config: SmplReidConfig, asset_paths: AssetPaths, pool: Pool, progress: Progress = ignore_progress
) -> tuple[Sources, list[str]]:
    """Load and validate every source. Return the sources and messages about skipped input files."""
    if asset_paths.babel is not None and asset_paths.amass is None:
        raise CasebenchError("--babel holds labels for AMASS's clips. Set --amass as well.")
    if config.shapes == "subjects" and (asset_paths.smpl is None or asset_paths.amass is None):
        raise CasebenchError("--shapes subjects (shapes='subjects') requires both --smpl and --amass.")
    backgrounds: BackgroundSource = ProceduralBackgrounds()
    if asset_paths.backgrounds is not None:
        image_size = config.width, config.height
        backgrounds = ImageBackgrounds(Path(asset_paths.backgrounds), image_size, pool.size, progress)
    textures = None
    if asset_paths.textures is not None:
        textures = GarmentTextures(Path(asset_paths.textures), pool.size, progress)
    if asset_paths.smpl is None and asset_paths.amass is None:
        return Sources(MakeHumanBodySource(), ProceduralMotionSource(), backgrounds, textures), []

    from casebench.synthesis.smpl_reid.licensed_sources import load_licensed_sources  # imports much of SciPy

    smpl, amass, babel = (None if path is None else Path(path) for path in asset_paths[:3])
    bodies, motion, notes = load_licensed_sources(config, smpl, amass, babel, pool, progress)
    sources = Sources(
        bodies or MakeHumanBodySource(), motion or ProceduralMotionSource(), backgrounds, textures
    )
    return sources, notes
