"""Build a clothed avatar from a body, and pose it."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from casebench.geometry.mesh import Mesh, Part
from casebench.geometry.noise import smoothstep
from casebench.people.appearance import Appearance
from casebench.people.body import Body, Pose
from casebench.people.cloth.body_fit import BodyFit, Hems
from casebench.people.cloth.submesh import Submesh
from casebench.people.cloth.texture_atlas import TexturedSubmesh, build_texture_atlas
from casebench.people.limb_labels import BONE_TO_LIMB, assign_loose_cloth_bones
from casebench.people.outfit import Bag, Hat, Outfit
from casebench.people.parts.bags import build_bag
from casebench.people.parts.hair import LOOSE_HAIR_LENGTHS, HairBuilder
from casebench.people.parts.hats import build_hat
from casebench.people.parts.head import HeadFrame, compute_face_uv, paint_face_panel
from casebench.people.parts.shoes import build_shoe_mesh, texture_shoes
from casebench.people.parts.skirts import build_coat_tail, build_skirt
from casebench.people.parts.tops import build_top
from casebench.people.parts.trousers import build_trousers
from casebench.people.skinning import bind_vertices

SKIN_OVERLAP = 0.035  # metres of covered skin kept beyond a hem
SKIN_INSET_DISTANCE = 0.014  # metres beyond a hem over which that skin is moved inwards


class PosedMesh(NamedTuple):
    mesh: Mesh
    joints: np.ndarray  # (22, 3)


class Avatar:
    """A clothed, textured and rigged body that can be posed repeatedly."""

    def __init__(self, components: list[TexturedSubmesh], joints: np.ndarray) -> None:
        submeshes = [component.submesh for component in components]
        vertex_offsets = np.cumsum([0] + [len(submesh.vertices) for submesh in submeshes]).tolist()
        vertex_slices = list(starmap(slice, pairwise(vertex_offsets)))
        vertices = np.concatenate([submesh.vertices for submesh in submeshes])
        faces = np.concatenate(
            [submesh.faces + offset for submesh, offset in zip(submeshes, vertex_offsets[:-1], strict=True)]
        )
        colours = np.empty_like(vertices)
        self._loose_components = []
        for component, vertex_slice in zip(components, vertex_slices, strict=True):
            colours[vertex_slice] = component.tint
            if component.deform_vertices:
                self._loose_components.append((vertex_slice, component.deform_vertices))
        face_counts = [len(submesh.faces) for submesh in submeshes]
        layers = np.arange(len(submeshes), dtype=np.uint8).repeat(face_counts)
        parts = np.array([component.part for component in components], np.uint8)[layers]
        texture, uv = build_texture_atlas(components)

        mesh = Mesh(
            vertices=vertices,
            colours=colours,
            faces=faces,
            parts=parts,
            layers=layers,
            double_sided=(parts != int(Part.SKIN)) & (parts != int(Part.SHOES)),
            uv=uv,
            texture=texture,
        )
        self.rest_pose = PosedMesh(mesh, joints)
        self._source_indices = np.concatenate([submesh.source_indices for submesh in submeshes])
        self._binding = bind_vertices(vertices, np.concatenate([submesh.weights for submesh in submeshes]))

    @cached_property
    def limb_labels(self) -> np.ndarray:
        """Each face's index into LIMB_NAMES. Bags are labelled as background."""
        mesh, joints = self.rest_pose
        bones = self._binding.bone_indices[:, 0].copy()
        for vertex_slice, _ in self._loose_components:
            vertices = self._binding.rest_vertices[vertex_slice]
            bones[vertex_slice] = assign_loose_cloth_bones(vertices, bones[vertex_slice], joints)
        # The median of a face's three labels is their majority, if they have one.
        labels = np.sort(BONE_TO_LIMB[bones][mesh.faces], axis=1)[:, 1]
        return labels * (mesh.parts != int(Part.BAG))

    def apply_pose(self, pose: Pose) -> PosedMesh:
        """Return the avatar skinned to `pose`, translated so that its lowest vertex is at y = 0."""
        matrices = pose.matrices
        rest_vertices = self._binding.rest_vertices.copy()
        if pose.pose_offsets is not None:
            # Cloth takes its source vertex's offset. Source index -1 selects the appended zero row.
            offsets = np.vstack([pose.pose_offsets, np.zeros(3, np.float32)])
            rest_vertices += offsets.take(self._source_indices, 0)
        for vertex_slice, deform_vertices in self._loose_components:
            rest_vertices[vertex_slice] = deform_vertices(matrices)
        vertices = self._binding._replace(rest_vertices=rest_vertices).apply_skinning(matrices)
        joints = np.einsum("jab,jb->ja", matrices[..., :3], self.rest_pose.joints) + matrices[..., 3]
        min_y = vertices[:, 1].min()
        vertices[:, 1] -= min_y
        joints[:, 1] -= min_y
        return PosedMesh(replace(self.rest_pose.mesh, vertices=vertices), joints)


