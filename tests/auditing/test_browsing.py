"""Every atom in the explorer: texts, patches and plain arrays, and pages that run out of room."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torch import nn
from torchvision.transforms import ToTensor

import centroid_affinity as ca
from centroid_affinity.auditing import exhibits, explorer
from centroid_affinity.auditing.heat_maps import patch_grid
from centroid_affinity.core.devices import seeded
from centroid_affinity.core.html import page_html
from centroid_affinity.core.rows import Samples, as_rows
from centroid_affinity.data.joining import Targets
from centroid_affinity.dictionaries import examples
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.tokens import TokenChoice

pytestmark = pytest.mark.filterwarnings("ignore:There are .* atoms")

FAMILY = "👩‍👩‍👧"
TEXTS = [
    f"an owl 🦉 and a family {FAMILY} sleep",
    "first line\nsecond line",
    "שלום עולם ומלואו",
    "<img src=x onerror=alert(1)></script><!-- &amp; {{ 7 }} $x$",
    "a" * 200 + " Zebra " + "b" * 200,
]


def coordinates(n):
    return ca.as_dictionary(atoms=torch.eye(n), encode=torch.relu)


def held_out(rows):
    """The same rows, all of them held out."""
    table = rows.sample_table
    return replace(rows, _samples=replace(table, splits=["test"] * len(table)))


@pytest.fixture(scope="module")
def small():
    x = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    return ca.audit(None, x, (x[:, :2] > 0).float(), expansion=2, k=2, steps=60)


def showing(small, dictionaries, rows, noun="sample", job=None, **columns):
    """An audit's result for these dictionaries and rows, without the cost of judging them."""
    (space,) = small.spaces.values()
    empty = {key: getattr(space, key)[:0] for key in ("concepts", "best_atoms", "compositions")}
    spaces = {}
    for name, dictionary in dictionaries.items():
        codes = dictionary.encode(rows.split("held_out"), sparse=True)
        uses = codes.indices()[1].bincount(minlength=codes.shape[1])
        atoms = pd.DataFrame({"active": (uses / len(codes)).numpy(), **columns}).rename_axis("atom")
        spaces[name] = replace(space, sae=dictionary, rows=rows, atoms=atoms, **empty)
    n = len(rows.sample_table)
    targets = Targets([], torch.zeros(n, 0), torch.arange(n))
    setting = small.setting | {"noun": noun, "classes": 0}
    return replace(small, spaces=spaces, setting=setting, extraction=job, targets=targets)


def content(piece):
    return json.loads(re.search('application/json">(.*?)</script>', piece.markup, re.DOTALL)[1])


def atoms_of(space):
    return [dict(zip(space["fields"], line, strict=True)) for line in space["atoms"]]


@pytest.fixture
def opened(browser, tmp_path):
    def open_explorer(result, place="", **options):
        path = tmp_path / "page.html"
        path.write_bytes(page_html(ca.pages.audit_explorer(result).markup).encode())
        return browser(path.as_uri() + place, **options)

    return open_explorer


