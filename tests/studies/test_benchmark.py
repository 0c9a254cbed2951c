"""`benchmark`: suites, reuse of stored results, leakage checks and output checks."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.paths import FIXTURE_DIRECTORY, PROJECT_DIRECTORY
from helpers.training import TINY_MODEL_ARGS, TINY_MODEL_OPTIONS, write_sysu
from PIL import Image

import casebench
from casebench import CasebenchError
from casebench.datasets.dataset import Dataset
from casebench.methods import registry
from casebench.methods.config import PRESETS
from casebench.methods.run import read_run
from casebench.report.paper import find_paper_table, load_paper_scores
from casebench.report.scorecards import scorecards, write_scorecards
from casebench.studies.benchmark import migration
from casebench.studies.benchmark.suites import SUITES

TRAIN_OPTIONS = TINY_MODEL_OPTIONS | {"steps": 3, "device": "cpu"}
RENDER_OPTIONS = {"train_identities": 4, "test_identities": 3, "views": 3, "poses": 2, "size": (32, 64)}
PLUGIN_SOURCE = """\
from casebench.methods.registry import register
from casebench.methods.learned.bot import BagOfTricks

@register("mine")
class Mine(BagOfTricks):
    version = {version}
"""


@pytest.fixture
def training_environment(monkeypatch):
    """Skip without PyTorch, and unregister the methods that the test registers."""
    pytest.importorskip("timm", reason='needs pip install ".[torch]"')
    monkeypatch.setattr("casebench.training.visualization.plot_loss_curves", lambda *args: b"")  # slow
    builtin_names = set(registry.METHODS)
    yield
    for name in set(registry.METHODS) - builtin_names:
        del registry.METHODS[name]


@pytest.fixture(scope="module")
def smpl_directory(tmp_path_factory):
    """A small SMPL-reID in which clothes change."""
    directory = tmp_path_factory.mktemp("smpl-reid")
    casebench.render_smpl(directory, **RENDER_OPTIONS, train_outfits=2, labels="keypoints")
    return directory


@pytest.fixture(scope="module")
def control_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("control")
    casebench.render_smpl(directory, **RENDER_OPTIONS, change="none")
    return directory


@pytest.fixture
def smpl_copy(smpl_directory, tmp_path):
    return shutil.copytree(smpl_directory, tmp_path / "data/smpl-reid")


def write_duke(root, seed=0):
    """Write DukeMTMC-reID's layout. Identities differ in hue, but hardly in luminance."""
    rng = np.random.default_rng(seed)
    colours = [(250, 40, 40), (10, 170, 10), (60, 100, 230), (190, 40, 200)]
    for directory_name, first_identity, cameras in (
        ("bounding_box_train", 1, (1, 2)),
        ("query", 5, (1,)),
        ("bounding_box_test", 5, (2, 8)),
    ):
        (root / directory_name).mkdir(parents=True)
        for identity_index, camera_index, frame in np.ndindex(4, len(cameras), 2):
            pixels = (colours[identity_index] + rng.normal(0, 9, (60, 24, 3)) + rng.normal(0, 9)).clip(0, 255)
            name = f"{first_identity + identity_index:04}_c{cameras[camera_index]}_f{frame:07}.jpg"
            Image.fromarray(pixels.astype(np.uint8)).save(root / directory_name / name)
    return root


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.npz")}


def flip_image(path):
    Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(path)


def count_computed_results(dataset, output_directory, methods, **options):
    """Run a one-step benchmark, and return how many results it did not reuse."""
    messages = []
    options = TRAIN_OPTIONS | {"steps": 1} | options
    summary = casebench.benchmark(
        (), dataset, output_directory, methods=methods, seeds=1, log=messages.append, **options
    )
    assert not summary.failures
    return len(messages)


def write_backbone_weights(path):
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model(TINY_MODEL_OPTIONS["backbone"]).state_dict(), path)
    return path


