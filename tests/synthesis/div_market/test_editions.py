"""A `div-market-v1` dataset of rendered people, and a submission for it, as release 0.1.0 stored them."""

import shutil
from dataclasses import replace

import pytest
from helpers.paths import FIXTURE_DIRECTORY
from helpers.rendering import read_directory_contents

import casebench
from casebench.datasets.metadata import read_metadata

V1_DIRECTORY = FIXTURE_DIRECTORY / "div-market/v1"


def copy_v1_dataset(directory, **metadata_changes):
    shutil.copytree(V1_DIRECTORY, directory, copy_function=shutil.copyfile)
    (directory / "dataset.json").write_bytes(replace(read_metadata(directory), **metadata_changes).to_json())
    return directory


def test_stored_v1_dataset_keeps_edition_and_scores(tmp_path):
    new_submission = casebench.embed("histogram", V1_DIRECTORY, tmp_path / "new.npz")
    for submission in (V1_DIRECTORY.with_name("v1-submission.npz"), new_submission):
        (result,) = casebench.evaluate(submission, V1_DIRECTORY)
        assert (result.edition, result.fingerprint) == ("div-market-v1-custom", "b7241c423177a9c9")
        assert result.mAP == pytest.approx(0.4138889)


@pytest.mark.parametrize("edition", ["div-market-v1", "div-market-v2"])
def test_both_editions_load_as_standard_div_market(tmp_path, edition):
    dataset = casebench.load_dataset(copy_v1_dataset(tmp_path / "stored", edition=edition))
    assert (dataset.paper_name, dataset.changes_clothes, dataset.is_custom) == ("Div-Market", True, False)


@pytest.mark.parametrize("is_finished", [True, False])
def test_make_divmarket_leaves_stored_v1_dataset_unchanged(rendered_directory, tmp_path, is_finished):
    directory = copy_v1_dataset(tmp_path / "stored", finished=is_finished)
    stored_files = read_directory_contents(directory)
    with pytest.raises(casebench.CasebenchError, match=r"div-market-v1-custom.*can no longer generate"):
        casebench.make_divmarket(rendered_directory, directory, identities=3, images=9)
    assert read_directory_contents(directory) == stored_files


def test_make_divmarket_with_force_leaves_no_v1_image_in_splits(rendered_directory, tmp_path):
    directory = copy_v1_dataset(tmp_path / "stored")
    casebench.make_divmarket(rendered_directory, directory, identities=3, images=9, force=True)
    dataset = casebench.load_dataset(directory)
    assert dataset.edition == "div-market-v2-custom"
    stored_paths = {path.relative_to(directory).as_posix() for path in directory.glob("*/*.jpg")}
    assert stored_paths == set(dataset.images["path"])
