"""An OpenGL backend that renders the avatar with pyrender through EGL, on a GPU if one is available."""

import os
from collections.abc import Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int
from ctypes.util import find_library
from functools import cache
from typing import Any

import cv2
import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.validation import require_extras
from casebench.geometry.mesh import Mesh, unweld_mesh
from casebench.render.backgrounds.base import Background
from casebench.render.camera import Camera, compute_look_at
from casebench.render.lighting import SKY_COLOUR, SUN_COLOUR, Light
from casebench.render.renderer import Renderer

INSTALL_HINT = (
    "On Debian or Ubuntu, run:\n"
    "  sudo apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglu1-mesa\n"
    'macOS and Windows have no EGL: use renderer="cpu" (--renderer cpu) there.'
)
SHADOW_MAP_SIZE = 1024
_GL_EXECUTOR = ThreadPoolExecutor(1)  # an OpenGL context is bound to the thread that first used it


class OpenGLRenderer(Renderer):
    """Renders the avatar with OpenGL. The background is not geometry, so its shadows come from `Renderer`."""

    def render_image(self, camera: Camera, background: Background) -> np.ndarray:
        foreground = self.render_foreground(camera)
        transparency = cv2.merge([255 - foreground[..., 3]] * 4)
        image = self._apply_ground_shadows(camera, background)
        return cv2.add(foreground, cv2.multiply(image, transparency, scale=1 / 255))

    def render_foreground(self, camera: Camera) -> np.ndarray:
        """Return the avatar alone, as premultiplied RGBA."""
        return _GL_EXECUTOR.submit(_render_mesh, self.mesh, self.light, camera).result()


def check_opengl() -> None:
    """Raise CasebenchError, with installation instructions, if OpenGL cannot be initialized."""
    _GL_EXECUTOR.submit(_get_context).result()


@contextmanager
def _override_item(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set `mapping[key]` to `value`, and restore its previous value or absence on exit."""
    previous_items = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        del mapping[key]
        mapping.update(previous_items)


@cache
def _get_context() -> tuple[Any, Any]:
    """Return the `pyrender` module and this process's offscreen renderer."""
    require_extras("gl")
    if not find_library("EGL"):
        raise CasebenchError(f"The pyrender renderer requires the system's EGL library. {INSTALL_HINT}")
    try:
        # PyOpenGL reads this variable on import, and pyrender when it creates a renderer.
        with _override_item(os.environ, "PYOPENGL_PLATFORM", os.environ.get("PYOPENGL_PLATFORM", "egl")):
            import pyrender
            from OpenGL.arrays.ctypesparameters import CtypesParameterHandler

            # pyrender pins PyOpenGL 3.1.0, which registers this type by its name from before Python 3.12.
            CtypesParameterHandler().register([type(byref(c_int()))])
            return pyrender, pyrender.OffscreenRenderer(1, 1)
    except Exception as error:  # each missing library raises a different type
        raise CasebenchError(
            f"The pyrender renderer could not initialize OpenGL ({error}). {INSTALL_HINT}"
        ) from error


def _to_opengl_pose(extrinsics: np.ndarray) -> np.ndarray:
    """Convert OpenCV's world-to-camera `extrinsics` to OpenGL's camera-to-world matrix."""
    return np.linalg.inv(np.vstack([extrinsics * [[1], [-1], [-1]], [0, 0, 0, 1]]))


def _render_mesh(mesh: Mesh, light: Light, camera: Camera) -> np.ndarray:
    pyrender, renderer = _get_context()
    scene = _build_scene(pyrender, mesh, light, camera)
    renderer.viewport_width = camera.width
    renderer.viewport_height = camera.height
    flags = pyrender.RenderFlags.RGBA | pyrender.RenderFlags.SHADOWS_DIRECTIONAL
    with (
        _override_item(vars(np), "infty", np.inf),  # pyrender uses this alias, which NumPy 2 removed
        _override_item(vars(pyrender.light), "SHADOW_TEX_SZ", SHADOW_MAP_SIZE),
        _override_item(vars(pyrender.renderer), "SHADOW_TEX_SZ", SHADOW_MAP_SIZE),
    ):
        return np.ascontiguousarray(renderer.render(scene, flags)[0])


def _build_scene(pyrender: Any, mesh: Mesh, light: Light, camera: Camera) -> Any:
    unwelded_mesh = unweld_mesh(mesh)
    sampler = pyrender.Sampler(minFilter=pyrender.GLTF.LINEAR)  # mipmaps would bleed between atlas panels
    rgba_texture = mesh.texture | np.array([0, 0, 0, 255], np.uint8)  # pyrender skews most RGB textures
    material = pyrender.MetallicRoughnessMaterial(
        baseColorTexture=pyrender.Texture(source=rgba_texture, source_channels="RGBA", sampler=sampler),
        metallicFactor=0.0,
        roughnessFactor=0.9,
        doubleSided=True,
    )
    primitive = pyrender.Primitive(
        unwelded_mesh.vertices,
        unwelded_mesh.normals,
        texcoord_0=unwelded_mesh.uv,
        color_0=unwelded_mesh.linear_colours,
        indices=unwelded_mesh.faces,
        material=material,
    )
    scene = pyrender.Scene(bg_color=[0.0] * 4, ambient_light=0.4 * light.sky_intensity * np.array(SKY_COLOUR))
    scene.add(pyrender.Mesh([primitive]))

    sun = pyrender.DirectionalLight(np.array(SUN_COLOUR) / max(SUN_COLOUR), np.pi * light.sun_intensity * 1.1)
    scene.add(sun, pose=_to_opengl_pose(compute_look_at(light.sun_azimuth, light.sun_elevation, 0)))
    # A distant point light above the camera approximates the sky's gradient.
    fill_pose = np.eye(4)
    fill_pose[:3, 3] = 100 * (np.array([0, 1, 0]) - camera.extrinsics[2, :3])
    fill_intensity = 0.24 * np.pi * light.sky_intensity * (fill_pose[:3, 3] ** 2).sum()
    scene.add(pyrender.PointLight(intensity=fill_intensity), pose=fill_pose)

    (focal_length, _, cx), (_, _, cy), _ = camera.intrinsics
    gl_camera = pyrender.IntrinsicsCamera(focal_length, focal_length, cx + 0.5, cy + 0.5, znear=2, zfar=20)
    scene.add(gl_camera, pose=_to_opengl_pose(camera.extrinsics))
    return scene
