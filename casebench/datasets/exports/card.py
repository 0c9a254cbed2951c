"""The data card of an export. Its YAML header declares the splits and features to Hugging Face."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import polars as pl

from casebench.core.markdown import escape_markdown, format_markdown_table
from casebench.datasets.dataset import Dataset
from casebench.datasets.exports.constants import (
    EXPORT_METADATA_FILE,
    IMAGE_FIELD,
    INDEX_COLUMN,
    SHARD_DIRECTORY,
    SOURCE_DIRECTORY,
)
from casebench.datasets.exports.formats import SHARD_FORMATS
from casebench.datasets.exports.metadata import ExportMetadata
from casebench.datasets.exports.plan import ExportPlan

_COLUMN_DESCRIPTIONS = {
    "path": "the image's name, by which a submission refers to it",
    "split": "train, val, query or gallery",
    "identity": "the person; -1 marks junk, which no score counts",
    "camera": "the camera",
    "outfit": "the clothes: equal for two images of one identity in the same outfit",
    "tracklet": "the video sequence",
    INDEX_COLUMN: "the row's index in the whole dataset",
}


def format_data_card(
    dataset: Dataset, plan: ExportPlan, metadata: ExportMetadata, file_names: Collection[str]
) -> str:
    """Return the card. `file_names` are those of the export's shards and source files."""
    counts = dataset.count_splits()
    if not counts["junk"].sum():
        counts = counts.drop("junk")
    count_rows = [[split, *(f"{value:,}" for value in values)] for split, *values in counts.iter_rows()]
    splits = counts["split"].to_list()
    edition = f"Edition {escape_markdown(dataset.edition)}, fingerprint" if dataset.edition else "Fingerprint"
    blocks = [
        _format_header(dataset, plan, metadata, splits),
        f"# {escape_markdown(dataset.paper_name or dataset.name)}",
        "A person re-identification dataset, exported by casebench. "
        f"{edition} `{dataset.fingerprint}`. Quote the fingerprint with any score.",
        *_describe_source(file_names),
        format_markdown_table([counts.columns, *count_rows], text_column_count=1),
        "## Loading",
        _format_loading_example(metadata, splits[0], file_names),
        f"casebench reads a download of this directory, which must include `{EXPORT_METADATA_FILE}`. It "
        "ranks the gallery for each query under the dataset's own protocols:",
        "    casebench embed MODEL --dataset DIRECTORY --out submission.npz\n"
        "    casebench evaluate submission.npz --dataset DIRECTORY",
        "## Fields",
        *_describe_fields(plan.rows, metadata),
        "## Terms",
        _describe_terms(dataset, metadata.licence),
    ]
    return "\n\n".join(blocks) + "\n"


def _format_header(dataset: Dataset, plan: ExportPlan, metadata: ExportMetadata, splits: list[str]) -> str:
    """Return the YAML front matter. Values are written as JSON, which is a subset of YAML."""

    def format_items(items: list[dict[str, Any]]) -> list[str]:
        return [f"  - {json.dumps(item, ensure_ascii=False)}" for item in items]

    shard_format = SHARD_FORMATS[metadata.format]
    data_files = [
        {"split": split, "path": f"{SHARD_DIRECTORY}/{split}-*{shard_format.suffix}"} for split in splits
    ]
    sizes_by_split = {split: plan.row_sizes[plan.rows["split"] == split] for split in splits}
    split_infos = [
        {"name": split, "num_bytes": int(sizes.sum()), "num_examples": len(sizes)}
        for split, sizes in sizes_by_split.items()
    ]
    tags = ["person-re-identification", "casebench", *(["synthetic"] if dataset.is_rendered else [])]
    lines = [
        f"pretty_name: {json.dumps(dataset.paper_name or dataset.name, ensure_ascii=False)}",
        *([f"license: {json.dumps(metadata.licence)}"] if metadata.licence else []),
        "task_categories: [image-feature-extraction]",
        f"tags: {json.dumps(tags)}",
        "configs:\n- config_name: default\n  data_files:",
        *format_items(data_files),
        "dataset_info:\n  features:",
        *format_items(shard_format.list_features(plan.rows, metadata)),
        "  splits:",  # with these counts, `load_dataset` rejects an incomplete copy
        *format_items(split_infos),
    ]
    return "\n".join(["---", *lines, "---"])


def _describe_source(file_names: Collection[str]) -> Iterator[str]:
    if f"{SOURCE_DIRECTORY}/preview.jpg" in file_names:
        yield f"![Sample images]({SOURCE_DIRECTORY}/preview.jpg)"
    if f"{SOURCE_DIRECTORY}/README.md" in file_names:
        yield (
            f"[The generator's data card]({SOURCE_DIRECTORY}/README.md) describes the images, the protocol, "
            "the label encodings and the sources."
        )


def _format_loading_example(metadata: ExportMetadata, split: str, file_names: Collection[str]) -> str:
    if metadata.format == "huggingface":
        code = (
            "from datasets import load_dataset\n\n"
            f'sample = load_dataset("REPOSITORY_OR_DIRECTORY", split="{split}")[0]\n'
            'print(sample["image"].size, sample["identity"])'
        )
    else:
        last_number = sum(name.startswith(f"{SHARD_DIRECTORY}/{split}-") for name in file_names) - 1
        code = (
            "import webdataset\n\n"
            f'shards = "{SHARD_DIRECTORY}/{split}-{{00000..{last_number:05}}}.tar"\n'
            'samples = webdataset.WebDataset(shards, shardshuffle=False).decode("pil")\n'
            'image, labels = next(iter(samples.to_tuple("jpg;png;bmp;webp;tif;tiff", "json")))\n'
            'print(image.size, labels["identity"])'
        )
    return f"```python\n{code}\n```"


def _describe_fields(rows: pl.DataFrame, metadata: ExportMetadata) -> Iterator[str]:
    label_fields = [name for name in metadata.file_columns if name != IMAGE_FIELD]
    if metadata.format == "huggingface":
        yield "`image` holds the image file, unchanged. The labels are columns:"
    else:
        yield "A sample holds the image file, unchanged and under its suffix. `json` holds the labels:"
    described_rows = [[name, text] for name, text in _COLUMN_DESCRIPTIONS.items() if name in rows.columns]
    yield format_markdown_table([["label", "meaning"], *described_rows], text_column_count=2)
    if other_names := [name for name in rows.columns if name not in _COLUMN_DESCRIPTIONS]:
        yield f"Other labels: {escape_markdown(', '.join(other_names))}."
    if label_fields:
        yield f"Each sample also holds these label files: {', '.join(label_fields)}."


def _describe_terms(dataset: Dataset, licence: str | None) -> str:
    sentences = [f"Licence: {escape_markdown(licence)}." if licence else "No licence has been chosen."]
    if dataset.is_rendered:
        sentences.append("The images are rendered from built-in assets, and show no real person.")
    elif dataset.is_published:
        sentences.append(
            f"The images and labels are the work of the authors of {escape_markdown(dataset.name)}."
        )
    return " ".join(sentences)
