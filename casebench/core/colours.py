"""Conversions between sRGB arrays in [0, 1], HSV, and the `#rrggbb` strings that manifests store."""

import numpy as np


def to_hex(colours: np.ndarray) -> np.ndarray:
    """Return N `#rrggbb` strings for `colours`, shaped (N, 3)."""
    channels = (colours.clip(0, 1) * 255 + 0.5).astype(np.uint8)
    return np.array(("#" + channels.tobytes().hex(" ", 3).replace(" ", " #")).split())


def from_hex(hex_colour: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(hex_colour[1:]), np.uint8) / np.float32(255)


def from_hsv(hue: np.ndarray, saturation: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return RGB colours shaped (N, 3). `hue` has period 1."""
    saturated_rgb = (np.abs((hue[:, None] * 6 + [0, 4, 2]) % 6 - 3) - 1).clip(0, 1)
    return value[:, None] * (1 - saturation[:, None] * (1 - saturated_rgb))