@pytest.mark.usefixtures("training_environment")
def test_benchmark_scores_every_method_like_evaluate(smpl_directory, tmp_path):
    summary = casebench.benchmark(
        "clothes-change", smpl_directory, tmp_path / "out", seeds=1, **TRAIN_OPTIONS
    )
    [board] = summary.boards
    assert not summary.failures
    assert len(board.standings) == len(casebench.list_methods()) + 1
    assert [note.split()[0] for note in summary.skipped] == ["Div-Market", "Market-1501"]
    pcb = next(standing for standing in board.standings if standing.label == "PCB (reimplemented, 3 steps)")
    assert pcb.details == {"backbone": "test_resnet", "trained on": "SMPL-reID", "input": "32x64"}
    run_directory = next(tmp_path.glob("out/runs/*/pcb-seed0"))
    submission = casebench.embed(run_directory, smpl_directory, tmp_path / "pcb.npz")
    assert pcb.cards[0].result.scores == casebench.evaluate(submission, smpl_directory)[0].scores


@pytest.mark.usefixtures("training_environment")
def test_benchmark_continues_after_failure_and_retries_only_missing_results(smpl_directory, tmp_path):
    from casebench.methods.learned.bot import BagOfTricks

    failing_seeds = {1}

    @registry.register("flaky")
    class Flaky(BagOfTricks):
        def forward(self, batch):
            return 1 / 0 if self.settings.seed in failing_seeds else super().forward(batch)

    def run_benchmark(**options):
        return casebench.benchmark(
            (), smpl_directory, tmp_path, methods=["flaky", "hog"], seeds=3, **TRAIN_OPTIONS | options
        )

    first_summary = run_benchmark()
    first_mtimes = get_result_mtimes(tmp_path)
    [failure] = first_summary.failures
    assert re.search("flaky-seed1 failed: .*division by zero", failure)
    assert first_summary.results["seed"].to_list() == [0, 2, None]

    failing_seeds.clear()
    shutil.rmtree(next(tmp_path.glob("runs/*/flaky-seed0")))
    second_summary = run_benchmark()
    assert not second_summary.failures
    assert second_summary.results["seed"].to_list() == [0, 1, 2, None]
    assert first_mtimes.items() < get_result_mtimes(tmp_path).items()
    assert not list(tmp_path.glob("runs/*/flaky-seed0"))
    with pytest.raises(CasebenchError, match="steps is 3, not 4"):
        run_benchmark(steps=4)


@pytest.mark.usefixtures("training_environment")
def test_duke_suite_scores_methods_and_submissions_in_four_grey_settings(run_cli, tmp_path):
    duke = write_duke(tmp_path / "data/DukeMTMC-reID")
    casebench.embed("histogram", duke, "mine.csv")
    casebench.embed("histogram", duke, "mine-grey.npz", grey="query")
    args = "--method cmgan --method histogram --seeds 2 --steps 3 --precision fp32"
    args += " --submission mine.csv --submission mine-grey.npz"
    args += " --results seeds.csv --table t.md --report page.html --paper-scores"
    result = run_cli("benchmark", "duke-grey", *args.split(), *TINY_MODEL_ARGS)
    assert result.exit_code == 0, result.output
    rows = pl.read_csv("seeds.csv")
    suffixes = ["", ", grey query", ", grey gallery", ", grey query and gallery"]
    expected_tests = [f"Table 3: DukeMTMC-reID{suffix}" for suffix in suffixes]
    assert rows["test"].unique(maintain_order=True).to_list() == expected_tests
    histogram_maps = rows.filter(pl.col("method").str.contains("ours"))["mAP"]
    submitted_maps = rows.filter(pl.col("method").str.contains("submitted"))["mAP"]
    assert submitted_maps.to_list() == histogram_maps[:2].to_list()
    assert histogram_maps[0] == 1 > histogram_maps[1]
    run_directory = next(tmp_path.glob("benchmark/runs/*/cmgan-seed1"))
    for grey, actual_map in zip([None, "query", "gallery", "both"], rows.filter(seed=1)["mAP"], strict=True):
        submission = casebench.embed(run_directory, duke, f"{grey}.npz", grey=grey, precision="fp32")
        assert actual_map == pytest.approx(casebench.evaluate(submission, duke)[0].mAP, abs=1e-5)
    assert "cmGAN (reimplemented, 3 steps)" in Path("page.html").read_text()
    assert "±" in Path("t.md").read_text()
    assert "query gray gallery rgb" in Path("t.md").read_text()


