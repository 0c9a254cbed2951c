"""Datasets with many identities."""

import tracemalloc
from itertools import islice

import numpy as np
from helpers.rendering import get_built_in_sources

import casebench
from casebench.core.process_pool import ProcessPool
from casebench.synthesis.runner import run_plan
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.plan import SmplPlan


def test_plan_memory_is_independent_of_identity_count():
    peak_bytes = []
    for identity_count in (200, 2000):
        tracemalloc.start()
        tables = SmplPlan(
            SmplReidConfig(identity_count, identity_count), get_built_in_sources()
        ).iter_manifest_chunks()
        assert max(map(len, islice(tables, 4))) <= 3000
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


class TruncatedPlan(SmplPlan):
    """Contains only the last four identities of each partition."""

    def _split_into_chunks(self, partition):
        identity_count = self.config.get_identity_count(partition)
        return [range(identity_count - 4, identity_count)]


def test_readers_accept_five_digit_identities(tmp_path):
    directory = tmp_path / "dataset"
    submission_path = tmp_path / "submission.csv"
    config = SmplReidConfig(
        train_identities=89_997, test_identities=10_002, views=2, poses=2, width=64, height=128
    )
    run_plan(TruncatedPlan(config, get_built_in_sources()), directory, ProcessPool(1, ""))
    table = (
        casebench.load_dataset(directory).images.select("path", "split", "identity", "camera").sort("path")
    )
    assert sorted(set(table["identity"])) == [*range(9999, 10_003), *range(99_996, 100_000)]
    casebench.write_embeddings(submission_path, table["path"].to_list(), np.c_[table["identity"], [1] * 32])
    assert casebench.export_mesh(directory / table["path"][-1], tmp_path / "mesh.glb").stat().st_size
    casebench.make_grey(directory, tmp_path / "grey", "both")
    for dataset_path in (directory, tmp_path / "grey"):
        assert casebench.evaluate(submission_path, dataset_path)[0].mAP == 1

    for name in ("manifest.csv", "dataset.json"):  # labels must then be parsed from the file names
        (directory / name).unlink()
    assert casebench.load_dataset(directory).images.sort("path").equals(table)
    casebench.make_divmarket(directory, tmp_path / "div-market", identities=2, images=4)
    div_market_table = casebench.load_dataset(tmp_path / "div-market").images
    assert div_market_table["path"].str.extract(r"/(\d+)_").cast(int).equals(div_market_table["identity"])
    assert div_market_table["identity"].max() == 99_999