class Bytes(nn.Module):
    """Each byte of a text is a token, and its row says which byte it is."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding.from_pretrained(torch.eye(256)), nn.Linear(256, 2)

    def forward(self, input_ids, attention_mask):
        return self.mix(self.embed(input_ids))


def text_rows(tokens="all", **options):
    options |= {"spaces": "activations", "transform": lambda text: list(text.encode())}
    return held_out(ca.extract(Bytes(), TEXTS, "embed", tokens=tokens, **options)["activations"])


def test_top_examples_quote_the_token_in_its_text():
    atoms = [ord("Z"), "🦉".encode()[2], 0]
    zebra, owl = ca.top_examples(coordinates(256), text_rows(), atoms=atoms).itertuples()
    assert (zebra.before, zebra.token, zebra.after) == ("a" * 59 + " ", "Z", "ebra " + "b" * 55)
    assert (owl.before, owl.token, owl.text) == ("an owl ", "🦉", TEXTS[0])
    pooled = ca.top_examples(coordinates(256), text_rows("mean"), atoms=[ord("Z")])
    assert pooled.text.tolist() == TEXTS[-1:] and "token" not in pooled
    assert ca.top_examples(coordinates(256), text_rows(), atoms=[0]).token.empty


def test_tokens_are_highlighted_in_the_users_own_text(small, opened):
    page = opened(showing(small, {"bytes": coordinates(256)}, text_rows(), "text"))
    quote, marks = page.locator(".panel blockquote"), page.locator(".panel mark")

    def visit(byte):
        page.evaluate(f"location.hash = '#space=bytes&atom={byte}'")
        expect(page.locator(".panel h3")).to_have_text(f"Atom {byte}")
        return quote.first.text_content(), marks.all_text_contents()

    text, marked = visit("🦉".encode()[2])
    assert TEXTS[0].startswith(text) and marked == ["🦉"]
    assert visit("👧".encode()[3])[1] == [FAMILY]
    assert visit(ord("\n")) == (TEXTS[1], ["\n"]) and marks.bounding_box()["width"] > 0
    assert visit(ord("Z")) == ("a" * 23 + " Zebra " + "b" * 7, ["Z"])
    assert visit(ord("<"))[0] == TEXTS[3][:13] and visit(ord("!"))[1] == ["!"]
    assert "</script><!-- &amp;" in quote.text_content() and not page.locator("img").count()
    assert visit("ש".encode()[0])[0] == TEXTS[2][:7] and visit("ע".encode()[1])[1] == ["ע"]
    assert quote.evaluate("quote => getComputedStyle(quote).direction") == "rtl"
    assert visit(ord("f"))[1] == ["f", "f"] and page.locator("mark.peak").count() == 2
    assert visit(ord("w")) == (TEXTS[0][:14], ["w"])
    page.get_by_label("Search").fill("🦉")
    expect(page.locator(".list tbody tr")).to_have_count(4)


def test_a_pooled_text_shows_its_beginning(small, opened):
    result = showing(small, {"bytes": coordinates(256)}, text_rows("mean"), "text")
    page = opened(result, f"#space=bytes&atom={ord('Z')}")
    expect(page.locator(".panel .cut-after")).to_have_text("a" * 37)
    assert not page.locator("mark").count()


@pytest.fixture(scope="module")
def squares():
    """Wide photographs, each with one red patch and a fainter one, and a model of patches."""
    images, draw = [], np.random.default_rng(0)
    places = np.stack([draw.permutation(8)[:2] for _ in range(30)])
    for n, pair in enumerate(places):
        pixels = np.zeros((8, 3), np.uint8)
        pixels[pair, 0] = 250 - 6 * n, (250 - 6 * n) // 2
        images.append(Image.fromarray(pixels.reshape(2, 4, 3).repeat(4, 0).repeat(4, 1)))
    return nn.Sequential(nn.AvgPool2d(4)), images, places


def patch_job(squares, *choice):
    request = Request("0", "activations", TokenChoice(*choice), transform=ToTensor())
    job = Extraction(*squares[:2], request, "cpu")
    return job, held_out(job.run()["activations"])


@pytest.mark.parametrize("has_model", [True, False])
def test_a_patch_is_shown_at_its_place_without_the_model(small, squares, opened, has_model):
    job, rows = patch_job(squares, "patches")
    result = showing(small, {"rgb": coordinates(3)}, rows, "image", job if has_model else None)
    with squares[0][0].register_forward_hook(lambda *_: pytest.fail("the model ran")):
        page = opened(result, "#space=rgb&atom=0")
    top, typical = (page.locator(".panel .strip").nth(n).locator(".tile") for n in (0, 1))
    assert [int(tile.get_attribute("title")) for tile in top.all()] == [*range(6)]
    assert typical.count() == 6 and page.locator(".panel img").count() == 12 * has_model
    assert page.locator(".list img").count() == 3 * has_model
    for tile in [*top.all(), *typical.all()]:
        peak, fainter = squares[2][int(tile.get_attribute("title"))]
        whole, box = (tile.locator(part).bounding_box() for part in ("canvas", ".peak"))
        place = [round((box[axis] - whole[axis]) / box["width"], 1) for axis in "yx"]
        assert place == [*divmod(peak, 4)]
        alpha = tile.locator("canvas").evaluate(
            "c => [...c.getContext('2d').getImageData(0, 0, 4, 2).data].filter((_, i) => i%4 == 3)"
        )
        assert np.argsort(alpha)[:2].tolist() == [peak, fainter] and len(set(alpha)) == 3


@pytest.mark.parametrize("choice", [["mean"], ["patches", 3]])
def test_the_model_gives_the_patches_that_were_not_stored(small, squares, choice):
    job, rows = patch_job(squares, *choice)
    result = showing(small, {"rgb": coordinates(3)}, rows, "image", job)
    for heat_maps in (True, False):
        data = content(ca.pages.audit_explorer(result, heat_maps=heat_maps))
        for sample, _, _, _, *heat in atoms_of(data["spaces"][0])[0]["examples"]:
            assert len(heat) == heat_maps
            for letters in heat:
                digits = re.sub("[A-Z]", lambda run: "0" * (ord(run[0]) - 64), letters)
                assert np.argsort([-int(d) for d in digits])[:2].tolist() == [*squares[2][sample]]


@pytest.mark.parametrize(
    ("shape", "special", "aspect", "grid"),
    [
        ([261, 8], 5, 1, (16, 16)),
        ([257, 8], 1, 0.25, (8, 32)),
        ([8, 3, 5], 0, 1, (3, 5)),
        ([3, 5, 8], 0, 1, (3, 5)),
        ([129, 8], 1, 1, None),
        ([8], 0, 1, None),
    ],
)
def test_the_grid_of_patches(shape, special, aspect, grid):
    source = {"shape": shape, "special": special, "tokens": "patches"}
    assert patch_grid(replace(as_rows(torch.zeros(1, 8)), source=source), aspect) == grid


def test_used_concepts_come_first_and_names_are_called_model_labelled(small, opened):
    ((name, space),) = small.spaces.items()
    used = pd.array([False, True], "boolean")
    concepts = space.concepts.assign(encoded=True, found=~used, used=used, effect=[0.001, -0.42])
    atoms = space.atoms.assign(name=["<b>snow", *[None] * (len(space.atoms) - 1)])
    page = opened(replace(small, spaces={name: replace(space, concepts=concepts, atoms=atoms)}))
    expect(page.locator(".list td.verdict")).to_have_text(["encoded, used", "found"])
    expect(page.locator(".panel")).to_contain_text(
        "Used. Its effect on the model's decision is −0.42"
    )
    page.get_by_role("button", name="Atoms").click()
    page.get_by_label("Search").fill("snow")
    page.get_by_label("Search").press("Enter")
    expect(page.locator(".panel")).to_contain_text("Model-labelled name: <b>snow.")


def test_a_probe_s_decision_is_not_called_the_model_s(small, opened):
    result = showing(small, {"b": coordinates(256)}, text_rows(), "text", contribution=0.000425)
    page = opened(replace(result, usage=replace(small.usage, by_probe=True)), "#space=b&atom=90")
    expect(page.locator(".panel")).to_contain_text("probe's decision for one class is about 0.")
    expect(page.locator(".panel figcaption")).to_have_text("1")


def test_a_concepts_marks_are_its_examples_labels(small):
    (space,) = content(ca.pages.audit_explorer(small))["spaces"]
    atoms, seen = atoms_of(space), ""
    for concept in space["concepts"]:
        labels = small.targets.of(torch.arange(200))[
            :, small.targets.names.index(concept["concept"])
        ]
        for atom, _, marks in concept["firing"] + concept["composed"]:
            top = [sample for sample, kind, *_ in atoms[atom]["examples"] if kind == 0]
            assert marks == "".join(str(int(label)) for label in labels[top])
            seen += marks
    assert "1" in seen


def test_labels_by_token_mark_the_peak_and_not_its_text():
    draw = np.random.default_rng(0)
    texts = [" ".join(["x", *draw.choice(list("xabc"), 9)]) for _ in range(100)]
    concepts = pd.DataFrame({"word": ["x"], "concept": "cross"})
    options = {"component": "embed", "spaces": "activations", "tokens": "all", "used": False}
    options |= {"transform": lambda text: list(text.encode()), "dictionary": coordinates(256)}
    result = ca.audit(Bytes(), texts, concepts, **options)
    ((name, space),) = result.spaces.items()
    assert space.best_atoms.atom[0] == ord("x")
    both = space.best_atoms.iloc[[0, 0]].assign(atom=[ord("x"), ord("a")])
    result = replace(result, spaces={name: replace(space, best_atoms=both)})
    (concept,) = content(ca.pages.audit_explorer(result))["spaces"][0]["concepts"]
    assert [marks for *_, marks in concept["firing"]] == ["111111", "000000"]


def random_rows(n, width, name="{}"):
    samples = Samples([name.format(i) for i in range(n)], [-1] * n, ["test"] * n, [])
    x = torch.randn(n, width, generator=torch.Generator().manual_seed(1))
    return replace(as_rows(x), _samples=samples)


def random_sae(rows, n_atoms, k):
    return ca.fit_sae(rows.tensor(), n_atoms=n_atoms, k=k, steps=0, device="cpu")


def test_examples_and_nearest_atoms_agree_with_dense_codes(small):
    rows = random_rows(600, 8)
    sae = random_sae(rows, 40, 6)
    (space,) = content(ca.pages.audit_explorer(showing(small, {"a": sae}, rows)))["spaces"]
    codes, cosines = sae.encode(rows), (sae.atoms @ sae.atoms.T).fill_diagonal_(-1)
    assert len(space["atoms"]) == 40
    for atom, own in zip(atoms_of(space), codes.T, strict=True):
        samples, kinds, shown, _ = map(list, zip(*atom["examples"], strict=True))
        assert samples[:6] == own.topk(6).indices.tolist() and set(kinds[6:]) == {2}
        assert shown == pytest.approx(own[samples].tolist(), rel=0.01)
        assert shown == sorted(shown, reverse=True) and len(set(samples)) == len(samples)
        weakest = own[own > 0].min()
        assert shown[-1] < 1.1 * (weakest + (shown[5] - weakest) / 6)
        assert [n for n, _ in atom["nearest"]] == cosines[atom["atom"]].topk(4).indices.tolist()


def test_pruning_on_the_way_changes_nothing():
    draw = np.random.default_rng(0)
    lines = pd.DataFrame({"atom": draw.integers(9, size=1_200_000)})
    lines = lines.assign(code=draw.integers(50_000, size=len(lines)), row=lines.index)
    blocks = (lines[start : start + 100_000] for start in range(0, len(lines), 100_000))
    found = examples.kept(blocks, lambda part: examples.ranks(part) <= 5)
    expected = lines.groupby("atom").code.nlargest(5).index.get_level_values(1)
    assert found.row.tolist() == sorted(expected)


def test_a_large_dictionary_fits_and_every_atom_can_be_reached(small, opened):
    rows = random_rows(3000, 16)
    result = showing(small, {"16384": random_sae(rows, 16_384, 16), "7": coordinates(16)}, rows)
    page = opened(result)
    assert len(page.content().encode()) < 23_000_000 and not page.locator(".left-out").count()
    expect(page.locator("nav button")).to_have_text(["16384", "7"])
    page.get_by_role("button", name="Show more of the other 16,084").click()
    expect(page.locator(".list tbody tr")).to_have_count(600)
    active = result["16384"].atoms.active
    rarest = active[active > 0].idxmin()
    page.get_by_label("Search").fill(f"atom {rarest}")
    page.get_by_label("Search").press("Enter")
    expect(page.locator(".panel")).to_contain_text("active in 0.03% of")
    sample = int(
        result["16384"].sae.encode(rows, sparse=True).select(1, rarest).to_dense().argmax()
    )
    expect(page.locator(".panel .tile")).to_have_text([str(sample)])


@pytest.fixture(scope="module")
def noise():
    """Pictures that do not compress."""
    pixels = torch.rand(150, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    with seeded(0):
        net = nn.Sequential(nn.Conv2d(3, 16, 12, 12))
    job = Extraction(net, pixels, Request("0", "activations", TokenChoice("patches")), "cpu")
    return job, held_out(job.run()["activations"])


@pytest.mark.parametrize(("limit", "expected"), [(120_000, {0}), (800_000, {0, 1, 2})])
def test_a_full_page_gives_every_live_atom_an_example(small, noise, monkeypatch, limit, expected):
    """The smaller page has room for no picture at all."""
    job, rows = noise
    saes = {name: random_sae(rows, 200, k) for name, k in {"a": 2, "b": 8}.items()}
    monkeypatch.setattr(explorer, "_MOST_BYTES", limit)
    piece = ca.pages.audit_explorer(result := showing(small, saes, rows, "image", job))
    data, kinds = content(piece), set()
    assert len(piece.markup.encode()) <= limit and "images that are among" in piece.markup
    gallery = {sample["id"] for sample in data["samples"]}
    for space in data["spaces"]:
        peaks = ca.pooled_codes(saes[space["name"]], rows, "max")
        has_some = [bool(atom["examples"]) for atom in atoms_of(space)]
        assert has_some == (result[space["name"]].atoms.active > 0).tolist()
        for atom, own in zip(atoms_of(space), peaks.T, strict=True):
            for sample, kind, code, *_ in atom["examples"]:
                assert isinstance(sample, str) or sample in gallery
                assert code == pytest.approx(float(own[int(sample)]), rel=0.01)
                assert (kind == 0) == (int(sample) in own.topk(6).indices)
                kinds.add(kind)
    assert kinds == expected


def test_codes_that_are_too_many_to_hold_give_the_same_page(small, noise, monkeypatch):
    result = showing(small, {"a": random_sae(noise[1], 40, 4)}, noise[1], "image")
    held = content(ca.pages.audit_explorer(result))
    monkeypatch.setattr(exhibits, "_MOST_CODES", 0)
    assert content(ca.pages.audit_explorer(result)) == held


def test_atoms_and_concepts_beyond_the_limit_are_counted(small, opened, monkeypatch):
    ((name, space),) = small.spaces.items()
    names = [f"{'é' * 300} {n}" for n in range(400)]
    concepts = space.concepts.iloc[[0] * 400].set_axis(pd.Index(names, name="concept"))
    result = showing(small, {name: random_sae(rows := random_rows(200, 6), 3000, 8)}, rows)
    targets = Targets(names, torch.ones(200, 400), torch.arange(200))
    result = replace(
        result, spaces={name: replace(result[name], concepts=concepts)}, targets=targets
    )
    monkeypatch.setattr(explorer, "_MOST_BYTES", 150_000)
    piece = ca.pages.audit_explorer(result)
    (listed,) = content(piece)["spaces"]
    assert len(piece.markup.encode()) <= 150_000 and listed["concepts"] and listed["atoms"]
    assert f"{3000 - len(listed['atoms']):,} silent or rarely active atoms" in piece.markup
    assert f"{400 - len(listed['concepts'])} concepts" in piece.markup
    missing = min(set(range(3000)) - {atom["atom"] for atom in atoms_of(listed)})
    page = opened(result, f"#space={name}&atom={missing}")
    expect(page.locator(".panel")).to_contain_text("left out to keep the page small")


def test_the_model_runs_again_on_few_images_and_the_page_counts_the_rest(monkeypatch):
    result = ca.audit(
        ca.digit_network(), ca.digits(), component="stem.1", spaces="activations", k=4, steps=20
    )
    asked, read = [], type(result.extraction).read
    monkeypatch.setattr(
        type(result.extraction), "read", lambda job, some: asked.extend(some) or read(job, some)
    )
    page = ca.pages.audit_explorer(result).markup
    assert len(asked) == 64 and "examples&#39; heat" in page
