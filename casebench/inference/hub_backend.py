"""Hugging Face models, by id or from a directory. Only JSON and safetensors files are ever read."""

import inspect
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from casebench.core.errors import CasebenchError
from casebench.core.user_code import format_exception
from casebench.core.validation import require_extras
from casebench.inference.base import InferenceConfig, LoadedModel, Normalization, make_load_error
from casebench.inference.hub_ids import CONFIG_FILE
from casebench.inference.torch_backend import DEFAULT_BACKBONE_SIZE, wrap_network
from casebench.methods.config import Size

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
DOWNLOAD_PATTERNS = (CONFIG_FILE, *PROCESSOR_FILES, WEIGHTS_FILE, SHARD_INDEX_FILE, "model-*.safetensors")


def load_hub_model(source: str | Path, options: InferenceConfig) -> LoadedModel:
    """Load the timm or transformers model in the directory `source`, or with the id `source` if a string."""
    directory = source if isinstance(source, Path) else download_model(source)
    name = source.resolve().name if isinstance(source, Path) else source
    try:
        config = json.loads((directory / CONFIG_FILE).read_bytes())
        # A timm config names an architecture, and a transformers config a model type.
        load_model = _load_timm_model if "architecture" in config else _load_transformers_model
        network, size, normalization = load_model(str(source), directory, options)
    except CasebenchError:
        raise
    except Exception as error:  # JSON, timm, transformers and safetensors share no narrower type
        raise make_load_error(str(source), error) from error
    return wrap_network(name, network, size, options.resolve_normalization(name, normalization), options)


def download_model(model_id: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model_id, allow_patterns=list(DOWNLOAD_PATTERNS)))
    except Exception as error:  # the hub and its HTTP client share no narrower type
        raise CasebenchError(
            f"{model_id} is not a directory, and cannot be downloaded as a Hugging Face model "
            f"({format_exception(error)}). Check the name, or pass a directory that contains the model."
        ) from error


def _check_has_safetensors(name: str, directory: Path, file_names: tuple[str, ...]) -> None:
    if not any((directory / file_name).is_file() for file_name in file_names):
        raise CasebenchError(
            f"{name} has no {WEIGHTS_FILE}. Other weight formats are pickles, which could run code when "
            "loaded. Convert the weights to safetensors, and pass their directory."
        )


def _fit_size_to_patches(name: str, options: InferenceConfig, patch_size: Any) -> Size:
    """Return the input size, rounded down to a multiple of `patch_size`: a side, or (height, width)."""
    patch_height, patch_width = (patch_size,) * 2 if isinstance(patch_size, int) else patch_size
    width, height = options.size or DEFAULT_BACKBONE_SIZE
    if width < patch_width or height < patch_height:
        raise CasebenchError(
            f"size (--size) is {width}x{height}, but one patch of {name} is {patch_width}x{patch_height}."
        )
    return width - width % patch_width, height - height % patch_height


def _load_timm_model(
    name: str, directory: Path, options: InferenceConfig
) -> tuple[nn.Module, Size, Normalization]:
    import timm

    from casebench.methods.nn.checkpoints import load_checkpoint_backbone

    _check_has_safetensors(name, directory, (WEIGHTS_FILE,))
    timm_name = f"local-dir:{directory}"
    with torch.device("meta"):
        template: Any = timm.create_model(timm_name)
    config = template.pretrained_cfg
    patch_size = getattr(getattr(template, "patch_embed", None), "patch_size", 1)
    size = _fit_size_to_patches(name, options, patch_size)
    size_options = {"img_size": size[::-1]} if config.get("fixed_input_size") else {}
    network = load_checkpoint_backbone(timm_name, directory / WEIGHTS_FILE, num_classes=0, **size_options)
    return network, size, Normalization.from_unit_range(config["mean"], config["std"])


