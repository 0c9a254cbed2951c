"""Write docs/search.jpg: the default model's search for rendered people whom it was not trained on.

python -m scripts.write_search_sheet
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import casebench

OUTPUT_PATH = Path(__file__).parents[1] / "docs/search.jpg"
SEED = 7  # the model's training set has seed 0
IDENTITY_COUNT = 40
QUERY_COUNT = 3


def main() -> None:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        casebench.render_smpl(
            directory / "rendered",
            train_identities=IDENTITY_COUNT,
            test_identities=0,
            poses=2,
            train_outfits=1,
            seed=SEED,
            workers=1,
        )
        dataset = casebench.load_dataset(directory / "rendered")
        images = dataset.images.sort("path").unique(["identity", "camera"], keep="first", maintain_order=True)
        # One view of each of the first identities is a query, which leaves five in the gallery.
        queries = images.filter(pl.col("identity").is_first_distinct())["path"].head(QUERY_COUNT)
        for name in images["path"]:
            destination = directory / ("queries" if name in queries else "gallery")
            destination.mkdir(exist_ok=True)
            shutil.copy(dataset.root / name, destination)
        search = casebench.search(
            directory / "queries", directory / "gallery", top_k=8, report=OUTPUT_PATH, force=True
        )
    for result in search.results:  # a file name starts with its identity
        print(Path(result.query).name[:4], [Path(match.path).name[:4] for match in result.matches])


if __name__ == "__main__":
    main()
