"""The image files in a user's directory of backgrounds or textures."""

from pathlib import Path

from casebench.core.errors import CasebenchError

SUPPORTED_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".gif", ".jxl"}  # rejected with an error, not skipped
MAX_IMAGE_COUNT = 10_000


def find_images(directory: Path, option: str) -> dict[str, Path]:
    """Return the images under `directory`, sorted by their manifest names.

    Names start with "./", so that a spreadsheet does not evaluate one such as =1+1.jpg.
    """
    hint = f"Set {option} to a directory of images."
    if not directory.is_dir():
        raise CasebenchError(f"{directory} is not a directory. {hint}")
    paths = {}
    for path in directory.rglob("*"):
        relative_path = path.relative_to(directory)
        is_hidden = any(part.startswith(".") for part in relative_path.parts)
        is_image = path.suffix.lower() in SUPPORTED_SUFFIXES | UNSUPPORTED_SUFFIXES
        if is_image and not is_hidden and not path.is_dir():
            paths["./" + relative_path.as_posix().encode(errors="backslashreplace").decode()] = path
        if len(paths) > MAX_IMAGE_COUNT:
            raise CasebenchError(
                f"{directory} contains more than {MAX_IMAGE_COUNT:,} images, the {option} limit."
            )
    if not paths:
        raise CasebenchError(f"{directory} contains no JPEG, PNG, BMP, WebP or TIFF file. {hint}")
    return dict(sorted(paths.items()))
