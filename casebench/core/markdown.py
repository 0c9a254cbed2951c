"""Write user-supplied text as Markdown that renders literally."""

import re
from collections.abc import Sequence


def replace_unprintable(text: str) -> str:
    """Return `text` with a space for each unprintable character, including line breaks."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", replace_unprintable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def format_markdown_table(
    rows: Sequence[Sequence[str]], text_column_count: int, is_escaped: bool = False
) -> str:
    """Return a table whose header is `rows[0]`. Columns after the leading text columns are right-aligned."""
    header, *body = rows if is_escaped else [list(map(escape_markdown, row)) for row in rows]
    delimiter_row = ["---" if index < text_column_count else "---:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))