@pytest.mark.usefixtures("training_environment")
def test_sysu_suite_has_board_for_each_protocol(tmp_path):
    sysu = write_sysu(tmp_path / "sysu")
    summary = casebench.benchmark("sysu", sysu, tmp_path / "out", seeds=1, **TRAIN_OPTIONS)
    assert not summary.failures
    assert [len(board.standings) for board in summary.boards] == [9, 9]
    assert [board.paper for board in summary.boards] == [
        (4, "SYSU-MM01", f"{search}_search_single_shot") for search in ("all", "indoor")
    ]


@pytest.mark.usefixtures("training_environment")
def test_ablation_suite_disables_one_loss_per_run(smpl_directory, tmp_path):
    summary = casebench.benchmark(
        "ablation", smpl_directory, tmp_path, seeds=1, **TRAIN_OPTIONS | {"steps": 1}
    )
    assert "CASE-Net without triplet (reimplemented, 1 step)" in summary.results["method"]
    losses_by_run = {
        path.name: pl.read_csv(path / "losses.csv").columns for path in tmp_path.glob("runs/*/*")
    }
    for part in registry.METHODS["casenet"].components:
        loss_name = part.replace("-", " ")
        assert loss_name in losses_by_run["casenet-seed0"]
        assert loss_name not in losses_by_run[f"casenet-without-{part}-seed0"]


@pytest.mark.parametrize("suite_name", SUITES)
def test_find_paper_table_covers_every_suite(suite_name):
    suite = SUITES[suite_name]
    protocol = "all-single-shot" if suite_name == "sysu" else "market"
    paper_tables = set()
    for spec in suite.task_specs:
        dataset = Dataset("test", Path(), pl.DataFrame(), "generated", paper_name=spec.test_dataset_name)
        paper_tables.add(find_paper_table(dataset, protocol, grey=spec.grey, table_number=suite.table_number))
    assert len(paper_tables) == len(suite.task_specs)
    assert (None in paper_tables) == (suite_name == "ablation")  # the paper has no ablation on SMPL-reID
    for paper_table in paper_tables - {None}:
        assert load_paper_scores(paper_table)["method"].str.contains("CASE-Net").any()


def test_ablation_suite_writes_no_paper_table_for_smpl_reid(run_cli, smpl_directory):
    args = ["--dataset", smpl_directory, "--method", "histogram", "--table", "t.md", "--paper-scores"]
    assert run_cli("benchmark", "ablation", *args).exit_code == 0
    assert "In the paper" not in Path("t.md").read_text()


def test_datasets_with_same_names_get_separate_results(tmp_path):
    datasets = [write_duke(tmp_path / str(seed), seed) for seed in range(2)]
    results = casebench.benchmark((), datasets, tmp_path / "out", methods="hog").results
    assert results["fingerprint"].n_unique() == 1
    assert results["mAP"].n_unique() == 2


def test_revised_method_is_rescored_and_old_results_are_kept(tmp_path, monkeypatch):
    duke = write_duke(tmp_path / "duke")
    output_directory = tmp_path / "out"
    old_results = casebench.benchmark((), duke, output_directory, methods="hog").results
    old_mtimes = get_result_mtimes(output_directory)
    monkeypatch.setitem(registry.DESCRIPTORS, "hog", registry.DESCRIPTORS["histogram"]._replace(revision=2))
    new_results = casebench.benchmark((), duke, output_directory, methods="hog").results
    assert old_results["mAP"].item() < new_results["mAP"].item() == 1
    assert old_mtimes.items() < get_result_mtimes(output_directory).items()


