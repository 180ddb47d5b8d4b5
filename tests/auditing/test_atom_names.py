"""Names for atoms, and the controls on which there should be none."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from scipy.stats import mannwhitneyu

import centroid_affinity as ca
from centroid_affinity.auditing import atom_names
from centroid_affinity.auditing.atom_names import confirmed_names
from centroid_affinity.core.rows import Samples, as_rows

N = 240


def coordinates(n):
    return ca.as_dictionary(atoms=torch.eye(n), encode=torch.relu)


def table(fit):
    return pd.DataFrame(fit.sigmoid().numpy()).add_prefix("word ")


@pytest.fixture
def draw():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
@pytest.mark.parametrize("is_constant", [False, True])
def test_atoms_that_fire_at_random_get_no_name(draw, rate, is_constant):
    """The images are in order of class, and the words' scores follow the class, or are skewed."""
    classes = torch.eye(4).repeat_interleave(N // 4, 0).repeat(1, 50)
    fit = torch.randn(N, 200, generator=draw).exp() / 4 + 2 * classes
    codes = (torch.rand(N, 500, generator=draw) < rate).float()
    codes *= 1 if is_constant else torch.rand(N, 500, generator=draw)
    assert confirmed_names(coordinates(500), as_rows(codes), table(fit)).count() == 0


def test_near_copies_do_not_confirm_each_other(draw):
    fit, codes = (torch.randn(30, n, generator=draw).repeat_interleave(8, 0) for n in (300, 100))
    samples = Samples([""] * N, [-1] * N, ["train"] * N, [], [n // 8 for n in range(N)])
    assert confirmed_names(coordinates(100), as_rows(codes), table(fit)).count() > 20
    grouped = replace(as_rows(codes), _samples=samples)
    assert confirmed_names(coordinates(100), grouped, table(fit)).count() == 0


def test_a_patchs_atom_is_named_from_rows_of_some_images(draw):
    fit, codes = torch.randn(N, 50, generator=draw), torch.zeros(N, 4, 3)
    codes[range(N), torch.randint(4, [N], generator=draw), 1] = fit[:, 7]
    rows = replace(as_rows(codes.flatten(0, 1)), sample=torch.arange(4 * N) // 4)
    names = confirmed_names(coordinates(3), rows[rows.sample % 3 > 0], table(fit))
    assert names.tolist() == [None, "word 7", None]


@pytest.mark.parametrize("n", [1, 3, 40])
def test_too_few_images_or_silent_atoms_give_no_names(draw, n):
    codes = torch.rand(n, 2, generator=draw) * (n < 40)
    scores = table(torch.randn(n, 5, generator=draw))
    assert confirmed_names(coordinates(2), as_rows(codes), scores).tolist() == [None, None]


def test_the_p_value_is_the_rank_sum_tests(draw):
    scores = table(torch.randn(60, 3, generator=draw).round())
    top = pd.DataFrame({"atom": 4, "image": range(9)})
    word = scores["word 2"]
    expected = mannwhitneyu(word[:9], word[9:], False, "greater", method="asymptotic").pvalue
    assert atom_names._p_values(top, scores, pd.Series({4: 2}))[4] == pytest.approx(expected)


def test_an_audit_names_its_atoms_from_a_vocabulary(photos, tiny_clip):
    """The word model is the audited one, and the first atom is its own direction for the word."""
    vectors = ca.embed_words(["green"], tiny_clip)
    direction = vectors["green"] @ vectors.projection
    atoms = torch.stack([direction, direction])

    def encode(x):
        fit = x @ direction / (x @ vectors.projection.T).norm(dim=1)
        return torch.stack([1 + fit, 0 * fit], 1)

    given = ca.as_dictionary(atoms=atoms, encode=encode)
    options = {"vocabulary": ["green"], "word_model": tiny_clip, "used": False}
    result = ca.audit(
        tiny_clip, photos, spaces="embedding", expansion=0.25, k=2, steps=50, **options
    )
    (space,) = result.spaces.values()
    scores = ca.score_words(photos, ["green"], tiny_clip)
    assert confirmed_names(given, space.rows, scores).tolist() == ["green", None]
    expected = confirmed_names(space.sae, space.rows, scores)
    assert space.atoms.name.dropna().to_dict() == expected.dropna().to_dict()
    assert "model-labelled" in ca.pages.audit_explorer(result).markup
