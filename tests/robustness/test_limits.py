"""Input over a documented limit, or of an invalid type, is rejected immediately."""

import numpy as np
import pytest
from scipy.io import savemat

import casebench


def test_evaluate_rejects_csv_over_size_limit(source_directory, tmp_path, monkeypatch):
    path = casebench.embed("histogram", source_directory, tmp_path / "a.csv")
    monkeypatch.setattr("casebench.core.csv_table.MAX_FILE_BYTES", path.stat().st_size - 1)
    with pytest.raises(casebench.CasebenchError, match=r"a\.csv is over the limit"):
        casebench.evaluate(path, source_directory)


@pytest.mark.parametrize(
    ("name", "module"),
    [("a.npz", "casebench.scoring.submissions.array_reader"), ("a.csv.gz", "casebench.core.csv_table")],
)
def test_evaluate_rejects_file_that_decompresses_over_size_limit(
    source_directory, tmp_path, monkeypatch, name, module
):
    np.savez_compressed(tmp_path / "a.npz", image=["a"], embedding=np.zeros((1, 10**6)))
    casebench.write_embeddings(tmp_path / "a.csv.gz", ["a"] * 10**5, np.zeros((10**5, 2)))
    path = tmp_path / name
    monkeypatch.setattr(f"{module}.MAX_FILE_BYTES", 50 * path.stat().st_size)
    with pytest.raises(casebench.CasebenchError, match="unpacks to more than"):
        casebench.evaluate(path, source_directory)


@pytest.mark.parametrize("labels", [np.zeros(2, "i4,i4"), np.array([np.zeros(1), np.ones(2)], object)])
def test_score_distances_rejects_matlab_record_and_cell_labels(labels):
    with pytest.raises(casebench.CasebenchError, match="cells or records"):
        casebench.score_distances(np.eye(2), [0, 1], labels)


def test_evaluate_rejects_mat_file_that_crashes_scipy(tmp_path):
    path = tmp_path / "a.mat"
    savemat(path, {"query_f": np.ones((2, 3))})
    content = bytearray(path.read_bytes())
    content[-56] = 200  # the element type, which SciPy uses as an unchecked index
    path.write_bytes(content)
    with pytest.raises(casebench.CasebenchError, match="cannot read it as a MATLAB file"):
        casebench.evaluate(path)
