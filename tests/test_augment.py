import jax
import numpy as np
import pytest

from engine import Config
from engine.models.kernels import CPU, PORTABLE
from engine.training import augment

IMAGE = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)


def outcomes(**settings):
    keys = jax.random.split(jax.random.key(0), 200)
    augmentation = Config(image_size=12, **settings).part(augment.Augmentation)
    images = jax.jit(augmentation, static_argnums=0)(CPU, keys, np.stack([IMAGE] * 200))
    return {image.tobytes() for image in np.asarray(images, np.uint8)}


def test_dihedral_flips_are_the_eight_symmetries():
    wanted = {np.rot90(x, turns).tobytes() for x in (IMAGE, IMAGE[::-1]) for turns in range(4)}
    assert outcomes(flips="dihedral") == wanted


def test_jitter_reaches_every_offset_around_the_crop():
    wanted = {IMAGE[y : y + 8, x : x + 8].tobytes() for y in (1, 2, 3) for x in (1, 2, 3)}
    assert outcomes(crop=8, jitter=1) == wanted


def test_augment_false_turns_everything_off():
    assert outcomes(flips="both", rotation=30, stain=0.2, augment=False) == {IMAGE.tobytes()}


@pytest.mark.parametrize("setting", ["rotation", "shift", "shear", "zoom", "stain", "contrast"])
def test_each_setting_alone_varies_the_examples(setting):
    assert len(outcomes(**{setting: 20 if setting in ("rotation", "shear") else 0.2})) > 150


@pytest.mark.parametrize("on", [CPU, PORTABLE])
def test_restaining_scales_one_stain_and_leaves_the_other(on):
    haematoxylin, eosin = np.float32([0.65, 0.70, 0.29]), np.float32([0.07, 0.99, 0.11])

    def stained(first, second):
        return np.tile(256 * np.exp(-first * haematoxylin - second * eosin) - 1, (4, 4, 1))

    got = augment.restain(on, stained(0.5, 0.3), np.float32([2, 1, 1]), np.zeros(3, np.float32))
    np.testing.assert_allclose(got, stained(1.0, 0.3), atol=0.01)
