import numpy as np
import PIL.Image
import pytest


@pytest.fixture
def save_images(tmp_path):
    """A function that saves a different small picture under each name, and returns the folder."""
    draw = np.random.default_rng(0)

    def save(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            pixels = draw.integers(256, size=(4, 4, 3), dtype=np.uint8)
            PIL.Image.fromarray(pixels).save(tmp_path / name, "PNG")
        return tmp_path

    return save
