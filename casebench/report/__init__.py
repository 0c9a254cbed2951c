"""Leaderboards as an HTML page, tables and plots."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from casebench.report.api import report as report
else:

    def __getattr__(name: str) -> object:
        """Import `report` lazily, because the CLI imports this package for `--help`."""
        if name != "report":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from casebench.report.api import report

        return report
