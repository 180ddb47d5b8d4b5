"""No writer of dictionaries replaces finished work, or a user's file, without being told to."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.core.devices import generator
from centroid_affinity.dictionaries import checkpoints
from centroid_affinity.dictionaries.training import Trainer

X = torch.randn(200, 6, generator=generator(0))
LABELS = (X[:, 0] > 0).long()
STORED = Path(__file__).parents[1] / "stored" / "v1"


def sae(**options):
    return ca.fit_sae(X, **{"steps": 6, **options})


def cbm():
    return ca.fit_cbm(X, LABELS, LABELS[:, None], steps=2)


def named_atoms():
    words = {"one": X[0], "two": X[1]}
    return ca.fit_word_cbm(X, LABELS, words, "discover_then_name", sae=sae(), steps=2)


WRITERS = {
    "fit_sae": lambda folder, **options: sae(steps=3, out=folder, **options),
    "untrained": lambda folder, **options: sae(steps=0, out=folder, **options),
    "transcoder": lambda folder, **options: ca.fit_transcoder(X, X, steps=3, out=folder, **options),
    "sae.save": lambda folder, **options: sae(seed=1).save(folder, **options),
    "cbm.save": lambda folder, **options: cbm().save(folder, **options),
    "word_cbm.save": lambda folder, **options: named_atoms().save(folder, **options),
}
every_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def refused(folder, call, message="overwrite=True"):
    before = contents(folder)
    with pytest.raises(ca.InputError, match=message):
        call()
    assert contents(folder) == before


def count_steps(monkeypatch, limit=None):
    steps, step = [], Trainer.step

    def counted(*given):
        if len(steps) == limit:
            raise KeyboardInterrupt
        steps.append(1)
        return step(*given)

    monkeypatch.setattr(Trainer, "step", counted)
    return steps


@every_writer
@pytest.mark.parametrize("first", [lambda folder: sae(out=folder), lambda f: sae().save(f)])
def test_another_dictionary_stays_unless_told(write, first, tmp_path):
    write(expected := tmp_path / "alone")
    first(folder := tmp_path / "taken")
    (folder / "notes.txt").write_text("mine")
    refused(folder, lambda: write(folder))
    write(folder, overwrite=True)
    assert torch.equal(ca.load(folder).encode(X), ca.load(expected).encode(X))
    assert len(list(folder.glob("weights-*"))) == 1 and (folder / "notes.txt").read_text() == "mine"


@every_writer
def test_the_same_call_again_changes_nothing(write, tmp_path):
    write(tmp_path)
    before = contents(tmp_path)
    write(tmp_path)
    ca.load(tmp_path).save(tmp_path)
    assert contents(tmp_path) == before


@every_writer
@pytest.mark.parametrize("text", ['{"files": ["notes.txt"]}', "[1]", "not JSON"])
def test_a_users_own_manifest_stays_unless_told(write, text, tmp_path):
    (tmp_path / "dictionary.json").write_text(text)
    (tmp_path / "notes.txt").write_text("mine")
    refused(tmp_path, lambda: write(tmp_path))
    write(tmp_path, overwrite=True)
    assert ca.load(tmp_path).encode(X).any() and (tmp_path / "notes.txt").exists()


@every_writer
def test_an_export_is_never_made_unreadable(write, tmp_path):
    ca.export_dictionary(sae(), tmp_path)
    refused(tmp_path, lambda: write(tmp_path, overwrite=True), "already holds sae_weights")


def test_a_trial_is_refused_before_its_first_step(tmp_path, monkeypatch):
    sae().save(tmp_path / "saved")
    sae(out=tmp_path / "trained")
    cbm().save(tmp_path / "trained", overwrite=True)
    steps = count_steps(monkeypatch)
    for folder in tmp_path.iterdir():
        refused(folder, lambda folder=folder: sae(out=folder))
    assert not steps


def test_an_unfinished_run_is_kept_and_goes_on(tmp_path, monkeypatch):
    old, expected = sae(seed=1, out=tmp_path), sae()
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_steps(patch, limit=4)
        sae(out=tmp_path, overwrite=True)
    assert torch.equal(ca.load(tmp_path).atoms, old.atoms)
    refused(tmp_path, lambda: sae(seed=1, out=tmp_path), "checkpoint.json")
    steps = count_steps(monkeypatch)
    assert torch.equal(sae(out=tmp_path, overwrite=True).atoms, expected.atoms) and len(steps) == 2


def test_a_finished_run_is_known_by_its_checkpoint_or_by_its_result(tmp_path):
    expected = sae(out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "a/checkpoint.json").unlink()
    manifest = json.loads((tmp_path / "b/dictionary.json").read_text())
    del manifest["run"]
    (tmp_path / "b/dictionary.json").write_text(json.dumps(manifest))
    for name in "ab":
        assert torch.equal(sae(out=tmp_path / name).atoms, expected.atoms)


def test_a_users_own_checkpoints_stay(tmp_path):
    (own := tmp_path / "checkpoint-00001000.safetensors").write_text("step 1000")
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    refused(tmp_path, lambda: sae(out=tmp_path))
    sae(out=tmp_path, overwrite=True)
    sae(out=tmp_path)
    assert own.read_text() == "step 1000"


def test_a_run_that_diverged_does_not_block_the_remedy(tmp_path):
    with pytest.raises(ca.InputError, match="diverged"):
        sae(steps=60, learning_rate=1e30, out=tmp_path)
    assert torch.equal(sae(out=tmp_path).atoms, sae().atoms)


@pytest.mark.parametrize(
    ("library", "weights"),
    [("sae_lens", "sae_weights.safetensors"), ("sparsify", "sae.safetensors")],
)
def test_an_export_replaces_only_itself(library, weights, tmp_path):
    first, second = sae(), sae(seed=1)
    for name in ("cfg.json", weights):
        (folder := tmp_path / name).mkdir()
        (folder / name).write_text("mine")
        refused(folder, lambda folder=folder: ca.export_dictionary(first, folder, library))
    ca.export_dictionary(first, folder, library, overwrite=True)
    ca.export_dictionary(first, folder, library)
    refused(folder, lambda: ca.export_dictionary(second, folder, library))
    assert torch.equal(ca.load(folder).atoms, first.atoms)


@pytest.mark.parametrize(
    "folder",
    [path.parent for path in sorted(STORED.glob("*/dictionary.json"))],
    ids=lambda f: f.name,
)
def test_saving_writes_the_files_that_a_release_wrote(folder, tmp_path):
    assert contents(ca.load(folder).save(tmp_path)) == contents(folder)