def test_edited_test_images_are_rescored(smpl_copy, tmp_path):
    dataset = casebench.load_dataset(smpl_copy)
    old_map = casebench.benchmark((), dataset, tmp_path / "out", methods="hog").results["mAP"].item()
    for path in smpl_copy.glob("query/*.jpg"):
        flip_image(path)
    new_map = casebench.benchmark((), dataset, tmp_path / "out", methods="hog").results["mAP"].item()
    expected_map = casebench.evaluate(casebench.embed("hog", dataset, tmp_path / "hog.npz"), dataset)[0].mAP
    assert new_map != old_map
    assert new_map == pytest.approx(expected_map, abs=1e-5)


def test_copied_dataset_reuses_results(smpl_directory, smpl_copy, tmp_path):
    assert count_computed_results(smpl_directory, tmp_path / "out", "hog") == 1
    assert count_computed_results(smpl_copy, tmp_path / "out", "hog", precision="fp32") == 0


@pytest.mark.usefixtures("training_environment")
def test_edited_training_image_retrains_only_trained_methods(smpl_copy, tmp_path):
    methods = ["bot", "untrained", "hog"]
    assert count_computed_results(smpl_copy, tmp_path / "out", methods) == 3
    flip_image(min(smpl_copy.glob("bounding_box_train/*.jpg")))
    assert count_computed_results(smpl_copy, tmp_path / "out", methods) == 1
    assert len(list(tmp_path.glob("out/runs/*/bot-seed0"))) == 2


@pytest.mark.usefixtures("training_environment")
def test_replaced_weights_file_recomputes_methods_with_backbone(smpl_directory, tmp_path):
    methods = ["bot", "untrained", "hog"]
    weights = write_backbone_weights(tmp_path / "weights.safetensors")
    assert count_computed_results(smpl_directory, tmp_path / "out", methods, weights=weights) == 3
    assert count_computed_results(smpl_directory, tmp_path / "out", methods, weights=weights) == 0
    write_backbone_weights(weights)
    assert count_computed_results(smpl_directory, tmp_path / "out", methods, weights=weights) == 2


@pytest.mark.usefixtures("training_environment")
def test_edited_keypoint_label_retrains_fd_gan(smpl_copy, tmp_path):
    assert count_computed_results(smpl_copy, tmp_path / "out", "fd-gan") == 1
    first_path, second_path = casebench.load_dataset(smpl_copy).images.filter(split="train")[
        "keypoints_path"
    ][:2]
    shutil.copy(smpl_copy / first_path, smpl_copy / second_path)
    assert count_computed_results(smpl_copy, tmp_path / "out", "fd-gan") == 1


@pytest.mark.usefixtures("training_environment")
def test_other_precision_does_not_reuse_results(smpl_directory, tmp_path):
    from casebench.acceleration import device

    methods = ["bot", "untrained", "hog"]
    assert count_computed_results(smpl_directory, tmp_path, methods, precision="fp32") == 3
    summary = casebench.benchmark(
        (),
        smpl_directory,
        tmp_path,
        methods=methods,
        seeds=1,
        **TRAIN_OPTIONS | {"steps": 1, "precision": "bf16"},
    )
    if device.choose_runtime("cpu").bf16:
        assert len(get_result_mtimes(tmp_path)) == 5
    else:
        assert len(summary.failures) == 2


@pytest.mark.usefixtures("training_environment")
def test_edited_plugin_is_retrained(run_cli, smpl_directory):
    args = ["--dataset", smpl_directory, "--method", "mine", "--seeds", 1, "--steps", 1, *TINY_MODEL_ARGS]
    for version, expected_count in ((1, 1), (1, 0), (2, 1)):
        Path("mine.py").write_text(PLUGIN_SOURCE.format(version=version))
        result = run_cli("--plugin", "mine.py", "benchmark", *args)
        assert result.exit_code == 0, result.output
        assert result.stderr.count(" mAP\n") == expected_count


