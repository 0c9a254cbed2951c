"""Store which of Market-1501's test images pass the quality filter, after the parser or filter changes.

python -m scripts.parser.write_filter MARKET
"""

import argparse
import json
from pathlib import Path

from casebench.core.files import combine_checksums, compute_checksum
from casebench.core.process_pool import ProcessPool
from casebench.core.progress import ignore_progress
from casebench.core.thread_pool import get_usable_cpu_count
from casebench.recolour.parser import WEIGHTS_FILENAME
from casebench.synthesis.div_market.quality_filter import (
    FILTER_CACHE_FILE,
    FORMAT_VERSION,
    QualityFilterCache,
    run_quality_filter,
)
from casebench.synthesis.div_market.source import list_source_images, open_source
from scripts.paths import ASSET_DIRECTORY


def main(market: Path) -> None:
    source = open_source(market)
    images = list_source_images(source)
    training_rows = images.filter(split="train")
    test_rows = images.remove(split="train")
    with ProcessPool(get_usable_cpu_count(), run_quality_filter.__module__) as pool:
        is_usable = run_quality_filter(
            source.root, test_rows["source"].to_list(), None, pool, ignore_progress
        )
    filter_cache = QualityFilterCache(
        FORMAT_VERSION,
        parser=combine_checksums([compute_checksum(ASSET_DIRECTORY / WEIGHTS_FILENAME)]),
        training=combine_checksums(training_rows["checksum"]),
        test=combine_checksums(test_rows["checksum"]),
        sure=QualityFilterCache.pack(test_rows["checksum"], is_usable),
    )
    (ASSET_DIRECTORY / FILTER_CACHE_FILE).write_text(json.dumps(filter_cache._asdict(), indent=2) + "\n")
    print(f"{is_usable.sum():,} of {len(is_usable):,} images pass the filter.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("market", type=Path)
    main(parser.parse_args().market)
