"""Garment recolouring and the outfit palette."""

import cv2
import numpy as np
import pytest

from casebench.core.colours import from_hex
from casebench.recolour.fabric import PATTERNS
from casebench.recolour.filters import dilate_mask
from casebench.recolour.holes import fill_garment_holes
from casebench.recolour.palette import Garment, Outfit, sample_outfits
from casebench.recolour.parser import parse_regions
from casebench.recolour.recolourer import RGB_TO_YCRCB, Recolourer
from casebench.recolour.regions import GARMENTS, Region

GREY_OUTFIT = Outfit(Garment("#909090"), Garment("#909090"))
RED_BLUE_OUTFIT = Outfit(Garment("#b03238"), Garment("#45608a"))
WHITE_OUTFIT = Outfit(Garment("#d8d8da"), Garment("#d0d0ce"))
UPPER_INTERIOR = np.s_[30:55, 22:42]


def make_sample(colour, shading=0.0, chroma_sigma=0.0, background=125):
    """Return a grey image with an upper garment of `colour`, and its regions.

    `chroma_sigma` blurs the chroma, to simulate video compression.
    """
    regions = np.zeros((128, 64), np.uint8)
    regions[20:65, 16:48] = Region.UPPER
    regions[65:110, 20:44] = Region.LOWER
    image = np.full((128, 64, 3), background, np.float32)
    image[regions == Region.UPPER] = colour
    image += ((regions == Region.UPPER) * shading)[..., None]
    if chroma_sigma:
        luma = image @ np.float32([[0.299], [0.587], [0.114]])
        image = luma + cv2.GaussianBlur(image - luma, (0, 0), chroma_sigma)
    return image.round().clip(0, 255).astype(np.uint8), regions


def test_apply_outfit_sets_garment_colours(labelled_images):
    for image, parts in labelled_images:
        output = Recolourer(image, parts).apply_outfit(RED_BLUE_OUTFIT)
        for region, garment in zip(GARMENTS, RED_BLUE_OUTFIT, strict=True):
            is_interior = dilate_mask((parts == region).view(np.uint8), -4) > 0
            if is_interior.any():
                channel_gains = output[is_interior].mean(0) / (255 * from_hex(garment.colour))
                assert 0.4 < channel_gains.mean() < 1.1
                assert np.ptp(channel_gains) < 0.12


def test_apply_outfit_preserves_other_regions(labelled_images):
    for image, parts in labelled_images:
        output = Recolourer(image, parts).apply_outfit(RED_BLUE_OUTFIT)
        clothes_mask = np.isin(parts, GARMENTS).view(np.uint8)
        is_distant = cv2.dilate(clothes_mask, np.ones((51, 51))) == 0
        np.testing.assert_array_equal(output[is_distant], image[is_distant])
        luma_difference = (output.astype(int) - image) @ RGB_TO_YCRCB[0]
        for region in (Region.SKIN, Region.HAIR, Region.SHOES, Region.BACKGROUND):
            region_mask = (parts == region) & (dilate_mask(clothes_mask, 6) == 0)
            if region_mask.any():
                assert np.abs(luma_difference[region_mask]).mean() < 4


def repaint_sample(outfit, *args, **options):
    return Recolourer(*make_sample(*args, **options)).apply_outfit(outfit).astype(int)


@pytest.mark.parametrize("original_colour", [(15, 15, 15), (240, 240, 240), (200, 30, 30), (30, 60, 200)])
def test_apply_outfit_removes_original_colour_and_stripes(original_colour):
    stripes = 12 * np.sin(np.arange(128) * 0.7)[:, None] * np.ones(64)
    difference = repaint_sample(WHITE_OUTFIT, original_colour, stripes) - repaint_sample(WHITE_OUTFIT, 90)
    assert np.abs(difference).max() <= 2