@pytest.mark.parametrize("is_edited", [False, True])
def test_format_1_result_is_reused_unless_dataset_is_newer(tmp_path, is_edited):
    dataset_directory = shutil.copytree(FIXTURE_DIRECTORY / "smpl-reid/format-1", tmp_path / "dataset")
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "format-1/benchmark", tmp_path / "out")
    [result_path] = output_directory.rglob("*.npz")
    result_path.touch()
    if is_edited:
        image_path = min(dataset_directory.glob("query/*"))
        flip_image(image_path)
        os.utime(image_path, (time.time() + 5, time.time() + 5))
    for expected_count in (int(is_edited), 0):
        messages = []
        summary = casebench.benchmark(
            (), dataset_directory, output_directory, methods="histogram", log=messages.append
        )
        assert len(messages) == expected_count
        assert "clothes change" in summary.boards[0].title


@pytest.mark.usefixtures("training_environment")
@pytest.mark.parametrize(("overrides", "expected_count"), [({}, 0), ({"warmup": 0.5}, 1)])
def test_format_1_result_is_reused_only_for_its_own_config(
    smpl_directory, tmp_path, overrides, expected_count
):
    dataset = casebench.load_dataset(smpl_directory)
    output_directory = tmp_path / "out"
    budget = {"preset": "quick", "steps": 1, "backbone": "test_resnet", "weights": "random"}
    budget |= {"size": [32, 64], "people": 3, "rate": 0.004}
    cell_directory = output_directory / "cells" / migration._compute_format_1_train_key(dataset) / "bot-seed0"
    cell_directory.mkdir(parents=True)
    (output_directory / "benchmark.json").write_text(json.dumps({"format_version": 1, "budget": budget}))
    cards = scorecards(casebench.embed("histogram", dataset, tmp_path / "mine.npz"), dataset)
    write_scorecards(cell_directory / f"{migration._compute_format_1_test_key(dataset)}.npz", cards)
    with pytest.raises(CasebenchError, match="backbone is 'test_resnet', not"):
        casebench.benchmark((), dataset, output_directory, methods="bot")
    assert count_computed_results(dataset, output_directory, "bot", overrides=overrides) == expected_count


@pytest.mark.usefixtures("training_environment")
def test_sweep_adds_row_for_each_value_of_keys_that_method_has(run_cli, smpl_directory):
    Path("config.toml").write_text("epochs = 3\nwarmup = 0.5")
    args = [
        "--dataset",
        smpl_directory,
        "--seeds",
        1,
        "--steps",
        1,
        "--config",
        "config.toml",
        *TINY_MODEL_ARGS,
    ]
    args += [
        "--method",
        "bot",
        "--method",
        "pcb",
        "--method",
        "hog",
        "--set",
        "label_smoothing=0.2",
        "--results",
        "seeds.csv",
    ]
    result = run_cli("benchmark", *args, "--sweep", "margin=0.1,1", "--sweep", "lr=0.002")
    assert result.exit_code == 0, result.output
    assert pl.read_csv("seeds.csv")["method"].to_list() == [
        "BoT, margin=0.1, lr=0.002 (reimplemented, 1 step)",
        "BoT, margin=1, lr=0.002 (reimplemented, 1 step)",
        "PCB, lr=0.002 (reimplemented, 1 step)",
        "HOG (reimplemented, no training)",
    ]
    configs = [read_run(path).settings.to_flat_dict() for path in Path().glob("benchmark/runs/*/bot-seed0")]
    assert {
        (config["margin"], config["label_smoothing"], config["lr"], config["warmup"]) for config in configs
    } == {
        (0.1, 0.2, 0.002, 0.5),
        (1.0, 0.2, 0.002, 0.5),
    }
    result = run_cli("benchmark", *args, "--force", "--sweep", "margin=1.0,2", "--lr", 0.002)
    assert result.stderr.count(" mAP\n") == 1


