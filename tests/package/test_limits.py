"""What cannot fit is refused, with the estimate and what to change."""

from types import SimpleNamespace

import PIL.Image
import psutil
import pytest
import torch

import centroid_affinity as ca


@pytest.fixture
def memory(monkeypatch):
    def have(size):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=size))

    return have


def test_too_many_atoms_to_align(memory):
    x = torch.randn(5000, 4, generator=torch.Generator().manual_seed(0))
    many = ca.as_dictionary(atoms=x, encode=lambda rows: (rows @ x.T).relu())
    memory(2e8)
    with pytest.raises(ca.InputError, match=r"5,000 live atoms .* 0\.3 GB.* fewer atoms"):
        ca.align(many, ca.null_dictionary(x, n_atoms=3, k=1), x, device="cpu")


def test_an_audit_that_could_not_be_scored_extracts_nothing(memory, tmp_path):
    memory(1e9)
    options = {"component": "mlp", "expansion": 1e6, "cache": tmp_path}
    with pytest.raises(ca.InputError, match=r"1,797 samples needs about 92\.2 GB.*Lower expansion"):
        ca.audit(ca.digit_network(), ca.digits(), **options)
    assert not list(tmp_path.iterdir())


def test_an_image_with_too_many_pixels(tmp_path):
    PIL.Image.new("1", (14_000, 14_000)).save(tmp_path / "wall.png")
    with pytest.raises(ca.InputError, match=r"wall\.png has over 178,956,970 pixels.*Resize"):
        ca.extract(torch.nn.Identity(), tmp_path, transform=lambda image: torch.ones(3))