def test_planted_logo_leaves_under_three_grey_levels(labelled_images):
    logo = 255 * (np.indices((14, 12)) // 4).sum(0)[..., None] % 510
    residuals = []
    for large_image, parts in labelled_images[::2]:
        image = cv2.resize(large_image, (64, 128), interpolation=cv2.INTER_AREA)
        upper_mask = cv2.resize((parts == Region.UPPER).view(np.uint8), (64, 128))
        positions = np.argwhere(cv2.erode(upper_mask, np.ones((20, 16))))
        if len(positions):
            y, x = positions[len(positions) // 2]
            logo_area = np.s_[y - 7 : y + 7, x - 6 : x + 6]
            printed_image = image.copy()
            printed_image[logo_area] = logo
            plain_output, printed_output = (
                Recolourer(source, fill_garment_holes(parse_regions(source))).apply_outfit(WHITE_OUTFIT)
                for source in (image, printed_image)
            )
            residuals.append(cv2.absdiff(plain_output, printed_output)[logo_area].mean())
    assert len(residuals) >= 5
    assert np.mean(residuals) < 3


def test_apply_outfit_keeps_direction_of_light():
    ramp = (np.arange(64) - 32) * np.ones((128, 1))
    difference = repaint_sample(GREY_OUTFIT, 90, ramp) - repaint_sample(GREY_OUTFIT, 90, -ramp)
    assert difference[30:55, 17:22].mean() < -20
    assert difference[30:55, 42:47].mean() > 20


def test_apply_outfit_gives_each_garment_its_own_folds():
    outputs = [
        repaint_sample(GREY_OUTFIT._replace(upper=Garment(colour)), 90)[UPPER_INTERIOR][..., 1].ravel()
        for colour in ("#909090", "#909091")
    ]
    assert min(output.std() for output in outputs) > 3
    assert np.corrcoef(outputs)[0, 1] < 0.6


def test_apply_outfit_takes_exposure_and_cast_of_scene():
    daylight, doorway, sunset = (
        repaint_sample(WHITE_OUTFIT, 90, background=background)[UPPER_INTERIOR].mean((0, 1))
        for background in (145, 35, (165, 145, 125))
    )
    assert doorway.mean() < 0.55 * daylight.mean()
    assert sunset[0] - sunset[2] > daylight[0] - daylight[2] + 10


def test_apply_outfit_takes_blur_of_scene():
    noise = np.random.default_rng(0).uniform(60, 200, (128, 64)).astype(np.float32)
    outfit = GREY_OUTFIT._replace(upper=Garment("#202020", "stripes"))
    sharp_contrast, blurred_contrast = (
        repaint_sample(outfit, 90, background=background[..., None])[UPPER_INTERIOR].std()
        for background in (noise, 130 + 5 * (cv2.GaussianBlur(noise, (0, 0), 2) - 130))
    )
    assert blurred_contrast < 0.8 * sharp_contrast


def test_apply_outfit_bends_band_around_body():
    banded, plain = (
        repaint_sample(GREY_OUTFIT._replace(upper=Garment("#202020", pattern)), 90)[..., 1]
        for pattern in ("band", "plain")
    )
    band = (banded - plain)[:, [17, 32, 46]]
    left_y, centre_y, right_y = np.arange(128) @ band / band.sum(0)
    assert centre_y > max(left_y, right_y) + 1


@pytest.mark.parametrize("label", [region for region in Region if region != Region.UPPER])
def test_fill_garment_holes_fills_print_on_upper_garment(label):
    _, expected = make_sample(90)
    regions = expected.copy()
    regions[30:45, 24:40] = label
    np.testing.assert_array_equal(fill_garment_holes(regions), expected)


def test_fill_garment_holes_keeps_leg_gap_and_arm_across_waist():
    _, regions = make_sample(90)
    regions[80:100, 30:34] = Region.BACKGROUND
    regions[45:72, 28:34] = Region.SKIN
    np.testing.assert_array_equal(fill_garment_holes(regions), regions)


@pytest.mark.parametrize("chroma_sigma", [1.5, 3, 4])
def test_apply_outfit_removes_colour_bleed_around_garment(chroma_sigma):
    image, regions = make_sample((220, 30, 30), chroma_sigma=chroma_sigma)
    output = Recolourer(image, regions).apply_outfit(GREY_OUTFIT)
    adjacent_strip = np.s_[25:60, 48:52]
    input_chroma = np.ptp(image[adjacent_strip].mean((0, 1)))
    reference = repaint_sample(GREY_OUTFIT, 90)  # has the same random tint
    output_chroma = np.ptp((output - reference)[adjacent_strip].mean((0, 1)))
    assert input_chroma > 25
    assert output_chroma < input_chroma / 6


@pytest.mark.parametrize("pattern", PATTERNS)
def test_apply_outfit_confines_pattern_to_its_garment(pattern):
    recolourer = Recolourer(*make_sample((90, 90, 90)))
    plain_output = recolourer.apply_outfit(GREY_OUTFIT._replace(upper=Garment("#202020")))
    patterned_output = recolourer.apply_outfit(GREY_OUTFIT._replace(upper=Garment("#202020", pattern)))
    difference = np.abs(patterned_output.astype(int) - plain_output).max(2)
    assert difference[UPPER_INTERIOR].std() > 15
    assert not difference[68:].any()


@pytest.mark.parametrize("seed", range(40))
def test_apply_outfit_accepts_random_images_and_regions(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.choice([1, 2, 9, 64, 130, 300], 2)
    image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    coarse_regions = rng.choice(rng.integers(7, size=rng.integers(1, 6)), (5, 3)).astype(np.uint8)
    regions = cv2.resize(coarse_regions, (width, height), interpolation=cv2.INTER_NEAREST)
    original_image = image.copy()
    with np.errstate(all="raise", under="ignore"):
        output = Recolourer(image, regions).apply_outfit(
            Outfit(Garment("#334455", "dots"), Garment("#ffffff", "plaid"))
        )
    assert output.shape == image.shape
    assert output.dtype == np.uint8
    np.testing.assert_array_equal(image, original_image)
    assert (output != image).any() == np.isin(regions, GARMENTS).any()


def test_apply_outfit_does_not_fill_small_mask_hole_with_black():
    image = np.full((128, 64, 3), 180, np.uint8)
    regions = np.zeros((128, 64), np.uint8)
    regions[10:120, 6:58] = Region.LOWER
    regions[60:68, 30:34] = Region.BACKGROUND
    assert Recolourer(image, regions).apply_outfit(GREY_OUTFIT).min() > 80


def test_sample_outfits_depends_only_on_seed_and_index():
    outfits = sample_outfits(120, seed=0)
    assert outfits[:7] == sample_outfits(7, seed=0)
    assert outfits[:7] != sample_outfits(7, seed=1)
    assert outfits[30].upper == Garment("#a7dcc2", "plain", "#2a2e40")


def test_sample_outfits_covers_all_patterns_and_brightness_range():
    outfits = sample_outfits(120, seed=0)
    assert len(set(outfits)) == 120
    assert {outfit.upper.pattern for outfit in outfits} == {"plain", *PATTERNS}
    brightness = [from_hex(outfit.upper.colour).mean() for outfit in outfits]
    assert min(brightness) < 0.2
    assert max(brightness) > 0.8
