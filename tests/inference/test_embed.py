import logging
import os
import re
import shutil
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers.paths import PROJECT_DIRECTORY
from helpers.training import read_submission

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import casebench
from casebench.acceleration.device import Runtime, choose_runtime
from casebench.acceleration.fusion import fuse_for_inference

DOCS_PAGE = PROJECT_DIRECTORY / "docs/embedding.md"
RANGE_TRANSFORMS = {
    "0-255": lambda x: 255 * x,
    "0-1": lambda x: x,
    "imagenet": transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}
INPUT_OPTIONS = {"size": (32, 64), "range": "0-1"}
INPUT_ARGS = ["--size", "32x64", "--range", "0-1"]
USER_MODULE_SOURCE = """
import torch
def row_means(images): return images.mean(3).flatten(1)
def build(): return row_means
def build_nothing(): pass
def returns_tuple(images): return images, images
def returns_one_row(images): return images[:1, 0, 0]
def returns_scalar(images): return images.sum()
def returns_nan(images): return images[:, 0, 0] * torch.nan
def raises(images): return images @ torch.ones(5, 5)
def build_with_long_error(): raise RuntimeError("context " * 100 + "root cause")
"""


@pytest.fixture(scope="module")
def image_paths(dataset_directory):
    return sorted((dataset_directory / "query").iterdir())


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx", reason='needs pip install ".[onnx]"')


@pytest.fixture(scope="module")
def exported_path(run_directory, tmp_path_factory):
    pytest.importorskip("onnx", reason='needs pip install ".[onnx]"')
    path = tmp_path_factory.mktemp("export") / "encoder.onnx"
    state_before = logging.getLogger("torch.onnx").level, os.environ.get("ORT_DISABLE_TELEMETRY")
    casebench.export_onnx(run_directory, path)
    assert (logging.getLogger("torch.onnx").level, os.environ.get("ORT_DISABLE_TELEMETRY")) == state_before
    return path


@pytest.fixture
def leaky_dataset(dataset_directory, tmp_path):
    """A CSV dataset whose test images are the training images of the `run` fixture, under other labels."""
    images = casebench.load_dataset(dataset_directory).images.filter(split="train")
    images.select(
        "camera",
        path=f"{dataset_directory}/" + pl.col("path"),
        identity=pl.col("identity").cast(pl.Int64) + 1000,
        split=pl.when(camera=1).then(pl.lit("query")).otherwise(pl.lit("gallery")),
    ).write_csv(tmp_path / "leaky.csv")
    return tmp_path / "leaky.csv"


def build_network(name="test_resnet"):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.uniform_(layer.running_var, 0.5, 1.5)
            nn.init.normal_(layer.running_mean, std=0.1)
    return network


@torch.no_grad()
def embed_with_torchvision(model, paths, input_range, interpolation=transforms.InterpolationMode.BILINEAR):
    """Return the reference embeddings, computed as torchreid does."""
    transform = transforms.Compose(
        [transforms.Resize((64, 32), interpolation), transforms.ToTensor(), RANGE_TRANSFORMS[input_range]]
    )
    return model.eval()(torch.stack([transform(Image.open(path)) for path in paths])).numpy()


def assert_embeddings_close(actual, expected, tolerance=1e-3):
    """`tolerance` is a fraction of the distance between different images."""
    median_distance = np.median(np.linalg.norm(expected - np.roll(expected, 1, 0), axis=1))
    assert np.linalg.norm(actual - expected, axis=1).max() < tolerance * median_distance


@pytest.mark.parametrize("input_range", RANGE_TRANSFORMS)
def test_embed_images_matches_torchvision_preprocessing(image_paths, input_range):
    model = build_network()
    fp32_embeddings = casebench.embed_images(
        model, image_paths, size=(64, 32), range=input_range, precision="fp32", batch_size=5
    )
    default_embeddings = casebench.embed_images(model, image_paths, size=(32, 64), range=input_range)
    assert model.training  # the caller's module is unchanged
    assert_embeddings_close(fp32_embeddings, embed_with_torchvision(model, image_paths, input_range))
    assert_embeddings_close(default_embeddings, fp32_embeddings, 0.1)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet", "test_convnext"])
