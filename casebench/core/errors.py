"""The exception for user errors, and helpers that format error messages."""

import re

# C0 and C1 controls except tab and newline, then the bidirectional overrides and isolates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MAX_SUMMARY_LENGTH = 200


class CasebenchError(Exception):
    """Invalid input or environment. The message names the file, the location, the reason and the fix."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def escape_control_characters(text: str) -> str:
    r"""Return `text` with terminal control characters written as Python escapes, such as `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def summarize_exception(error: Exception) -> str:
    """Return the type and the truncated message of `error` on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MAX_SUMMARY_LENGTH]}"