class AvatarBuilder:
    """Builds avatars for one body. `texel_size` is in metres; about two thirds of a pixel works well."""

    def __init__(self, body: Body, texel_size: float) -> None:
        self._body_fit = BodyFit(body)
        self._head = HeadFrame(body)
        self._texel_size = texel_size
        self._shoe_meshes = [build_shoe_mesh(body, side) for side in (0, 1)]
        self._hair_builder: HairBuilder | None = None

    def build_avatar(
        self, appearance: Appearance, outfit: Outfit, bag: Bag | None = None, hat: Hat | None = None
    ) -> Avatar:
        """Return the avatar. The face and scalp hair are reused while `appearance` is unchanged."""
        body_fit = self._body_fit
        head = self._head
        texel_size = self._texel_size
        if self._hair_builder is None or self._hair_builder.appearance != appearance:
            self._face_panel = paint_face_panel(head, appearance, texel_size)
            self._hair_builder = HairBuilder(body_fit, head, appearance, texel_size)

        outfit = outfit.resolve_conflicts()
        hems = Hems(body_fit, outfit)
        upper = build_top(body_fit, outfit, hems, texel_size)
        build_lower = build_skirt if outfit.bottom == "skirt" else build_trousers
        lower = build_lower(body_fit, outfit, hems, texel_size)
        if outfit.top == "coat":
            upper.append(build_coat_tail(body_fit, outfit, hems, upper[0].submesh, lower, texel_size))
        skin_mesh = _build_visible_skin(body_fit, outfit, hems)
        u, v = compute_face_uv(head, skin_mesh.vertices)
        skin = TexturedSubmesh(skin_mesh, Part.SKIN, self._face_panel, u=u, v=v)
        hair = self._hair_builder.build_hair(_stack_vertices(upper), has_hood=outfit.neck == "hood")
        components = [skin, *hair, *upper, lower, *texture_shoes(self._shoe_meshes, outfit, texel_size)]

        if bag:
            trunk_count = 2 if outfit.is_outerwear else 1  # outerwear is followed by its undershirt
            trunk_meshes = [component.submesh for component in upper[:trunk_count]]
            hip_meshes = [component.submesh for component in upper if component.deform_vertices]
            components += build_bag(body_fit, bag, trunk_meshes, [*hip_meshes, lower.submesh], texel_size)
        if hat:
            # A bun or a ponytail stays outside the hat.
            covered_hair = hair if appearance.hair_style in LOOSE_HAIR_LENGTHS else hair[:1]
            components += build_hat(head, hat, _stack_vertices([skin, *covered_hair]), texel_size)
        return Avatar(components, body_fit.body.joints)


def _stack_vertices(components: list[TexturedSubmesh]) -> np.ndarray:
    return np.vstack([component.submesh.vertices for component in components])


def _build_visible_skin(body_fit: BodyFit, outfit: Outfit, hems: Hems) -> Submesh:
    """Return the skin that `outfit` leaves uncovered, plus an inset margin under each hem."""
    skin = body_fit.make_submesh(body_fit.body.vertices)
    y = skin.vertices[:, 1]
    top_distance = hems.compute_top_distance(skin)
    bottom_distance = hems.compute_bottom_distance(skin)
    leg_margin = 0.12 if outfit.bottom == "skirt" else 0.04  # more skin is visible under a wide hem
    covered_distance = np.maximum(top_distance, np.minimum(bottom_distance, y - hems.leg_y - leg_margin))
    is_waist = (body_fit.arm_weight < 0.1) & (y > body_fit.hip_y - 0.06) & (y < body_fit.waist_y + 0.05)
    covered_distance[is_waist] = 0.1
    covered_distance = np.maximum(covered_distance, body_fit.ankle_y + 0.026 - y)
    inset = 0.005 * smoothstep(covered_distance, -0.005, SKIN_INSET_DISTANCE)
    inset = inset + 0.005 * smoothstep(top_distance, 0, SKIN_OVERLAP)
    if outfit.bottom != "skirt":
        inset += 0.006 * smoothstep(bottom_distance, 0, 0.03)
    skin = skin.offset_vertices(-body_fit.normals * inset[:, None])
    return skin.clip_faces(SKIN_OVERLAP - covered_distance)
