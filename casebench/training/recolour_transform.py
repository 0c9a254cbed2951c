"""`RecolourGarments`: casenet-plus's recolouring as a torchvision transform."""

from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from casebench.core.errors import CasebenchError
from casebench.methods.nn.recolouring import recolour_garments
from casebench.recolour.parser import parse_regions
from casebench.training.label_tensors import PartMask


class RecolourGarments(v2.Transform):
    """With probability `p`, give the upper and lower garments random colours and, optionally, patterns.

    The garments are those of the sample's `parts` mask, or else the clothes parser finds them. An image is
    RGB: a PIL image, or a tensor shaped (..., 3, height, width) of uint8 or of floats from 0 to 1.
    """

    _transformed_types = (tv_tensors.Image, PIL.Image.Image, PartMask, lambda value: type(value) is Tensor)

    def __init__(self, p: float = 1.0, add_patterns: bool = True) -> None:
        super().__init__()
        if not isinstance(p, int | float) or not 0 <= p <= 1:
            raise CasebenchError(f"`p` is {p!r}, but must be a probability from 0 to 1.")
        self.p = p
        self.add_patterns = add_patterns

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        parts = next((value for value in flat_inputs if isinstance(value, PartMask)), None)
        return {"is_applied": bool(torch.rand(()) < self.p), "parts": parts}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if isinstance(inpt, PartMask) or not params["is_applied"]:
            return inpt
        if isinstance(inpt, PIL.Image.Image):
            pixels = v2.functional.pil_to_tensor(inpt.convert("RGB"))
            return v2.functional.to_pil_image(self._recolour_images(pixels, params["parts"]))
        images = self._recolour_images(inpt.as_subclass(Tensor), params["parts"])
        return tv_tensors.wrap(images, like=inpt) if isinstance(inpt, tv_tensors.Image) else images

    def _recolour_images(self, images: Tensor, parts: Tensor | None) -> Tensor:
        _check_images(images)
        scale = 255 if images.is_floating_point() else 1
        pixels = images.reshape(-1, *images.shape[-3:]).float() * scale
        if parts is None:
            parts = _parse_images(pixels)
        regions = parts.reshape(-1, 1, *parts.shape[-2:]).to(images.device)
        pixels = recolour_garments(pixels, regions, self.add_patterns)
        pixels = pixels / scale if images.is_floating_point() else pixels.round()
        return pixels.to(images.dtype).contiguous().view(images.shape)


def _check_images(images: Tensor) -> None:
    if images.ndim < 3 or images.shape[-3] != 3:
        raise CasebenchError(
            f"RecolourGarments needs RGB images shaped (..., 3, height, width), not {tuple(images.shape)}."
        )
    if images.dtype == torch.uint8:
        return
    minimum, maximum = images.aminmax()
    tolerance = 0.25  # bicubic resizing overshoots
    if not (images.is_floating_point() and -tolerance <= minimum <= maximum <= 1 + tolerance):
        raise CasebenchError(
            f"RecolourGarments needs uint8 images or floats from 0 to 1, but got {images.dtype} from "
            f"{minimum:g} to {maximum:g}. Apply it before Normalize."
        )


def _parse_images(pixels: Tensor) -> Tensor:
    images = pixels.clamp(0, 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    # Not under limit_opencv_threads: resizing OpenCV's thread pool deadlocks a forked DataLoader worker.
    return torch.from_numpy(np.stack([parse_regions(image) for image in images]))
