"""Render a million images of 16,667 identities, print the throughput and peak memory, and delete them.

    python benchmarks/million_images.py [--images 1000000] [--directory PATH]

Each image takes about 13 kB of disk. The default dataset is rendered before and after, as the baseline.
Times cover the whole command, and memory is the total RSS of its processes.
"""

import argparse
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import CASEBENCH, measure_command

from casebench.synthesis.smpl_reid.config import SmplReidConfig

IMAGES_PER_IDENTITY = SmplReidConfig.views * SmplReidConfig.poses
DEFAULT_IDENTITY_COUNT = SmplReidConfig.train_identities + SmplReidConfig.test_identities


def measure_throughput(identity_count: int, parent_directory: Path | None, keep: bool = False) -> float:
    """Render `identity_count` identities, print the measurements, and return images per second."""
    with TemporaryDirectory(dir=parent_directory, delete=not keep) as output_directory:
        command = [*CASEBENCH, "render-smpl", "--identities", identity_count, "--out", output_directory]
        seconds, peak_mb = measure_command(command)
        image_count = sum(1 for _ in Path(output_directory).glob("*/*.jpg"))
    throughput = image_count / seconds
    print(
        f"{image_count:>9,} images, {identity_count:,} identities: "
        f"{seconds:.1f} s, {throughput:.0f}/s, {peak_mb:.0f} MB"
    )
    return throughput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--directory", type=Path, help="where to render (default: the temporary directory)")
    parser.add_argument("--keep", action="store_true", help="do not delete the large dataset")
    args = parser.parse_args()
    print("Cache warmup:")
    measure_throughput(2, args.directory)
    before = measure_throughput(DEFAULT_IDENTITY_COUNT, args.directory)
    large = measure_throughput(ceil(args.images / IMAGES_PER_IDENTITY), args.directory, args.keep)
    after = measure_throughput(DEFAULT_IDENTITY_COUNT, args.directory)
    print(f"The large dataset's throughput is {2 * large / (before + after):.2f} times the default's.")


if __name__ == "__main__":
    main()
