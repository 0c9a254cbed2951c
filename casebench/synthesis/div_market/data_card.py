"""Div-Market's data card."""

import polars as pl

from casebench.datasets.constants import SPLIT_DIRECTORIES
from casebench.datasets.dataset import Dataset
from casebench.datasets.metadata import DatasetMetadata
from casebench.synthesis.div_market.config import OUTFIT_COUNT

MARKET_TERMS = """\
The images are Market-1501's: L. Zheng, L. Shen, L. Tian, S. Wang, J. Wang and Q. Tian, "Scalable Person
Re-identification: A Benchmark", ICCV 2015. Its authors allow **research use only, and neither distribution
nor commercial use**, and ask to be cited. That holds for these images too, which show real people. To share
this dataset, share the command that made it."""
OTHER_TERMS = """\
The images come from another dataset than Market-1501, whose terms hold for these images too."""
RECOLOURED_DESCRIPTION = f"""\
In each test image the upper and lower garments are recoloured in one of {OUTFIT_COUNT} outfits, which all
identities share. An identity's outfits in one camera never recur in another. The garments keep their
outlines, and bags, hair and shoes stay. **Never train on the recoloured images**."""
CONTROL_DESCRIPTION = """\
**This is the control: nothing is recoloured.** It has the rows and images of the recoloured dataset, so the
gap between the two scores is what the change of clothes costs. `outfit` is the row's outfit in the
recoloured dataset."""


def format_data_card(manifest: pl.DataFrame, metadata: DatasetMetadata, source: Dataset) -> str:
    rows_by_split = {split: manifest.filter(split=split) for split in SPLIT_DIRECTORIES}
    count_rows = "\n".join(
        f"| {split} | `{SPLIT_DIRECTORIES[split]}/` | {rows['identity'].n_unique():,} | {len(rows):,} | "
        f"{rows['source'].n_unique():,} |"
        for split, rows in rows_by_split.items()
    )
    return f"""\
# Div-Market

A test dataset for clothes-changing person re-identification, made by `casebench make-divmarket` after the
design in "Learning Shape Representations for Clothing Variations in Person Re-Identification". **The paper
made its images with an unreleased generative model. These are other images, so scores are not comparable
with the paper's.**

Edition `{metadata.edition}`, seed {metadata.seed}, fingerprint `{metadata.fingerprint}`. Quote the edition
and the fingerprint with any score.

![One test identity in each row](preview.jpg)

| split | directory | identities | images | source images |
| --- | --- | --- | --- | --- |
{count_rows}

{CONTROL_DESCRIPTION if metadata.recipe["control"] else RECOLOURED_DESCRIPTION}

The training images are the source's own, byte for byte. No query shares a source frame with the gallery.

## Protocol

Score by Market-1501's rule, which ignores gallery images of the query's own identity and camera:
`casebench evaluate submissions.csv --dataset DIRECTORY`. Every seed draws on the same test identities, so
tune on training identities, never on another seed.

## Files

- `manifest.csv`: each image's path, split, identity, camera, outfit and source image, that image's checksum,
  then any new garments.
- `dataset.json`: the format's version, the config and the sources.

## Sources and terms

{MARKET_TERMS if source.layout == "market" else OTHER_TERMS}

The clothes were found by {metadata.sources["clothes found by"]}. casebench's parser is for research use.
"""