@torch.no_grad()
def test_fusion_preserves_outputs(name):
    model = build_network(name).eval()
    images = torch.randn(3, 3, 64, 32)
    fused = fuse_for_inference(model, choose_runtime("cpu", "fp32"))
    for batch in (images, images[:2]):
        torch.testing.assert_close(fused(batch), model(batch), atol=1e-4, rtol=1e-3)
    if name == "test_resnet":
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())


class SharedConvolution(nn.Module):
    """One convolution feeds two batch norms, and in bf16 its large bias rounds the signal away."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 8, 8)
        self.first_norm = nn.BatchNorm2d(4)
        self.second_norm = nn.BatchNorm2d(4)
        self.conv.bias.data += 200
        self.second_norm.weight.data *= 3

    def forward(self, x):
        return (self.first_norm(self.conv(x)) + self.second_norm(self.conv(x))).flatten(1)


class Untraceable(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)[:, ::50] if x.sum() > 0 else None  # `view` fails on channels-last


@pytest.mark.parametrize("model", [SharedConvolution(), Untraceable()])
def test_embed_images_skips_optimizations_that_change_outputs(image_paths, model):
    actual = casebench.embed_images(model, image_paths, **INPUT_OPTIONS)
    assert_embeddings_close(actual, embed_with_torchvision(model, image_paths, "0-1"))


def test_embed_images_runs_swin(image_paths):
    model = timm.models.SwinTransformer((64, 32), embed_dim=8, depths=(2,), num_heads=(2,), window_size=4)
    actual = casebench.embed_images(model, image_paths, **INPUT_OPTIONS, precision="fp32")
    assert_embeddings_close(actual, embed_with_torchvision(model, image_paths, "0-1"))


BATCH_DEPENDENT_MODELS = {
    "batch norm": nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(2), nn.Flatten()).forward,
    "dropout": nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Dropout(0.2)).forward,
    "transposed": lambda images: images.flatten(1)[:, 3000 : 3000 + len(images)].T,
    "first image only": lambda images: images[0].reshape(len(images), -1),
}


@pytest.mark.parametrize("image_count", [1, 3, 8])
@pytest.mark.parametrize("name", BATCH_DEPENDENT_MODELS)
def test_embed_images_rejects_batch_dependent_model(image_paths, name, image_count):
    with pytest.raises(casebench.CasebenchError, match="same image in different batches"):
        casebench.embed_images(BATCH_DEPENDENT_MODELS[name], image_paths[:image_count], **INPUT_OPTIONS)


@pytest.mark.parametrize(("image_count", "batch_size"), [(1, None), (9, 8), (3, 1)])
def test_embed_images_supports_squeeze_on_last_batch_of_one(image_paths, image_count, batch_size):
    def extract_features(images):
        return nn.functional.normalize(images.mean((2, 3), keepdim=True).squeeze(), dim=1)

    expected = casebench.embed_images(extract_features, image_paths, **INPUT_OPTIONS)[:image_count]
    actual = casebench.embed_images(
        extract_features, image_paths[:image_count], **INPUT_OPTIONS, batch_size=batch_size
    )
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_activate_disables_tf32_only_for_fp32_and_restores_it(monkeypatch, precision):
    def get_precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    monkeypatch.setattr(torch.cuda, "device", nullcontext)  # the flags themselves need no GPU
    default_precisions = get_precisions()
    with Runtime(torch.device("cuda:0"), False, choose_runtime("cpu", precision).allow_tf32).activate():
        assert get_precisions() == (("ieee", "ieee") if precision == "fp32" else default_precisions)
    assert get_precisions() == default_precisions


def test_embed_records_name_and_metric_of_run(run_cli, run_directory, dataset_directory):
    assert run_cli("embed", run_directory, "--dataset", dataset_directory).exit_code == 0
    result = casebench.evaluate("submissions.csv", dataset_directory)[0]
    assert (result.method, result.distance, result.queries) == ("mine", "cosine", 12)
    assert "exists" in run_cli("embed", run_directory, "--dataset", dataset_directory).stderr


def test_embed_rejects_run_trained_on_test_identities(run_directory, leaky_dataset, tmp_path):
    copied_weights = shutil.copy(run_directory / "weights.safetensors", tmp_path / "copy.safetensors")
    for model, weights in (
        (run_directory, None),
        ("test_resnet", run_directory),
        ("test_resnet", copied_weights),
    ):
        with pytest.raises(casebench.CasebenchError, match="trained on 6 of the test identities"):
            casebench.embed(model, leaky_dataset, tmp_path / "out.npz", weights=weights)
    assert not (tmp_path / "out.npz").exists()


def test_embed_accepts_run_on_blind_test(run_directory, dataset_directory, tmp_path):
    casebench.export_blind(dataset_directory, tmp_path / "blind", tmp_path / "key.json")
    casebench.embed(run_directory, tmp_path / "blind", tmp_path / "out.npz")
    assert casebench.evaluate(tmp_path / "out.npz", tmp_path / "key.json")[0].queries == 12


def test_embed_images_loads_timm_weights_file(image_paths, tmp_path):
    model = build_network()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) / std)
    actual = casebench.embed_images(
        "test_resnet", image_paths, weights=tmp_path / "weights.safetensors", size=(32, 64), precision="fp32"
    )
    assert_embeddings_close(actual, embed_with_torchvision(model, image_paths, "0-1"))


@pytest.mark.parametrize("source", ["user_model:row_means", "user_model:build", "user_model.py:build"])
def test_embed_imports_model_from_working_directory(run_cli, dataset_directory, source):
    Path("user_model.py").write_text(USER_MODULE_SOURCE)
    import_path = list(sys.path)
    args = ["--dataset", dataset_directory, "--size", "48x96", "--range", "0-255", "--out", "out.npz"]
    assert run_cli("embed", source, *args).exit_code == 0
    assert sys.path == import_path
    name, embedding = next(iter(read_submission("out.npz").items()))
    assert embedding == pytest.approx(
        np.asarray(Image.open(dataset_directory / name)).mean(1).T.ravel(), abs=1e-3
    )


def test_model_files_each_import_their_own_siblings(image_paths, tmp_path):
    warning_filters = list(warnings.filters)
    for feature_dim in (2, 3):
        directory = tmp_path / str(feature_dim)
        (directory / "layers").mkdir(parents=True)
        (directory / "constants.py").write_text(f"FEATURE_DIM = {feature_dim}")
        (directory / "layers/pooling.py").write_text("from constants import FEATURE_DIM")
        (directory / "model.py").write_text(
            "import constants\n"
            "def extract(images):\n"
            "    from layers.pooling import FEATURE_DIM\n"
            "    return images.mean((2, 3))[:, :FEATURE_DIM]\n"
        )
        embeddings = casebench.embed_images(f"{directory}/model.py:extract", image_paths, **INPUT_OPTIONS)
        assert embeddings.shape[1] == feature_dim
    assert warnings.filters == warning_filters


@pytest.mark.parametrize(
    ("source", "args", "expected_message"),
    [
        ("model.py:row_means", [], "size (--size, such as 128x256) and range"),
        ("model.py:row_means", ["--size", "32x64"], "with range (--range"),
        ("model.py:returns_tuple", INPUT_ARGS, "returns a tuple"),
        ("model.py:returns_one_row", INPUT_ARGS, "(1, 32)"),
        ("model.py:returns_scalar", INPUT_ARGS, "shape ()"),
        ("model.py:returns_nan", INPUT_ARGS, "NaN or infinity for"),
        ("model.py:raises", INPUT_ARGS, "failed on a batch"),
        ("model.py:absent", INPUT_ARGS, "defines no 'absent'"),
        ("model.py:build_nothing", INPUT_ARGS, "returns a NoneType"),
        ("model.py:build_with_long_error", INPUT_ARGS, "root cause\n"),
        ("absent:row_means", INPUT_ARGS, "No module named 'absent'\n"),
        ("model.py", [], "not an ONNX model"),
        ("runs/typo", [], "not a run"),
        ("typo", [], "is not a run directory, an ONNX file"),
        ("histogram", ["--weights", "model.py"], "is for a timm model"),
    ],
)
def test_embed_rejects_invalid_model(run_cli, dataset_directory, source, args, expected_message):
    Path("model.py").write_text(USER_MODULE_SOURCE)
    result = run_cli("embed", source, "--dataset", dataset_directory, *args)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert not Path("submissions.csv").exists()


def test_embed_and_export_never_overwrite_model_files(run_cli, run_directory, dataset_directory):
    shutil.copytree(run_directory, "run")
    Path("my_model.py").write_text(USER_MODULE_SOURCE)
    Path("link.csv").symlink_to("my_model.py")
    Path("link.onnx").symlink_to("run/weights.safetensors")
    Path("weights.npz").write_text("weights")
    contents = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    embed_args = ["embed", "--dataset", dataset_directory]
    for args, expected_message in [
        ([*embed_args, "my_model:build", *INPUT_ARGS, "--out", "my_model.py"], ".npz"),
        ([*embed_args, "my_model:build", *INPUT_ARGS, "--out", "link.csv"], "overlaps the input"),
        ([*embed_args, "my_model.py:build", *INPUT_ARGS, "--out", "link.csv"], "overlaps the input"),
        (
            [*embed_args, "test_resnet", "--weights", "weights.npz", "--out", "weights.npz"],
            "overlaps the input",
        ),
        ([*embed_args, "run", "--out", "run/run.json"], ".npz"),
        (["export-onnx", "run", "--out", "run/weights.safetensors"], "must end in .onnx"),
        (["export-onnx", "run", "--out", "link.onnx"], "overlaps the input"),
    ]:
        result = run_cli(*args, "--force")
        assert result.exit_code == 1, args
        assert expected_message in result.stderr, args
    assert {path: path.read_bytes() for path in contents} == contents


class TorchreidModel(nn.Module):
    """Returns features only in eval mode."""

    def __init__(self):
        super().__init__()
        self.body = build_network()
        self.classifier = nn.Linear(self.body.num_features, 1)

    def forward(self, x):
        return self.classifier(self.body(x)) if self.training else self.body(x)


class FastReidModel(TorchreidModel):
    """Normalizes its input in place."""

    def forward(self, x):
        return super().forward(x.sub_(120).div_(58))


def run_documented_recipe(run_cli, dataset_directory, name):
    """Run the recipe `my_NAME.py` and its command from the docs, and return the result."""
    text = DOCS_PAGE.read_text()
    Path(f"my_{name}.py").write_text(re.search(rf"```python\n(# my_{name}\.py.*?)```", text, re.S)[1])
    args = re.search(rf"casebench (embed my_{name}:.*)", text)[1].replace("128x256", "32x64").split()
    return run_cli(*args, "--dataset", dataset_directory, "--out", "out.npz", "--precision", "fp32")


def assert_submission_matches(model, dataset_directory, *preprocessing):
    submission = read_submission("out.npz")
    expected = embed_with_torchvision(
        model, [dataset_directory / name for name in submission], *preprocessing
    )
    assert_embeddings_close(np.array(list(submission.values())), expected)


def test_torchreid_recipe_loads_training_checkpoint_strictly(run_cli, dataset_directory, monkeypatch):
    # As on PyPI, `models` is an attribute of the package, and `torchreid.models` cannot be imported.
    models = SimpleNamespace(build_model=lambda *_, **__: TorchreidModel())
    monkeypatch.setitem(sys.modules, "torchreid", SimpleNamespace(models=models))
    trained_model = TorchreidModel()
    trained_model.classifier = nn.Linear(trained_model.body.num_features, 751)
    nn.init.normal_(trained_model.body.bn1.bias)
    state_dict = nn.DataParallel(trained_model).cpu().state_dict()

    torch.save({"state_dict": dict(list(state_dict.items())[1:])}, "model.pth.tar")
    assert "Missing key" in run_documented_recipe(run_cli, dataset_directory, "torchreid").stderr
    torch.save({"state_dict": state_dict, "rank1": np.float32(0.9)}, "model.pth.tar")
    assert run_documented_recipe(run_cli, dataset_directory, "torchreid").exit_code == 0
    assert_submission_matches(trained_model, dataset_directory, "imagenet")


def test_fastreid_recipe_matches_its_preprocessing(run_cli, dataset_directory, monkeypatch):
    def do_nothing(*_, **__):
        pass

    model = FastReidModel()
    fake_module = SimpleNamespace(
        build_model=lambda _: model,
        get_cfg=lambda: SimpleNamespace(merge_from_file=do_nothing, merge_from_list=do_nothing),
        Checkpointer=lambda _: SimpleNamespace(load=do_nothing),
    )
    for name in ("config", "modeling.meta_arch", "utils.checkpoint"):
        monkeypatch.setitem(sys.modules, f"fastreid.{name}", fake_module)
    assert run_documented_recipe(run_cli, dataset_directory, "fastreid").exit_code == 0
    assert_submission_matches(model, dataset_directory, "0-255", transforms.InterpolationMode.BICUBIC)


def test_exported_run_matches_run(run_cli, run_directory, exported_path, dataset_directory):
    assert str(Path(timm.__file__).parent).encode() not in exported_path.read_bytes()
    casebench.embed(run_directory, dataset_directory, "run.npz", precision="fp32")
    casebench.embed(exported_path, dataset_directory, "onnx.npz", batch_size=7)
    actual = np.load("onnx.npz")
    assert_embeddings_close(actual["embedding"], np.load("run.npz")["embedding"])
    assert (actual["metric"], actual["method"]) == ("cosine", "mine")
    result = run_cli("embed", exported_path, "--dataset", dataset_directory, "--range", "0-1")
    assert "own input range" in result.stderr


def test_embed_rejects_exported_run_trained_on_test_identities(exported_path, leaky_dataset, tmp_path):
    with pytest.raises(casebench.CasebenchError, match="of the test identities"):
        casebench.embed(exported_path, leaky_dataset, tmp_path / "out.npz")


def test_embed_rejects_newer_or_truncated_onnx_file(run_cli, onnx, exported_path, dataset_directory):
    model = onnx.load(exported_path)
    onnx.helper.set_model_props(model, {"casebench.format_version": "2"})
    onnx.save(model, "newer.onnx")
    assert "Upgrade casebench" in run_cli("embed", "newer.onnx", "--dataset", dataset_directory).stderr
    Path("truncated.onnx").write_bytes(exported_path.read_bytes()[:999])
    assert "failed to load" in run_cli("embed", "truncated.onnx", "--dataset", dataset_directory).stderr


def test_embed_runs_onnx_file_with_fixed_batch_size(
    run_cli, onnx, exported_path, dataset_directory, image_paths
):
    model = onnx.load(exported_path)
    del model.metadata_props[:]
    del model.graph.value_info[:]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 5
    onnx.save(model, "fixed.onnx")
    assert "with range" in run_cli("embed", "fixed.onnx", "--dataset", dataset_directory).stderr
    actual = casebench.embed_images("fixed.onnx", image_paths, range="0-255")
    assert_embeddings_close(actual, casebench.embed_images(exported_path, image_paths))


@pytest.mark.parametrize(
    ("batch_size", "graph_body", "expected_message"),
    [
        ("N", "mean = ReduceMean <axes = [0]> (pooled)\n y = Sub(pooled, mean)", "different batches"),
        (2, "mean = ReduceMean <axes = [0]> (pooled)\n y = Sub(pooled, mean)", "different batches"),
        ("N", "y = ReduceMean <axes = [0], keepdims = 0> (x)", r"\(3, 64, 32\)"),
        (1, "y = Transpose (pooled)", r"\(3, 1\)"),
        (1, "y = Squeeze (pooled)", None),
    ],
)
def test_embed_images_checks_batch_axis_of_onnx_file(
    onnx, image_paths, tmp_path, batch_size, graph_body, expected_message
):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 13]>
        model (float[{batch_size}, 3, 64, 32] x) => (float[] y) {{
            pooled = ReduceMean <axes = [2, 3], keepdims = 0> (x)
            {graph_body}
        }}"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    with (
        pytest.raises(casebench.CasebenchError, match=expected_message) if expected_message else nullcontext()
    ):
        assert casebench.embed_images(tmp_path / "model.onnx", image_paths, range="0-1").shape == (12, 3)
