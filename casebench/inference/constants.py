"""The command line imports this module, so it imports nothing heavy."""

from casebench.methods.config import PRECISIONS

INFERENCE_PRECISIONS = (*PRECISIONS, "int8")
