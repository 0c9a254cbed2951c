"""`search`, and `embed` on a directory without labels. Nothing here imports torch."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.training import read_submission
from PIL import Image
from scipy.spatial.distance import cdist

import casebench
from casebench import CasebenchError
from casebench.studies.search import indexing

GALLERY_SIZE = 12


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(256, size=(4, 2, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize((32, 64)).save(path)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for index in range(GALLERY_SIZE):
        write_image(Path(f"gallery/{index % 2}/{index:02}.png"), index)
    write_image(Path("queries/a.png"), 100)
    write_image(Path("queries/b.png"), 3)


def search_gallery(query="queries", **options):
    return casebench.search(query, "gallery", **{"model": "histogram"} | options)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("top_k", [1, 5, 1000])
def test_ranking_matches_brute_force(metric, top_k):
    paths = sorted(map(str, Path("gallery").glob("*/*.png")))
    queries = casebench.embed_images("histogram", ["queries/a.png", "queries/b.png"])
    expected_distances = cdist(queries, casebench.embed_images("histogram", paths), metric)
    for _ in ("embedded", "cached"):
        results = search_gallery(metric=metric, top_k=top_k).results
        for result, distances in zip(results, expected_distances, strict=True):
            order = distances.argsort()[:top_k]
            assert [match.path for match in result.matches] == [paths[index] for index in order]
            assert [match.distance for match in result.matches] == pytest.approx(distances[order], abs=1e-5)


def test_copies_tie_in_path_order():
    for name in "zxy":
        shutil.copy("queries/a.png", f"gallery/{name}.png")
    matches = search_gallery("queries/a.png", top_k=2).results[0].matches
    assert [match.path for match in matches] == ["gallery/x.png", "gallery/y.png"]


def test_index_embeds_only_changed_content(monkeypatch):
    monkeypatch.setattr(indexing, "IMAGES_PER_TRANSACTION", 5)
    files_before = sorted(Path("gallery").rglob("*"))
    assert search_gallery().embedded_count == GALLERY_SIZE + 1  # one query is a copy of a gallery image
    assert sorted(Path("gallery").rglob("*")) == files_before
    Path("gallery/0").rename("gallery/renamed")
    assert search_gallery().embedded_count == 0
    path = Path("gallery/1/03.png")
    status = path.stat()
    write_image(path, 200)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    result = search_gallery()
    assert result.embedded_count == 1
    assert result.results == search_gallery(cache=False).results
    assert search_gallery(model="hog").embedded_count == GALLERY_SIZE + 2


def test_no_cache_writes_nothing():
    search_gallery(cache=False)
    assert not Path("cache").exists()


def test_damaged_index_is_rebuilt():
    expected = search_gallery().results
    [path] = Path("cache").rglob("*.sqlite")
    path.write_bytes(b"damaged" * 1000)
    messages = []
    assert search_gallery(log=messages.append).results == expected
    assert "damaged search index" in messages[0]
    assert search_gallery().embedded_count == 0


def test_unwritable_cache_is_reported():
    Path("cache").touch()
    messages = []
    assert search_gallery(log=messages.append).gallery_count == GALLERY_SIZE
    assert "not cached" in messages[0]


def test_file_replaced_during_search_is_not_cached():
    def replace_query(description, completed, total):
        write_image(Path("queries/a.png"), 300)

    search_gallery("queries/a.png", progress=replace_query)
    write_image(Path("queries/a.png"), 100)
    assert search_gallery("queries/a.png").embedded_count == 1


def test_command_names_and_skips_unreadable_images(run_cli):
    Path("gallery/empty.jpg").touch()
    Path("gallery/cut.png").write_bytes(Path("queries/a.png").read_bytes()[:200])
    Path("gallery/photo.heic").write_bytes(b"heic")
    Path("gallery/link.jpg").symlink_to("missing.jpg")
    Path("gallery/cycle").symlink_to(".")
    for name in (".hidden.jpg", "notes.txt"):
        Path("gallery", name).touch()
    expected = ["gallery/cut.png", "gallery/empty.jpg", "gallery/link.jpg", "gallery/photo.heic"]
    for _ in ("embedded", "cached"):
        result = run_cli("search", "queries/b.png", "gallery", "--model", "histogram", "--json")
        output = json.loads(result.stdout)
        assert [file["path"] for file in output["skipped"]] == expected
        assert all(f"Skipped {path}" in result.stderr for path in expected)
        assert output["gallery_count"] == GALLERY_SIZE
        assert output["results"][0]["query"] == "queries/b.png"
        assert output["results"][0]["matches"][0] == {
            "path": "gallery/1/03.png",
            "distance": pytest.approx(0, abs=1e-6),
            "is_match": None,
        }


def test_threshold_is_strict():
    threshold = search_gallery("queries/a.png").results[0].matches[2].distance
    matches = search_gallery("queries/a.png", threshold=threshold, top_k=4).results[0].matches
    assert [match.is_match for match in matches] == [True, True, False, False]


def test_sheets_show_images_and_escape_names(run_cli):
    Path("gallery/1/03.png").rename("gallery/<script>\x1b[2J.png")
    args = ["search", "queries", "gallery", "--model", "histogram", "--top-k", 3, "--threshold", 0.001]
    assert "\x1b" not in run_cli(*args, "--report", "sheet.html").stdout
    page = Path("sheet.html").read_text(encoding="utf-8")
    assert page.count('<img class="thumbnail"') == 8
    assert page.count('<div class="right"') == 1
    assert "&lt;script&gt;" in page
    run_cli(*args, "--report", "sheet.png")
    with Image.open("sheet.png") as sheet, Image.open("queries/a.png") as query:
        assert sheet.getpixel((7, 7)) == pytest.approx(query.getpixel((0, 0)), abs=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "missing.jpg"}, "neither an image file"),
        ({"query": __file__}, "No query image is readable"),
        ({"query": "empty"}, "contains no JPEG"),
        ({"top_k": 0}, "--top-k is 0"),
        ({"threshold": float("nan")}, "positive number"),
        ({"threshold": 1, "false_accept_rate": 0.01}, "not both"),
        ({"false_accept_rate": 0.01}, "no threshold is calibrated"),
        ({"report": "sheet.pdf"}, "must end in"),
        ({"report": "gallery/0/00.png", "force": True}, "overlaps the input"),
        ({"flip": True}, "would ignore flip"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    Path("empty").mkdir()
    search_gallery()  # a filled index must not hide an error
    with pytest.raises(CasebenchError, match=message):
        search_gallery(**options)


def test_embed_takes_directory_without_labels(run_cli):
    result = run_cli("embed", "histogram", "--dataset", "gallery", "--out", "out.npz")
    assert f"{GALLERY_SIZE} images without labels" in result.output
    embeddings = read_submission("out.npz")
    assert len(embeddings) == GALLERY_SIZE
    assert (embeddings["1/03.png"] == casebench.embed_images("histogram", ["queries/b.png"])[0]).all()
    with pytest.raises(CasebenchError, match="has no query split"):
        casebench.embed("histogram", "gallery", "out.npz", grey="query")
