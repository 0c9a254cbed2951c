"""Names in a blind test. The CLI imports them for `--help`."""

PARTS = ("public", "private", "all")
TRAINING_DIRECTORY = "train"
TRAINING_FILE = "train.csv"
