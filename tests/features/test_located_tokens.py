"""Spans and words reach the tokens that overlap them."""

import pandas as pd
import pytest
import transformers

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "to",
    "new",
    "york",
    "##er",
    "a",
    "cafe",
    ".",
]
TEXTS = ["  To New York.", "a café\r\nto a New Yorker", "a a a a a a a a new", "to a café."]
IDS = ["w", "x", "y", "z"]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A function from concepts to the tokens that have the first, and those that are unknown."""
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with seeded(0):
        config = transformers.BertConfig(
            vocab_size=12, hidden_size=8, max_position_embeddings=9, **sizes
        )
        model = transformers.BertModel(config).eval()
    path = tmp_path_factory.mktemp("texts") / "texts.csv"
    pd.DataFrame({"doc_id": IDS, "content": TEXTS}).to_csv(path, index=False)
    with pytest.warns(ca.CentroidAffinityWarning):  # one text is cut
        features = ca.extract(model, path, spaces="activations", tokens="all", transform=tokenizer)

    def tokens(concepts):
        labels = ca.locate(model, path, concepts, features["activations"], transform=tokenizer)
        names = pd.Series([features.tokens(s)[p].text for s, p in labels.index], labels.index)
        return names[labels.iloc[:, 0] == 1].tolist(), set(names[labels.iloc[:, 0].isna()])

    return tokens


pytestmark = pytest.mark.filterwarnings("ignore::centroid_affinity.CentroidAffinityWarning")


@pytest.mark.parametrize("key", [{"text": TEXTS}, {"doc_id": IDS}])
def test_spans_count_in_the_text_as_it_was_written(marked, tmp_path, key):
    spans = {"start": [5, 12, 16, None], "end": [13, 22, 19, None], "label": ["city"] * 3 + [None]}
    pd.DataFrame(key | spans)[::-1].to_csv(tmp_path / "spans.csv", index=False)
    found, unknown = marked(tmp_path / "spans.csv")
    assert found == ["New", "York", "New", "York", "er"] and unknown == {"[CLS]", "[SEP]"}


def test_words_are_marked_where_they_stand_whole(marked):
    assert marked(pd.DataFrame({"phrase": ["new york"], "concept": "city"}))[0] == ["New", "York"]
    found, unknown = marked(pd.DataFrame({"text": TEXTS[3:], "concept": "shop", "word": "Café"}))
    assert found == ["café"] and "York" in unknown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"start": 5, "end": 11}, "no span of a text of 10 characters"),
        ({"start": 5, "end": 8, "word": "café"}, "is 'caf', not 'café'"),
        ({"word": "caf"}, "no whole word"),
        ({"word": "café", "text": "To a café."}, "agree to the letter"),
        ({"x": 3, "y": 4}, "data holds texts"),
    ],
)
def test_unclear_spans_name_the_cause(marked, line, message):
    with pytest.raises(ca.InputError, match=message):
        marked(pd.DataFrame([{"text": TEXTS[3], "concept": "shop", **line}]))


def test_the_start_token_does_not_shift_the_labels():
    with seeded(0):
        config = transformers.GPT2Config(
            vocab_size=128, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1
        )
        model = transformers.GPT2Model(config).eval()
    given = {"transform": lambda text: [*text.encode()]}
    texts, lexicon = ["a red hat", "bored"], pd.DataFrame({"word": ["red"], "concept": "colour"})
    for prepend_bos in (False, True):
        options = {"spaces": "activations", "tokens": "all", "prepend_bos": prepend_bos}
        rows = ca.extract(model, texts, **options, **given)["activations"]
        labels = ca.locate(model, texts, lexicon, rows, **given)
        assert labels.index[labels.colour == 1].tolist() == [(0, 2), (0, 3), (0, 4)]
