import numpy as np
import pandas as pd

from engine.benchmark import unseen


def test_patches_of_one_stain_stay_on_one_side():
    rng = np.random.default_rng(0)
    slides = np.repeat(np.arange(100), 6)
    colours, grains = rng.uniform(0.2, 1, (100, 3)), rng.uniform(0.5, 1.5, (100, 16, 16, 1))
    density = grains[slides] * colours[slides, None, None] + rng.normal(0, 0.002, (600, 16, 16, 3))
    parts = pd.Series(unseen.parts((255 * np.exp(-density)).astype(np.uint8)))
    assert (parts.groupby(slides).nunique() == 1).mean() > 0.9  # a random split: 0.05
    shares = parts.value_counts(normalize=True)
    assert 0.1 < shares[unseen.SEALED] < 0.3
    assert 0.1 < shares[unseen.HELD_OUT] < 0.3


def test_gamma_darkens_or_lightens_all_but_black_and_white():
    grey = np.array([[[0, 128, 255]]], np.uint8)
    assert unseen.SHIFTS["gamma 0.7"](grey).ravel().tolist() == [0, 157, 255]
    assert unseen.SHIFTS["gamma 1.4"](grey).ravel().tolist() == [0, 97, 255]
