import numpy as np
import polars as pl
import pytest

from casebench import CasebenchError
from casebench.core.table_writer import write_table

resource = pytest.importorskip("resource")


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
def test_full_disk_is_reported_and_leaves_no_file(tmp_path, suffix):
    frame = pl.DataFrame({"score": np.random.default_rng(0).random(500_000)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(CasebenchError, match="free space"):
            write_table(tmp_path / f"scores{suffix}", frame)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
