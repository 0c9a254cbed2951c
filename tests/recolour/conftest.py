import pytest

import casebench
from casebench.datasets.images import read_image, read_labels


@pytest.fixture(scope="session")
def labelled_images(tmp_path_factory):
    """Rendered (image, part labels) pairs, of identities that the parser was not trained on."""
    directory = tmp_path_factory.mktemp("labelled_images")
    casebench.render_smpl(directory, train_identities=0, test_identities=6, views=3, poses=2, labels="parts")
    rows = casebench.load_dataset(directory).images.select("path", "parts_path").iter_rows()
    return [(read_image(directory / path), read_labels(directory / parts_path)) for path, parts_path in rows]
