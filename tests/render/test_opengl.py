"""The OpenGL backend's effect on process-wide state."""

import os
import subprocess
import sys
from ctypes.util import find_library
from importlib.util import find_spec

import numpy as np
import pytest

from casebench.geometry.mesh import Mesh
from casebench.render.camera import Camera
from casebench.render.lighting import Light
from casebench.render.opengl import _render_mesh


def assert_rendering_restores_state():
    environment = dict(os.environ)
    mesh = Mesh(
        vertices=np.eye(3, dtype=np.float32),
        colours=np.ones((3, 3), np.float32),
        faces=np.uint32([[0, 1, 2]]),
        parts=np.ones(1, np.uint8),
        layers=np.ones(1, np.uint8),
        double_sided=np.ones(1, bool),
        uv=np.zeros((1, 3, 2), np.float32),
        texture=np.zeros((2, 2, 4), np.uint8),
    )
    camera = Camera(np.diag([8.0, 8.0, 1.0]), np.c_[np.eye(3), [0, 0, 6]], width=8, height=8)
    _render_mesh(mesh, Light(sun_azimuth=0, sun_elevation=45, sunshine=0.5), camera)

    pyrender = sys.modules["pyrender"]
    assert dict(os.environ) == environment
    assert not hasattr(np, "infty")
    assert pyrender.light.SHADOW_TEX_SZ == pyrender.constants.SHADOW_TEX_SZ
    assert pyrender.renderer.SHADOW_TEX_SZ == pyrender.constants.SHADOW_TEX_SZ


@pytest.mark.skipif(not (find_spec("pyrender") and find_library("EGL")), reason="requires pyrender and EGL")
def test_opengl_rendering_restores_environment_and_module_attributes():
    # The context is created once per process, so this requires a new one.
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENGL_PLATFORM"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    assert_rendering_restores_state()
