"""The shard formats, by name."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import polars as pl

from casebench.datasets.exports import parquet, tar
from casebench.datasets.exports.metadata import ExportMetadata


class ShardFormat(NamedTuple):
    suffix: str
    write_shard: Callable[[BinaryIO, pl.DataFrame, ExportMetadata, Callable[[str], bytes]], None]
    read_shard: Callable[[Path, ExportMetadata], Iterator[tuple[pl.DataFrame, dict[str, bytes]]]]
    list_features: Callable[[pl.DataFrame, ExportMetadata], list[dict[str, Any]]]


SHARD_FORMATS = {
    name: ShardFormat(module.SUFFIX, module.write_shard, module.read_shard, module.list_features)
    for name, module in (("huggingface", parquet), ("webdataset", tar))
}