def _load_transformers_model(
    name: str, directory: Path, options: InferenceConfig
) -> tuple[nn.Module, Size, Normalization | None]:
    _check_has_safetensors(name, directory, (WEIGHTS_FILE, SHARD_INDEX_FILE))
    require_extras("torch", "transformers")
    import transformers

    with _silence_transformers():
        config = _read_transformers_config(name, directory)
        model, loading_info = transformers.AutoModel.from_pretrained(
            directory,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="eager",  # a config could otherwise name a kernel to download and run
            dtype=torch.float32,
            output_loading_info=True,
        )
        normalization, channel_order = _measure_processor(name, directory)
    if model.main_input_name != "pixel_values" and not hasattr(model, "get_image_features"):
        raise CasebenchError(f"{name} is a {type(model).__name__}, which does not embed images.")
    # transformers initializes missing tensors randomly. A classifier's checkpoint omits the pooler.
    missing_keys = sorted(loading_info["missing_keys"])
    uses_class_token = bool(missing_keys) and hasattr(getattr(model, "embeddings", None), "cls_token")
    if required_keys := [key for key in missing_keys if not (uses_class_token and key.startswith("pooler."))]:
        raise CasebenchError(
            f"{name} lacks {len(required_keys)} tensors of {type(model).__name__}, such as "
            f"{required_keys[0]!r}. Pass a complete checkpoint."
        )
    patch_size = getattr(getattr(config, "vision_config", config), "patch_size", None) or 1
    size = _fit_size_to_patches(name, options, patch_size)
    return _TransformersEncoder(model, uses_class_token, channel_order), size, normalization


def _read_transformers_config(name: str, directory: Path) -> Any:
    import transformers

    values, _ = transformers.PreTrainedConfig.get_config_dict(directory)
    model_type = values.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise CasebenchError(
            f"{name} has the model_type {model_type!r}, which transformers does not implement, and casebench "
            "runs no code from a model's repository. Load it in a function of your own, as file.py:callable."
        )
    # These keys make transformers load kernels or other weight files.
    if keys := values.keys() & {"quantization_config", "transformers_weights"}:
        raise CasebenchError(f"{name} sets {min(keys)} in {CONFIG_FILE}. Pass a plain safetensors model.")
    return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def _measure_processor(name: str, directory: Path) -> tuple[Normalization | None, list[int]]:
    """Return the image processor's normalization by RGB channel, and the channel order of its output.

    Processors spell these in many ways (`rescale_offset`, `include_top`, `do_flip_channel_order`), so they
    are read from the outputs for black, red, green and blue images.
    """
    from PIL import Image
    from transformers import AutoImageProcessor

    if not any((directory / file_name).is_file() for file_name in PROCESSOR_FILES):
        return None, [0, 1, 2]
    processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    images = [Image.new("RGB", (256, 256), colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    if pixels.dim() != 4 or pixels.shape[1] != 3:
        raise CasebenchError(f"{name} takes inputs of shape {tuple(pixels.shape[1:])}, not one RGB image.")
    colours = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    gains, output_channels = (colours[1:] - colours[0]).max(1)
    std = 1 / gains
    mean = -colours[0, output_channels] * std
    return Normalization.from_unit_range(mean.tolist(), std.tolist()), output_channels.argsort().tolist()


class _TransformersEncoder(nn.Module):
    """A transformers model that returns its pooled output, shaped (N, feature_dim)."""

    def __init__(self, model: Any, uses_class_token: bool, channel_order: list[int]) -> None:
        super().__init__()
        self.model = model
        self._uses_class_token = uses_class_token
        self._channel_order = channel_order
        # A model of images and text, such as CLIP, has a method for images alone.
        self._method_name = "get_image_features" if hasattr(model, "get_image_features") else "forward"
        parameters = inspect.signature(getattr(model, self._method_name)).parameters
        self._arguments = dict.fromkeys({"interpolate_pos_encoding"} & parameters.keys(), True)

    def forward(self, images: Tensor) -> Tensor:
        encode = getattr(self.model, self._method_name)
        output = encode(pixel_values=images[:, self._channel_order], return_dict=True, **self._arguments)
        pooled: Tensor | None = (
            output.last_hidden_state[:, 0] if self._uses_class_token else output.get("pooler_output")
        )
        if pooled is None:
            raise ValueError(
                "it has no pooled output. Pool it in a function of your own, as file.py:callable"
            )
        return pooled.flatten(1)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hide transformers' progress bar and its list of unused classifier tensors."""
    from transformers.utils import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        previous_hook = logging.set_tqdm_hook(
            lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
        )
        stack.callback(logging.set_tqdm_hook, previous_hook)
        yield
