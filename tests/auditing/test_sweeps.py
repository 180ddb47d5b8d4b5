"""Sweeps, and the two reports of the cones paper."""

import json
import re

import pandas as pd
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.auditing import sweeps
from centroid_affinity.experiments.cones_experiment import ConesResult
from centroid_affinity.experiments.cones_page import cone_claims, space_finding


@pytest.fixture(scope="module")
def subject():
    return ca.digit_network(), ca.digits(), ca.digit_concepts()


def test_a_restart_runs_only_what_failed_or_changed(subject, tmp_path, monkeypatch):
    fitted, broken = [], {3}

    def fit_sae(rows, **options):
        fitted.append((rows.source["space"], options["k"]))
        if options["k"] in broken:
            raise MemoryError
        return ca.fit_sae(rows, **options)

    def sweep(concepts=subject[2]):
        grid = {"component": "mlp", "space": ["inputs", "centroids"], "k": [2, 3], "steps": 20}
        return ca.sweep(*subject[:2], concepts, grid=grid, nulls="none", out=tmp_path)

    monkeypatch.setattr(sweeps, "fit_sae", fit_sae)
    with pytest.warns(ca.CentroidAffinityWarning, match="k=3.*failed"):
        first = sweep()
    assert list(first.error.fillna("")) == ["", "MemoryError"] * 2
    extracted = (tmp_path / "features/features.json").stat().st_mtime_ns

    fitted.clear(), broken.clear()
    second = sweep()
    assert fitted == [("inputs", 3), ("centroids", 3)] and second.error.isna().all()
    assert list(second.r2_held_out[::2]) == list(first.r2_held_out[::2])
    assert list(pd.read_csv(tmp_path / "sweep.csv").f1) == pytest.approx(list(second.f1))

    fitted.clear()
    cells = (path for path in (tmp_path / "cells").iterdir() if "choice" in path.read_text())
    next(cells).write_text('{"scores": {"r2')
    pd.testing.assert_frame_equal(sweep(), second)
    assert len(fitted) == 1

    sweep(subject[2].iloc[:, :5])
    assert len(fitted) == 5
    assert (tmp_path / "features/features.json").stat().st_mtime_ns == extracted


