"""Rows as other libraries' SAEs expect them, and the way from a row back to its token."""

import pytest
import tokenizers
import torch
import transformers

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.tokens import TokenChoice

TEXTS = ["the cat sat", "a  dog sat on the cat", "dog dog", "the cat sat on a dog on a cat"]
WORDS = ["<s>", "the", "cat", "sat", "a", "dog", "on"]


def tokenizer(adds_bos=False):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if adds_bos:
        words.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")


def by_word(text):
    return [WORDS.index(word) for word in text.split()]


def gpt(positions=16):
    sizes = {"n_embd": 8, "n_head": 1, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=7, n_positions=positions, **sizes)
    with seeded(0):
        return transformers.GPT2LMHeadModel(config).eval()


def rows_of(model, transform, **options):
    asked = {"spaces": "inputs", "tokens": "all", "transform": transform}
    return ca.extract(model, TEXTS, "transformer.h.1", **asked | options)


@pytest.mark.parametrize("transform", [tokenizer(), tokenizer(adds_bos=True), by_word])
def test_rows_follow_one_start_token_are_centred_and_name_their_tokens(transform, tmp_path):
    model = gpt()
    rows_of(model, transform, prepend_bos=True, centre_rows=True, out=tmp_path)
    features = ca.load(tmp_path)
    rows = features["inputs"]
    assert rows.source["prepend_bos"] and rows.source["centre_rows"]
    for sample, text in enumerate(TEXTS):
        ids, own = torch.tensor([[0, *by_word(text)]]), rows[rows.sample == sample]
        stream = model(ids, output_hidden_states=True).hidden_states[1][0, 1:].detach()
        torch.testing.assert_close(own.tensor(), stream - stream.mean(1, keepdim=True))
        tokens = [features.tokens(sample)[position] for position in own.position]
        assert [t.text for t in tokens] == [text[t.start : t.end] for t in tokens] == text.split()
        assert [t.id for t in tokens] == by_word(text) and features.text(sample) == text


def test_a_token_has_the_same_position_with_and_without_our_start_token():
    plain = rows_of(gpt(), tokenizer(), keep_first_token=True)["inputs"]
    after = rows_of(gpt(), tokenizer(), prepend_bos=True)["inputs"]
    assert after.position.equal(plain.position) and after.texts(1) == plain.texts(1)


@pytest.mark.parametrize("option", ["prepend_bos", "centre_rows"])
def test_a_store_is_not_reused_with_another_option(option, tmp_path):
    plain = rows_of(gpt(), tokenizer(adds_bos=True), out=tmp_path)
    assert option not in plain["inputs"].source
    with pytest.raises(ca.InputError, match=option):
        rows_of(gpt(), tokenizer(adds_bos=True), out=tmp_path, **{option: True})


@pytest.mark.parametrize("transform", [tokenizer(), by_word])
def test_a_cut_text_leaves_room_for_the_start_token(transform):
    with pytest.warns(ca.CentroidAffinityWarning, match="cut"):
        features = rows_of(gpt(positions=5), transform, prepend_bos=True)
    assert [token.text for token in features.tokens(3)] == ["the", "cat", "sat", "on"]


def test_a_language_model_has_no_logits_for_classes_and_images_have_no_tokens():
    with pytest.raises(ca.InputError, match="language model"):
        ca.extract(gpt(), (TEXTS, [0, 1, 0, 1]), spaces="gradients", transform=by_word)
    with pytest.raises(ca.InputError, match="for texts"):
        ca.extract(torch.nn.Linear(4, 2), torch.eye(4), prepend_bos=True)
    with pytest.raises(ca.InputError, match="no texts"):
        ca.extract(torch.nn.Linear(4, 2), torch.eye(4)).tokens(0)


def test_a_growing_vocabulary_is_not_given_single_characters():
    known = {}
    features = rows_of(gpt(), lambda text: [known.setdefault(w, len(known)) for w in text.split()])
    assert [token.text for token in features.tokens(1)] == TEXTS[1].split()
    assert set(known) == set(WORDS[1:])


@pytest.mark.parametrize("has_head", [False, True])
def test_a_padded_text_has_the_gradients_that_it_has_alone(has_head):
    with seeded(0):
        model = transformers.GPT2ForSequenceClassification(gpt().config).eval()
    given, name = (model.transformer, "h.0") if has_head else (model, "transformer.h.0")
    head = model.score if has_head else None
    choice = TokenChoice("all", keep_first_token=True)
    request = Request(name, "gradients", choice, transform=by_word, target=1, head=head)
    rows = Extraction(given, (TEXTS, [0, 1, 0, 1]), request, "cpu").run()["gradients"]
    seen = []
    model.transformer.h[0].register_forward_hook(lambda module, args, y: seen.append(y))
    for sample, text in enumerate(TEXTS):
        states = model.transformer(torch.tensor([by_word(text)])).last_hidden_state[0]
        margin = model.score(states.mean(0) if has_head else states[-1]).diff()
        (expected,) = torch.autograd.grad(margin, seen[-1])
        found = rows[rows.sample == sample].tensor()
        torch.testing.assert_close(found, expected[0], atol=1e-4, rtol=1e-4)
