"""File names and defaults of an export. The CLI imports them for `--help`."""

EXPORT_FORMATS = ("huggingface", "webdataset")
EXPORT_METADATA_FILE = "casebench-export.json"
DEFAULT_SHARD_SIZE = 100  # MB
MAX_SHARD_SIZE = 2000
INDEX_COLUMN = "row_index"  # the row's index in the source, whose splits may be interleaved
SHARD_DIRECTORY = "data"
SOURCE_DIRECTORY = "source"  # for a generated dataset's SOURCE_FILES
SOURCE_FILES = ("dataset.json", "README.md", "preview.jpg", "preview.gif")
# Matches a path that is empty or that could lie outside its directory, on any operating system.
UNSAFE_PATH_PATTERN = r"^$|^/|^[A-Za-z]:|(^|/)\.\.(/|$)|[\\\x00]"
# The fields that hold a file's contents. The column `path` names the image, and NAME_path each label file.
IMAGE_FIELD = "image"
JSON_FIELDS = ("keypoints", "parameters")
