"""`casebench models`."""

import click

from casebench.cli.console import echo
from casebench.core.validation import check_choice


@click.command()
@click.argument("name", required=False)
def models(name: str | None) -> None:
    """List the trained models that casebench includes, with their cards.

    With NAME, show only that model.
    """
    from casebench.cli.tables import format_table
    from casebench.inference.model_cards import list_models

    named_models = list_models()
    if name is not None:
        check_choice("model", name, named_models)
    for model in named_models.values() if name is None else [named_models[name]]:
        echo(model.card)
        if calibration := model.calibration:
            echo(
                f"## Thresholds\n\nCalibrated on {calibration.data}:\n"
                f"{calibration.genuine_pair_count:,} pairs of one identity, and "
                f"{calibration.impostor_pair_count:,} of two.\n"
            )
            rows = [
                [f"{point.false_accept_rate:g}", f"{point.distance:.4f}", f"{point.true_accept_rate:.1%}"]
                for point in calibration.thresholds
            ]
            echo(format_table(["--far", "threshold", "true accept rate"], rows) + "\n")