def test_a_cell_is_what_the_public_functions_give(subject):
    grid = {"component": "mlp", "sparsity": 0.1, "expansion": 1, "steps": 30, "seed": 4}
    line = ca.sweep(*subject, grid=grid, precision="float32").iloc[0]
    rows = ca.extract(*subject[:2], "mlp")["activations"]
    train, test, k = rows.split("train"), rows.split("test"), round(0.1 * rows.width)
    sae = ca.fit_sae(train, expansion=1, k=k, steps=30, seed=4, precision="float32")
    cbm = ca.fit_cbm(train, train.labels, subject[2])
    expected = ca.calibrate(sae, cbm, test, geometric=False, train=train).loc["r2_held_out"]
    assert line.k == k and line.r2_held_out_verdict == expected.verdict
    assert line.r2_held_out == pytest.approx(expected.observed)
    assert line.r2_held_out_covariance == pytest.approx(expected.covariance)
    verdicts = ca.calibrate(sae, subject[2], test, per_concept=True, train=train)
    assert (line.encoded, line.found) == (verdicts.encoded.sum(), verdicts.found.sum())
    assert line.cone_correlation == pytest.approx(verdicts.observed.mean())
    assert line.cone_correlation_rows == pytest.approx(verdicts.rows.mean())


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"kinds": ["topk"]}, "Did you mean 'kind'"),
        ({"k": []}, "no values of k"),
        ({"k": [4, 0]}, "k must be"),
        ({"k": 4, "sparsity": 0.1}, "not both"),
        ({"space": "centriods"}, "Did you mean 'centroids'"),
    ],
)
def test_a_bad_grid_is_refused_at_once(subject, tmp_path, grid, message):
    with pytest.raises(ca.InputError, match=message):
        ca.sweep(*subject, grid=grid, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_table_of_the_users_is_not_replaced(subject, tmp_path):
    (tmp_path / "sweep.csv").write_text("mine")
    options = {"grid": {"component": "mlp", "steps": 5}, "nulls": "none", "out": tmp_path}
    with pytest.raises(ca.InputError, match="overwrite=True"):
        ca.sweep(*subject, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    ca.sweep(*subject, **options, overwrite=True)
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == 1


def test_two_models_of_one_name_keep_their_own_layers_and_sizes(subject):
    def network(*widths):
        torch.manual_seed(0)
        layers = [torch.nn.Sequential(torch.nn.Linear(*w), torch.nn.ReLU()) for w in widths]
        return torch.nn.Sequential(torch.nn.Flatten(), *layers)

    models = [network((64, 16), (16, 48)), network((64, 24), (24, 8))]
    small = {"kinds": ["topk"], "sparsities": [0.005], "expansions": [2], "steps": 20, "seeds": 1}
    result = ca.experiments.cones(models, *subject[1:], components=["1", "2"], **small)
    name = result.models[0].removesuffix(" (1)")
    assert result.models == [f"{name} (1)", f"{name} (2)"]
    assert list(result.of("layer").n_atoms) == [32, 32, 96, 96, 48, 48, 16, 16]


def test_claims_follow_each_models_own_depth():
    lines = [
        ("deep", "b.2", 0.1),
        ("deep", "b.5", 0.2),
        ("deep", "b.11", 0.3),
        ("shallow", "b.1", 0.1),
        ("shallow", "b.2", 0.4),
    ]
    cells = pd.DataFrame(lines, columns=["model", "component", "score"])
    cells = cells.assign(
        **dict.fromkeys(["coverage", "r2_held_out", "f1", "cone_correlation"], cells.score)
    )
    cells = cells.assign(error=None, rho_geom=0, rho_act=0, steps=1, k=1, n_atoms=1, kind="topk")
    cells = pd.concat([cells.assign(seed=seed, recipe="default") for seed in range(3)])
    both = [
        cells.assign(space="activations"),
        cells.assign(space="centroids", cone_correlation=0.9),
    ]
    others = [both[0].assign(study=name) for name in ("sanity", "family", "sparsity", "expansion")]
    table = pd.concat([pd.concat(both).assign(study="layer"), *others], ignore_index=True)
    result = ConesResult(table, {}, [])
    claim = cone_claims(result)[-1]
    assert claim.holds is True and "+0.200) on deep" in claim.measured
    assert "+0.300) on shallow" in claim.measured and "2 for, 0 against" in claim.measured
    verdict, figures = space_finding(result)[0]
    assert "better than" in verdict and "+0.600 (+0.600 to +0.600) on deep and +0.500" in figures

    luck = (table.space == "centroids") * table.seed.map({0: -0.6, 1: 0, 2: 0.6})
    noisy = ConesResult(table.assign(cone_correlation=table.cone_correlation + luck), {}, [])
    assert "not clearly" in space_finding(noisy)[0][0]


def test_a_family_is_held_against_the_mean_of_the_others():
    coverage = {"topk": 0.2, "jumprelu": 0.8, "batchtopk": 0.7, "archetypal": 0.4}
    cells = pd.DataFrame(coverage.items(), columns=["kind", "coverage"])
    cells = cells.assign(model="m", error=None, steps=1, k=1, n_atoms=1, recipe="default")
    cells = cells.assign(
        space="activations", component="c", rho_geom=0, rho_act=0, r2_held_out=0, f1=0
    )
    studies = "sanity", "family", "sparsity", "expansion", "layer"
    table = pd.concat([cells.assign(study=s, seed=n) for s in studies for n in range(3)])
    claims = {claim.text.split()[0]: claim for claim in cone_claims(ConesResult(table, {}, []))}
    assert claims["BatchTopK"].holds is True and "+0.200" in claims["BatchTopK"].measured
    assert claims["Archetypal"].holds is False and "−0.100" in claims["Archetypal"].measured


def test_cones_by_both_recipes(subject, tmp_path):
    small = {"kinds": ["topk"], "sparsities": [0.005], "expansions": [2], "steps": 20, "seeds": 1}
    small |= {"components": ["mlp"], "out": tmp_path}
    alone = ca.experiments.cones(*subject, **small)
    both = ca.experiments.cones(*subject, **small, recipes=["default", "plain"])
    ours, plain = (both.under(name).of("sanity").explained_variance for name in both.recipes)
    assert list(ours) == list(alone.of("sanity").explained_variance)
    assert not set(ours) & set(plain)
    assert "Plain recipe:" in ca.pages.cones_claims(both).markup
    assert ">plain<" in ca.pages.cones_table(both, "family").markup
    assert ">plain<" in ca.pages.cones_nulls(both).markup
    assert ca.pages.cones_figures(both, "sparsity").markup.count("<figure>") == 4


def test_the_papers_studies_alone_have_the_same_scores(subject):
    small = {"kinds": ["topk"], "sparsities": [0.005], "expansions": [2], "steps": 20, "seeds": 1}
    small |= {"components": ["mlp"], "recipes": ["plain+revive"]}
    whole, alone = (ca.experiments.cones(*subject, **small, paper_only=p) for p in (False, True))
    assert list(alone.of("family").coverage) == list(whole.of("family").coverage)
    assert "found" not in alone.table and set(alone.table.space) == {"activations"}
    assert "recommend" not in ca.pages.cones_summary(alone).markup
    assert "no nulls" in ca.pages.cones_nulls(alone).markup


def test_the_vote_gives_the_results_of_the_clean_table():
    digits, clean = ca.digits(), ca.digit_concepts()
    samples = ca.extract(torch.nn.Flatten(), digits, spaces="activations").samples
    noisy = clean.iloc[samples.label].set_axis(samples.path).astype(float)
    is_wrong = torch.rand(noisy.shape, generator=torch.Generator().manual_seed(0)) < 0.25
    is_wrong[torch.tensor((samples.split != "train").to_numpy())] = True  # they have no vote
    noisy = noisy.mask(is_wrong.numpy(), 1 - noisy).assign(nowhere=is_wrong[:, 0].float().numpy())
    small = {"kinds": ["topk"], "sparsities": [0.005], "expansions": [2], "steps": 20, "seeds": 1}
    small |= {"components": ["mlp"], "paper_only": True}
    voted, expected, unvoted = (
        ca.experiments.cones(ca.digit_network(), digits, table, vote=vote, **small)
        for table, vote in ((noisy, True), (clean, False), (noisy, False))
    )
    pd.testing.assert_frame_equal(voted.table, expected.table)
    assert not unvoted.table.f1.equals(expected.table.f1)
    assert f"kept {clean.shape[1]} of {noisy.shape[1]}" in voted.setting["concepts_from"]


def test_a_sweep_has_every_r2_at_a_size_where_an_audit_has_none(subject, monkeypatch):
    options = {"grid": {"component": "mlp", "steps": 20}, "nulls": "none"}
    expected = ca.sweep(*subject, **options).filter(like="r2")
    monkeypatch.setattr("centroid_affinity.cones.alignment._MOST_REGRESSED", 4)
    assert expected.notna().all(axis=None)
    pd.testing.assert_frame_equal(ca.sweep(*subject, **options).filter(like="r2"), expected)


def test_a_saturated_r2_is_marked(subject):
    grid = {"component": "mlp", "expansion": [1, 40], "steps": 0}
    grid["k"] = ca.extract(*subject[:2], "mlp")["activations"].width
    with pytest.warns(ca.CentroidAffinityWarning, match="marked as saturated"):
        table = ca.sweep(*subject, grid=grid, nulls="none")
    assert list(table.r2_saturated) == [False, True] and table.r2[1] > 0.999


def test_cones_report(tmp_path):
    small = {"kinds": "topk,batchtopk", "sparsities": "0.02,0.1", "expansions": "1,2"}
    page = ca.run_report("cones", tmp_path, {**small, "steps": 60, "seeds": 2}).read_text("utf-8")
    table = pd.read_csv(tmp_path / "cones.csv")
    assert table.error.isna().all() and set(table.seed) == {0, 1}
    with_geometric_nulls = set(table.study[table.coverage_covariance.notna()])
    assert "default" in with_geometric_nulls <= {"default", "recommended"}
    sanity = table[table.study == "sanity"].groupby("steps").r2_held_out
    assert f"{sanity.mean()[0]:.3f}<small>± {sanity.std()[0]:.3f}" in page
    assert "recommend" in page and "SAEs on centroids hold the concepts" in page


def test_bias_report(tmp_path):
    page = ca.run_report("bias", tmp_path, {"steps": 100, "umap": False}).read_text("utf-8")
    histograms = json.loads((tmp_path / "metrics.json").read_text())["metrics"]["histograms"]
    sae, atoms = ca.load(tmp_path / "sae"), pd.read_csv(tmp_path / "atoms.csv")
    rows = ca.load(tmp_path / "features")["activations"]
    strongest = sae.encode(rows[rows.labels == 0]).argmax(1)
    expected = atoms.concept[strongest.tolist()].value_counts(normalize=True)
    assert pd.Series(histograms["0"])[expected.index].tolist() == pytest.approx(expected.tolist())
    assert "3 of 5 concepts are shown to be encoded" in page
    assert not re.search("apart is (coin flip|loaded coin|painted bar|bold)", page)


def test_bias_headlines_a_planted_confound_and_no_random_column():
    draw, wolf = torch.Generator().manual_seed(0), torch.arange(300) % 2
    snow = (torch.rand(300, generator=draw) < 0.15 + 0.7 * wolf).float()
    x = 0.1 * torch.randn(300, 8, 2, 2, generator=draw)
    x[:, 0, 0] += snow[:, None]
    x[:, 1, 1] += 2 * wolf[:, None] - 1  # the animal itself, which no concept names
    columns = pd.DataFrame({"snow": snow, "random": torch.randint(2, (300,), generator=draw)})
    model, data = torch.nn.Sequential(torch.nn.Identity()), torch.utils.data.TensorDataset(x, wolf)

    def page(concepts):
        result = ca.experiments.bias(
            model, data, concepts, component="0", k=1, steps=200, umap=False
        )
        return ca.pages.bias_summary(result).markup

    assert re.findall(r"What most sets (\d) apart is (\w+)", page(columns)) == [("1", "snow")]
    assert "No class is clearly set apart" in page(columns[["random"]])


def test_map_of_the_atoms_keeps_neighbours_together(subject):
    pytest.importorskip("umap")
    from sklearn.manifold import trustworthiness

    result = ca.experiments.bias(*subject, component="mlp", steps=100)
    assert trustworthiness(result.sae.atoms, result.atoms[["x", "y"]], metric="cosine") > 0.75
    dots = ca.plots.atom_map(result, "diagonal").collections[0].get_array()
    assert dots.max() == torch.max(result.similarity[:, result.cbm.names.index("diagonal")])