@pytest.mark.usefixtures("training_environment")
def test_rows_show_backbone_and_input_size_of_each_method(smpl_directory, tmp_path, monkeypatch):
    from casebench.methods.learned.rgb_infrared import TwoStream

    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"] | {"backbone": "test_vit"})
    monkeypatch.setattr("casebench.training.backbone_defaults.DEFAULT_BACKBONE", "test_vit")
    monkeypatch.setattr(TwoStream, "defaults", {"backbone": "test_resnet", "size": (32, 64)})
    options = {"methods": ["two-stream", "untrained"], "seeds": 1, "steps": 1, "identities_per_batch": 2}
    summary = casebench.benchmark((), smpl_directory, tmp_path, weights="random", **options)
    assert summary.results["backbone", "input"].rows() == [("test_resnet", "32x64"), ("test_vit", "64x128")]


@pytest.mark.usefixtures("training_environment")
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"overrides": {"margni": 1}}, "Did you mean 'margin'"),
        ({"sweep": {"temperature": [0.1]}}, "not a config key of any of these methods"),
        ({"sweep": {"margin": [1, -1]}}, "margin is -1"),
        ({"sweep": {"margin": [1, "1.0"]}}, "repeats a config"),
        ({"sweep": {"margin": "0.1,1"}}, "Pass a list"),
    ],
)
def test_invalid_config_is_rejected_before_any_work(smpl_directory, tmp_path, options, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        count_computed_results(smpl_directory, tmp_path / "out", "bot", **options)
    assert not (tmp_path / "out").exists()


def test_descriptors_need_no_torch(smpl_directory, tmp_path):
    script = "import sys, casebench; casebench.benchmark((), *sys.argv[1:], methods='hog')"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, smpl_directory, tmp_path], check=True)
    assert len(get_result_mtimes(tmp_path)) == 1


