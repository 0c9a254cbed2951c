"""The command line imports this module, so it imports nothing heavy."""

DEFAULT_MODEL = "casebench-synthetic"
DEFAULT_TOP_K = 10
DEFAULT_FALSE_ACCEPT_RATE = 0.001
