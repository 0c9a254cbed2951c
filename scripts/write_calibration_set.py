"""Write the CSV of the validation data that the named models' thresholds are calibrated on.

python -m scripts.write_calibration_set MARKET OUTPUT.csv
"""

import argparse
from pathlib import Path

import polars as pl

import casebench
from casebench.core.output_paths import check_output_paths

# 100 of Market-1501's training identities. No named model may train on them.
IDENTITIES = """
7 20 43 56 69 88 107 122 127 141 158 160 179 190 212 223 237 259 266 273 299 308 317 331 338 352 368 376 383
398 404 430 449 457 477 482 517 536 549 555 558 570 581 594 605 611 628 639 648 660 667 674 700 729 734 755
762 767 782 793 810 832 849 864 885 915 926 958 969 991 998 1012 1025 1045 1066 1098 1107 1113 1117 1127
1165 1189 1204 1219 1231 1244 1254 1261 1266 1291 1321 1335 1350 1365 1385 1406 1432 1447 1458 1469
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    check_output_paths(files=[args.output])
    market = casebench.load_dataset(args.market)
    is_selected = pl.col("identity").is_in(list(map(int, IDENTITIES.split())))
    images = market.images.filter(pl.col("split") == "train", is_selected).sort("path")
    is_query = pl.struct("identity", "camera").is_first_distinct()
    images.select(
        (f"{market.root.resolve()}/" + pl.col("path")).alias("path"),
        pl.when(is_query).then(pl.lit("query")).otherwise(pl.lit("gallery")).alias("split"),
        "identity",
        "camera",
    ).write_csv(args.output)


if __name__ == "__main__":
    main()