@pytest.mark.usefixtures("training_environment")
class TestLeakage:
    @pytest.fixture
    def run_directory(self, smpl_directory, tmp_path):
        return casebench.train("bot", smpl_directory, tmp_path / "run", steps=1, **TINY_MODEL_OPTIONS).folder

    def test_untrained_rejects_reid_run(self, smpl_directory, run_directory, tmp_path):
        for weights in (run_directory, run_directory / "weights.safetensors"):
            with pytest.raises(CasebenchError, match="trained for re-identification"):
                count_computed_results(smpl_directory, tmp_path / "out", "untrained", weights=weights)
        assert not (tmp_path / "out").exists()

    def test_default_methods_skip_untrained_for_reid_run(
        self, smpl_directory, run_directory, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(
            "casebench.studies.benchmark.runner.BenchmarkRunner.run_jobs", lambda self, jobs: None
        )
        summary = casebench.benchmark(
            (), smpl_directory, tmp_path / "out", **TINY_MODEL_OPTIONS | {"weights": run_directory}
        )
        assert [note.split(":")[0] for note in summary.skipped] == ["untrained is skipped"]

    def test_untrained_label_names_third_party_weights(self, smpl_directory, tmp_path):
        options = TRAIN_OPTIONS | {"weights": write_backbone_weights(tmp_path / "market.safetensors")}
        results = casebench.benchmark(
            (), smpl_directory, tmp_path / "out", methods="untrained", **options
        ).results
        assert results["method"].item() == "backbone (market.safetensors, not fine-tuned)"

    def test_weights_trained_on_test_identities_are_rejected(self, smpl_copy, run_directory, tmp_path):
        images = casebench.load_dataset(smpl_copy).images.select("path", "split", "identity", "camera")
        test_split = pl.when(pl.col("camera") == 1).then(pl.lit("query")).otherwise(pl.lit("gallery"))
        swapped_split = pl.when(split="train").then(test_split).otherwise(pl.lit("train"))
        images.with_columns(split=swapped_split).write_csv(smpl_copy / "swapped.csv")
        with pytest.raises(CasebenchError, match="test identities"):
            count_computed_results(smpl_copy / "swapped.csv", tmp_path / "out", "bot", weights=run_directory)
        assert not (tmp_path / "out").exists()

    def test_dataset_split_by_image_is_rejected(self, smpl_copy, tmp_path):
        images = casebench.load_dataset(smpl_copy).images.select("path", "identity", "camera")
        splits = np.resize(["train", "query", "gallery"], len(images))
        images.with_columns(split=splits).write_csv(smpl_copy / "by-image.csv")
        with pytest.raises(CasebenchError, match="both the training and the test"):
            count_computed_results(smpl_copy / "by-image.csv", tmp_path / "out", "bot")
        assert not (tmp_path / "out").exists()

    def test_missing_weights_file_is_rejected(self, smpl_directory, tmp_path):
        with pytest.raises(CasebenchError, match="neither a file nor a finished run"):
            count_computed_results(smpl_directory, tmp_path / "out", "bot", weights=tmp_path / "typo.pth")
        assert not (tmp_path / "out").exists()


def test_suite_ignores_control_beside_default_dataset(run_cli, smpl_copy, control_directory):
    shutil.copytree(control_directory, "data/control")
    result = run_cli("benchmark", "--method", "hog", "--results", "seeds.csv", "--table", "t.csv")
    assert result.exit_code == 0, result.output
    assert "clothes change" in result.stdout.splitlines()[0]
    [row] = pl.read_csv("seeds.csv").to_dicts()
    assert (row["test"], row["fingerprint"]) == (
        "Table 1: SMPL-reID",
        casebench.load_dataset(smpl_copy).fingerprint,
    )
    assert "clothes change" in row["protocol description"]
    assert (row["backbone"], row["trained on"], row["input"]) == (None, None, None)
    assert "'-" not in Path("t.csv").read_text()


@pytest.mark.parametrize("args", [[], ["clothes-change", "--dataset", "data/control"]])
def test_suite_rejects_control_as_only_dataset(run_cli, control_directory, args):
    shutil.copytree(control_directory, "data/control")
    result = run_cli("benchmark", "--method", "hog", *args)
    assert result.exit_code == 1
    assert "clothes do not change" in result.stderr


def test_suite_rejects_grey_copy(tmp_path):
    summary = casebench.make_grey(write_duke(tmp_path / "duke"), tmp_path / "grey", grey="query")
    with pytest.raises(CasebenchError, match="copy with grey query"):
        casebench.benchmark("duke-grey", summary.folder, tmp_path / "out", methods="hog")


def test_submissions_with_same_name_get_distinct_rows(smpl_directory, tmp_path):
    paths = [
        casebench.embed(method, smpl_directory, tmp_path / f"{method}.npz", name="mine")
        for method in ("hog", "histogram")
    ]
    summary = casebench.benchmark((), smpl_directory, tmp_path / "out", methods="hog", submissions=paths * 2)
    assert summary.results["method"][1:].to_list() == [
        "mine (submitted, hog.npz)",
        "mine (submitted, histogram.npz)",
    ]


def test_submission_that_fits_two_datasets_is_rejected(tmp_path):
    datasets = [write_duke(tmp_path / str(seed), seed) for seed in range(2)]
    submission = casebench.embed("hog", datasets[0], tmp_path / "mine.npz")
    with pytest.raises(CasebenchError, match="fit several datasets"):
        casebench.benchmark((), datasets, tmp_path / "out", methods="hog", submissions=submission)


@pytest.mark.parametrize("option", ["--results", "--table"])
@pytest.mark.parametrize(
    "target", ["data/smpl-reid/manifest.csv", "mine.csv", "keypoints.csv", "benchmark/runs/bot/losses.csv"]
)
def test_force_does_not_overwrite_input(run_cli, smpl_copy, option, target):
    casebench.embed("histogram", smpl_copy, "mine.csv")
    Path("benchmark/runs/bot").mkdir(parents=True)
    Path("benchmark/runs/bot/losses.csv").write_text("step")
    Path("keypoints.csv").write_text("image")
    original_content = Path(target).read_bytes()
    args = ["--method", "hog", "--submission", "mine.csv", "--keypoints", "keypoints.csv", "--force"]
    result = run_cli("benchmark", *args, option, target)
    assert result.exit_code == 1
    assert "overwritten" in result.stderr
    assert Path(target).read_bytes() == original_content


def test_two_processes_compute_each_result_once(smpl_directory, tmp_path):
    args = ["--dataset", smpl_directory, "--method", "hog", "--method", "lomo", "--method", "histogram"]
    command = [sys.executable, "-m", "casebench", "benchmark", *args]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    stdouts, stderrs = zip(*(process.communicate() for process in processes), strict=True)
    assert stdouts[0] == stdouts[1]
    assert "LOMO" in stdouts[0]
    assert "".join(stderrs).count(" mAP\n") == 3


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("duke-grey", "DukeMTMC-reID is absent. Its authors"),
        ("", "casebench render-smpl"),
        ("sysu --dataset DATASET", "use only SYSU-MM01"),
        ("--dataset DATASET --method pbc", "'pbc' is not"),
        ("--dataset DATASET --method pcb-without-triplet", "no part"),
        ("--dataset DATASET --method hog --submission other.csv", "fits none"),
        ("--dataset DATASET --method hog --out .", "new or empty"),
        ("--dataset DATASET --method hog --results other.csv", "exists"),
        ("--dataset DATASET --method hog --results seeds.xlsx", "cannot write the .xlsx"),
        ("--dataset DATASET --method hog --set margin=1", "none of the methods has a config"),
        ("--dataset DATASET --method hog --lr 0", "Use a positive number"),
        ("--dataset DATASET --sweep seed=1,2", "use seeds"),
        ("--dataset DATASET --lr 0.1 --sweep lr=1,2", "set twice"),
        (
            "--dataset DATASET --sweep lr=1,2,3,4,5 --sweep a=1,2,3,4,5 --sweep b=1,2,3,4,5",
            "125 combinations",
        ),
    ],
)
def test_invalid_options_are_rejected_before_any_work(run_cli, smpl_directory, args, expected_message):
    Path("other.csv").write_text("image,f0\nunknown.jpg,1\n")
    result = run_cli("benchmark", *(smpl_directory if arg == "DATASET" else arg for arg in args.split()))
    assert result.exit_code == 1
    assert expected_message in result.output
    assert [path.name for path in Path().iterdir()] == ["other.csv"]


