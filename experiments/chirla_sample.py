"""Score the named models, and their backbone, on the real crops in CHIRLA's repository.

    git clone https://github.com/bdager/CHIRLA
    python -m experiments.chirla_sample CHIRLA

Every crop is a query against all others. A true match is from another camera, on the same day or on another
day. The sample has no clothes labels, so another day need not mean other clothes.
"""

import argparse
import json
from pathlib import Path

import polars as pl

import casebench
from casebench.methods.config import DEFAULT_BACKBONE
from experiments.common import SCORE_COLUMNS, format_scores

LISTING_PATH = "docs/assets/explorer/explorer_data.js"
BACKBONE_SIZE = (70, 140)
PROTOCOL_BY_SETTING = {"same day": "same-clothes", "another day": "clothes-changing"}  # with days as outfits


def read_crops(repository: Path) -> pl.DataFrame:
    assignment = (repository / LISTING_PATH).read_text(encoding="utf-8")
    crops_by_identity = json.loads(assignment.partition("=")[2].strip().removesuffix(";"))["ids"]
    rows = [
        (str(repository / "docs" / crop["src"]), int(identity), crop["cam"], crop["date"])
        for identity, crops in crops_by_identity.items()
        for crop in crops
    ]
    crops = pl.DataFrame(rows, ["path", "identity", "camera", "date"], orient="row")
    return crops.with_columns(day=pl.struct("identity", "date").rank("dense"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", type=Path)
    crops = read_crops(parser.parse_args().repository)
    identities, cameras, days = (crops[column].to_numpy() for column in ("identity", "camera", "day"))
    print(f"model,setting,crops,queries,identities,{SCORE_COLUMNS}")
    sizes = dict.fromkeys(casebench.list_models()) | {f"hf-hub:timm/{DEFAULT_BACKBONE}": BACKBONE_SIZE}
    for model, size in sizes.items():
        embeddings = casebench.embed_images(model, crops["path"], size=size, precision="fp32")
        for setting, protocol in PROTOCOL_BY_SETTING.items():
            result = casebench.score_embeddings(
                *(embeddings, embeddings, identities, identities, cameras, cameras),
                query_outfits=days,
                gallery_outfits=days,
                protocol=protocol,
                metric="cosine",
            )
            counts = f"{len(crops)},{result.queries},{len(set(result.outcomes.identities))}"
            print(f"{model},{setting},{counts},{format_scores(result)}")


if __name__ == "__main__":
    main()
