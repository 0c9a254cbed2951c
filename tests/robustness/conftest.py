import pytest

import casebench


@pytest.fixture(scope="session")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    casebench.render_smpl(directory, train_identities=3, test_identities=5, views=3, poses=5, size=(64, 128))
    return directory
