"""Resolving a submission's image names."""

import pytest
from helpers.scoring import create_empty_files

from casebench import CasebenchError, load_dataset
from casebench.datasets.name_index import ImageNames, NameIndex

PATHS = ["query/1_c1_0.jpg", "gallery/1_c2_0.jpg", "gallery/2_c2_0.jpg"]


@pytest.fixture
def name_index(tmp_path):
    return NameIndex(load_dataset(create_empty_files(tmp_path, PATHS)))


@pytest.mark.parametrize("delimiter", ["/", "->", ":", "+", "_", " "])
def test_resolve_names_rejects_joined_names(name_index, delimiter):
    with pytest.raises(CasebenchError, match="holds several image names"):
        name_index.resolve_names(ImageNames([delimiter.join(PATHS[1:])], str))


def test_resolve_names_ignores_directory_with_image_suffix(name_index):
    [file_id] = name_index.resolve_names(ImageNames([f"/data/crops.jpg/{PATHS[1]}"], str))
    assert name_index.paths[file_id] == PATHS[1]
