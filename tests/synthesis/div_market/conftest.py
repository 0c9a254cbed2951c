import shutil

import pytest

import casebench


@pytest.fixture(scope="session")
def rendered_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rendered")
    options = {"views": 3, "poses": 5, "size": (64, 128), "change": "none", "labels": "parts"}
    casebench.render_smpl(directory, train_identities=2, test_identities=8, **options)
    return directory


@pytest.fixture
def market_directory(rendered_directory, tmp_path):
    """Rendered images in Market-1501's default location and layout, with its irregular files."""
    root = tmp_path / "data/Market-1501-v15.09.15"
    for name in ("bounding_box_train", "query", "bounding_box_test"):
        shutil.copytree(rendered_directory / name, root / name)
        first_path = min((root / name).iterdir())
        first_path.rename(f"{first_path}.jpg")
        (root / name / "Thumbs.db").write_bytes(b"\xd0\xcf")
        (root / name / f"._{first_path.name}").write_bytes(b"\0")
    for name in ("-1_c1s1_000401_03.jpg", "0000_c1s1_000151_01.jpg"):
        shutil.copy(max((root / "query").glob("0*")), root / "bounding_box_test" / name)
    return root
