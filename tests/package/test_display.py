"""Results show as tables in a notebook, and plots draw where they are told."""

import inspect

import matplotlib.pyplot as plt
import pytest
import torch

import centroid_affinity as ca


@pytest.mark.parametrize("name", ca.plots.__all__)
def test_every_plot_takes_axes(name):
    signature = inspect.signature(getattr(ca.plots, name))
    assert signature.parameters["ax"].default is None and signature.return_annotation == "Axes"


def test_results_show_their_tables_and_plots_return_the_axes_given():
    x, flat = torch.randn(200, 4, generator=torch.Generator().manual_seed(0)), torch.nn.Linear(2, 3)
    labels, net = (x[:, 0] > 0).long(), torch.nn.Sequential(flat, torch.nn.ReLU())
    sae, cbm = ca.fit_sae(x, k=2, steps=10), ca.fit_cbm(x, labels, (x > 0).float(), steps=10)
    regions, why, grid = ca.partition(net), cbm.explain(x), ca.affinity_map(net, resolution=4, n=8)
    found = ca.align(sae, cbm, x)
    others, scores = (
        (ca.evaluate(sae, x), ca.stability([sae, sae])),
        ca.evaluate_cbm(cbm, x, labels),
    )
    assert f"accuracy = {round(scores.accuracy, 3)}" in scores._repr_html_()
    assert "converged = True" in found.cone._repr_html_()
    for result in (regions, why, grid, found, found.cone, *others):
        markup = result._repr_html_()
        assert type(result).__name__ in markup and "<table" in markup
    table = ca.calibrate(sae, cbm, x, geometric=False)
    shown = {"partition": regions, "explanation": why, "affinity": grid, "calibration": table}
    for name, result in (shown | {"cloud": x, "saliency": x[None]}).items():
        ax = plt.subplots()[1]
        assert getattr(ca.plots, name)(result, ax=ax) is ax and ax.has_data(), name
