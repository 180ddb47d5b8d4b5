"""What the Hub's answers come to. Every answer is a mock, and nothing is sent anywhere."""

from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch
import transformers
from huggingface_hub import errors

import centroid_affinity as ca


def answer(kind, status):
    return kind("refused", response=SimpleNamespace(status_code=status, headers={}, request=None))


def caused(error, cause):
    error.__cause__ = cause
    return error


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture
def repository(monkeypatch):
    """A repository with a configuration. transformers must never be asked for its weights."""
    monkeypatch.setattr(
        transformers.AutoConfig, "from_pretrained", lambda *a, **k: transformers.CLIPConfig()
    )
    monkeypatch.setattr(
        transformers.AutoModel, "from_pretrained", raising(AssertionError("loaded"))
    )


ANSWERS = {
    "gated.*hf auth login": lambda: answer(errors.GatedRepoError, 403),
    "limiting your requests": lambda: caused(
        errors.LocalEntryNotFoundError("no file"), answer(errors.HfHubHTTPError, 429)
    ),
    "cannot be reached": lambda: errors.LocalEntryNotFoundError("offline"),
}


@pytest.mark.parametrize("advice", ANSWERS)
@pytest.mark.parametrize("stage", ["configuration", "weights", "timm"])
def test_each_answer_gets_its_own_advice(repository, monkeypatch, advice, stage):
    error = ANSWERS[advice]()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raising(error))
    monkeypatch.setattr(timm, "create_model", raising(error))
    if stage == "configuration":  # transformers wraps the Hub's error in a plain OSError
        wrapped = caused(OSError("Could not load"), error)
        monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", raising(wrapped))
    with pytest.raises(ca.InputError, match=advice) as caught:
        ca.extract("timm/model" if stage == "timm" else "owner/model", torch.eye(3))
    assert "name such as" not in str(caught.value)


@pytest.mark.parametrize(
    "load",
    [lambda name: ca.extract(name, torch.eye(3)), lambda name: ca.embed_words(["snow"], name)],
)
def test_without_safetensors_the_loader_that_would_convert_them_never_starts(
    repository, monkeypatch, load
):
    missing = answer(errors.RemoteEntryNotFoundError, 404)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raising(missing))
    with pytest.raises(ca.InputError, match=r"no safetensors.*save_pretrained"):
        load("owner/model")


def test_a_loaded_model_is_named_without_its_folder(tiny_clip):
    model = transformers.AutoModel.from_pretrained(tiny_clip)
    rows = ca.extract(model, torch.zeros(2, 3, 16, 16), spaces="embedding")["embedding"]
    assert rows.source["model"] == "tiny-clip"
