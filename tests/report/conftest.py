import pytest
from helpers.report import write_dataset


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A small dataset in Div-Market's format, whose identities share outfits."""
    return write_dataset(tmp_path_factory.mktemp("dataset"))
