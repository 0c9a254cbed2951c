"""File names and grey settings. The CLI imports them for `--help`."""

GREY_SPLITS = {"query": ("query",), "gallery": ("gallery",), "both": ("query", "gallery")}
METADATA_FILE = "dataset.json"
MANIFEST_FILE = "manifest.csv"
SPLIT_DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}


def format_grey_label(setting: str) -> str:
    """Return the display name of a key of GREY_SPLITS, such as "grey query and gallery"."""
    return "grey " + " and ".join(GREY_SPLITS[setting])
