"""`casebench export-mesh`."""

from typing import Any

import click

from casebench.cli.console import echo, open_progress_bar
from casebench.cli.options import PATH, asset_path_options


@click.command("export-mesh")
@click.argument("image", type=PATH)
@click.option("--out", type=PATH, help="Output file.  [default: IMAGE's name, as .glb]")
@asset_path_options
@click.option("--textures", type=PATH, metavar="DIR", help="Directory of garment images.")
@click.option("--force", is_flag=True, help="Replace an existing --out.")
def export_mesh(**options: Any) -> None:
    """Write the avatar in a rendered IMAGE as a GLB mesh.

    A dataset rendered with --smpl, --amass, --babel or --textures requires the same values again.
    """
    from casebench.synthesis.smpl_reid import mesh_export

    with open_progress_bar() as progress:
        output_path = mesh_export.export_mesh(**options, progress=progress)
    echo(click.format_filename(output_path))
