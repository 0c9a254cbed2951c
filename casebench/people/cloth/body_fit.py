"""A body's measurements, and the smoothed shell and hem lines that its garments are built from."""

import numpy as np

from casebench.geometry.mesh import compute_vertex_normals
from casebench.geometry.noise import smoothstep
from casebench.people.body import Body, sum_joint_weights
from casebench.people.cloth.smoothing import LaplacianSmoother
from casebench.people.cloth.submesh import NO_HEM_DISTANCE, Submesh
from casebench.people.outfit import Outfit
from casebench.people.skeleton import ANKLE, ARM_JOINTS, HEAD, HIP, KNEE, NECK, SHOULDER, TOE, WRIST


class BodyFit:
    """The per-body data that all outfits share. Lengths and heights are in metres."""

    def __init__(self, body: Body) -> None:
        vertices = body.vertices
        joints = body.joints
        self.body = body
        self.smoother = LaplacianSmoother(vertices, body.faces)
        self.arm_weight = body.sum_weights(*ARM_JOINTS)
        # Large thighs cross x = 0, so skin weights identify the leg: 1 is left and -1 is right.
        left_weight, right_weight = (
            body.sum_weights(*leg) for leg in zip(HIP, KNEE, ANKLE, TOE, strict=True)
        )
        self.signed_leg_weight = left_weight - right_weight

        scale = float(vertices[:, 1].max()) / 1.7
        self.hip_y = float(joints[HIP[0], 1])
        self.ankle_y = float(joints[ANKLE[0], 1])
        self.waist_y = self.hip_y + 0.125 * scale
        self.chest_y = self.hip_y + 0.365 * scale
        is_trunk = (np.abs(self.signed_leg_weight) < 0.1) & (self.arm_weight < 0.1)
        self.crotch_y = float(vertices[is_trunk, 1].min())
        self.arm_length = float(np.linalg.norm(joints[WRIST[0]] - joints[SHOULDER[0]]))

        # Skin and garments use the same smoothed weights, so that they do not intersect when posed.
        self.weights = self.smoother.smooth_values(body.weights, sigma=0.02)
        # Smoothing removes anatomical detail but shrinks the mesh; the offset restores the lost volume.
        shell = self.smoother.smooth_values(vertices, sigma=0.032)
        self.normals = self.smoother.smooth_values(compute_vertex_normals(shell, body.faces), sigma=0.015)
        offset = self.smoother.smooth_values(
            np.einsum("va,va->v", vertices - shell, self.normals), sigma=0.024
        )
        self.shell = shell + self.normals * np.maximum(offset, 0)[:, None]

    def make_submesh(self, vertices: np.ndarray) -> Submesh:
        """Return a submesh with the body's topology and smoothed weights, at the positions `vertices`."""
        return Submesh(
            vertices=vertices,
            faces=self.body.faces,
            weights=self.weights,
            hem_distance=np.full(len(vertices), NO_HEM_DISTANCE, np.float32),
            source_indices=np.arange(len(vertices)),
        )

    def make_creased_submesh(self, shell: np.ndarray, amplitude: np.ndarray | float, seed: int) -> Submesh:
        """Return a submesh of the `shell` vertices, with mostly vertical folds of `amplitude` metres."""
        x, y, z = shell.T + np.float32(seed % 1000 / 100)
        warp = np.sin(13 * y + 9 * x) + np.sin(17 * z - 7 * y)
        folds = 0.55 * np.sin(62 * x + 41 * z + 1.6 * warp) + 0.45 * np.sin(48 * y + 55 * z - 2 * warp)
        return self.make_submesh(shell + self.normals * (amplitude * (folds + 0.7))[:, None])

    def project_onto_arm(self, points: np.ndarray) -> np.ndarray:
        """Return the position of `points` along the shoulder-to-wrist axis, mirrored for the right arm."""
        shoulder, wrist = self.body.joints[[SHOULDER[0], WRIST[0]]]
        x, y, z = points.T
        dx, dy, dz = (wrist - shoulder) / self.arm_length
        return (np.abs(x) - shoulder[0]) * dx + (y - shoulder[1]) * dy + (z - shoulder[2]) * dz

    def compute_leg_y(self, fraction: float) -> float:
        """Return the height at `fraction` of the distance from hip to ankle."""
        return self.hip_y + fraction * (self.ankle_y - self.hip_y)


class Hems:
    """The hem positions of one outfit on one body, in metres."""

    def __init__(self, body_fit: BodyFit, outfit: Outfit) -> None:
        self._body_fit = body_fit
        self._neckline_depth = 0.05 + (0.035 if outfit.neck == "scoop" else 0)
        if outfit.top in ("dress", "coat") or outfit.tucked:
            self.top_y = body_fit.waist_y - 0.035
        elif outfit.bottom == "skirt":
            self.top_y = body_fit.waist_y - 0.06
        else:
            self.top_y = body_fit.hip_y + 0.035 - 0.04 * outfit.fit - (0.015 if outfit.is_outerwear else 0)
        self.waistband_y = self.top_y + (0.02 if outfit.tucked else 0.035)
        self.leg_y = body_fit.compute_leg_y(outfit.leg)
        self.sleeve_length = outfit.sleeve * body_fit.arm_length

    def compute_top_distance(self, submesh: Submesh) -> np.ndarray:
        """Return each vertex's distance to the top's neckline, cuffs or hem; positive where covered."""
        x, y, z = submesh.vertices.T
        _, neck_y, neck_z = self._body_fit.body.joints[NECK]
        abs_x = np.abs(x)
        arm_weight = sum_joint_weights(submesh.weights, *ARM_JOINTS)
        arm_position = self._body_fit.project_onto_arm(submesh.vertices)
        cuff_distance = self.sleeve_length - arm_position * smoothstep(arm_weight, 0.1, 0.6)
        neckline_drop = (
            self._neckline_depth * smoothstep(z - neck_z, -0.04, 0.07) * smoothstep(abs_x, 0.105, 0)
        )
        neckline_y = neck_y + 0.004 - neckline_drop + 0.05 * smoothstep(abs_x, 0.06, 0.13)
        neckline_distance = neckline_y - y - 0.2 * submesh.weights[:, HEAD]
        neckline_distance += arm_weight  # excludes the arms, which are at neck height in a T pose
        return np.minimum(np.minimum(cuff_distance, neckline_distance), y - self.top_y + arm_weight)

    def compute_bottom_distance(self, submesh: Submesh) -> np.ndarray:
        """Return each vertex's distance to the waistband or leg hems; positive where covered."""
        y = submesh.vertices[:, 1]
        arm_weight = sum_joint_weights(submesh.weights, *ARM_JOINTS)
        return np.minimum(self.waistband_y - y, y - self.leg_y) - arm_weight