def test_fd_gan_is_skipped_without_keypoints(run_cli, tmp_path):
    duke = write_duke(tmp_path / "duke")
    result = run_cli("benchmark", "--dataset", duke, "--method", "fd-gan", "--method", "hog")
    assert result.exit_code == 0
    assert "fd-gan is skipped" in result.stderr
    assert "HOG" in result.stdout


@pytest.mark.usefixtures("training_environment")
def test_documented_plugin_runs_in_benchmark(run_cli, smpl_copy):
    page = (PROJECT_DIRECTORY / "docs/new-method.md").read_text()
    source, commands = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.S)
    assert len(source.splitlines()) < 40
    Path("centre.py").write_text(source)
    render_args, train_args, benchmark_args = (shlex.split(line)[1:] for line in commands.splitlines())
    render_args += ["--train-identities", 4, "--test-identities", 3, "--views", 3, "--poses", 2]
    assert run_cli(*render_args, "--size", "32x64", "--workers", 1).exit_code == 0
    result = run_cli(*train_args, *TINY_MODEL_ARGS, "--steps", 2, "--eval-every", 1)
    assert result.exit_code == 0, result.output
    assert pl.read_csv("runs/centre/validation.csv")["step"].max() == 2
    result = run_cli(*benchmark_args, *TINY_MODEL_ARGS, "--steps", 2, "--seeds", 1)
    assert result.exit_code == 0, result.output
    for value in ("0.1", "1"):
        assert f"centre, centre_weight={value} (yours, 2 steps)" in result.stdout
    run_directories = list(Path().glob("benchmark/runs/*/centre-seed0"))
    assert {read_run(path).settings.hyperparameters["centre_weight"] for path in run_directories} == {0.1, 1}
    del registry.METHODS["centre"]
    assert "--plugin" in run_cli("embed", run_directories[0], "--dataset", smpl_copy).output
