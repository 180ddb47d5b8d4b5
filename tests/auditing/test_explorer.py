"""The audit's page in Chromium, against the CSV files that are saved beside it."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect

import centroid_affinity as ca

LONG = "has_a_remarkably_long_name::" + "x" * 90
PHONE = {"viewport": {"width": 390, "height": 700}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    table = ca.digit_concepts(marked=True).rename(columns={"bold": LONG, "coin flip": "a&b=c #1"})
    result = ca.audit(ca.digit_network(marked=True), ca.digits(marked=True), table, component="mlp")
    return result.save(tmp_path_factory.mktemp("audit"))


@pytest.fixture
def url(saved):
    return (saved / "audit.html").as_uri()


def shown(value):
    return "–" if pd.isna(value) else f"{value:z.2f}".replace("-", "−")


def cells(page, rows):
    return page.locator(rows).evaluate_all(
        "rows => rows.map(r => [...r.cells].map(c => c.textContent.trim()))"
    )


def test_the_page_opens_with_its_answer_and_explains_its_terms(browser, url, saved):
    page = browser(url)
    text = page.locator("main").inner_text()
    n = pd.read_csv(saved / "activations-concepts.csv").encoded.sum()
    assert text.split("\n\n")[1].startswith("The decisions of the model depend on 'painted dot'")
    assert f"Of 5 concepts, {n} can be read from the model" in text
    assert "Sequential" not in text and "silent on" not in page.locator(".panel").inner_text()
    for term, explanation in {
        "atoms": "called atoms",
        "probe": "A probe, which",
        "null": "three nulls. A null is",
        "SAE": "sparse autoencoder (SAE)",
        "bottleneck": "a concept bottleneck: a",
    }.items():
        assert text.index(term) == text.index(explanation) + explanation.index(term), term
    tables = [
        pd.read_csv(saved / f"{s}-concepts.csv", index_col=0) for s in ("activations", "centroids")
    ]
    for name, *words in cells(page, ".verdicts >> nth=0 >> tbody tr"):
        expected = [table.loc[name, key] for table in tables for key in ("encoded", "found")]
        expected.append(tables[0].used.eq(True)[name])
        assert [word.startswith("yes") for word in words] == expected


@pytest.mark.parametrize("space", ["activations", "centroids"])
def test_the_lists_and_the_panel_agree_with_the_files(browser, url, saved, space):
    page = browser(f"{url}#space={space}")
    concepts = pd.read_csv(saved / f"{space}-concepts.csv", index_col=0)
    atoms = pd.read_csv(saved / f"{space}-atoms.csv", index_col=0)
    listed = cells(page, ".list tbody tr")
    assert len(listed) == len(concepts)
    for place, (name, _, probe, correlation) in enumerate(listed):
        line = concepts.loc[name]
        assert [probe, correlation] == [shown(line.probe), shown(line.correlation)]
        page.locator(".list tbody tr").nth(place).click()
        expect(page.locator(".panel h3")).to_have_text(name)
        text = page.locator(".panel").inner_text()
        assert f"Atom {line.best_atom}, with correlation {correlation}" in text
        cone = [shown(line[key]) for key in ("observed", "isotropic", "covariance", "rows")]
        assert cells(page, ".panel tbody tr")[1] == ["Small cone", *cone]
        named = re.findall(r"Atom (\d+), (?:correlation|weight) (\S+)", text)
        assert bool(named) == line.encoded
        assert all(atoms.active[int(atom)] > 0 and "−" not in value for atom, value in named)

    page.get_by_role("button", name="Atoms").click()
    expect(page.locator(".list tbody tr")).to_have_count(len(atoms))
    for atom, concept, active, correlation in cells(page, ".list tbody tr"):
        line = atoms.loc[int(atom)]
        assert concept == ("–" if pd.isna(line.concept) else line.concept)
        assert [active, correlation] == [f"{line.active:.1%}", shown(line.correlation)]


def test_back_forward_reload_and_links_keep_the_place(browser, url):
    page = browser(url)
    title, search = page.locator(".panel h3"), page.get_by_label("Search")
    page.locator(".verdicts").first.get_by_text("a&b=c #1").click()
    expect(title).to_have_text("a&b=c #1")
    expect(browser(page.url).locator(".panel h3")).to_have_text("a&b=c #1")

    search.fill("dot")
    search.press("Enter")
    expect(title).to_have_text("painted dot")
    atom = page.locator(".panel a").first.inner_text()
    page.locator(".panel a").first.click()
    expect(title).to_have_text(atom)
    page.reload()
    expect(title).to_have_text(atom)
    page.go_back()
    expect(title).to_have_text("painted dot")
    expect(search).to_have_value("dot")
    page.go_forward()
    expect(title).to_have_text(atom)
    expect(browser(f"{url}#space=x&atom=9999").locator(".panel")).to_contain_text("not in this")


def test_search_finds_an_atom_by_its_number(browser, url):
    page = browser(url)
    for query in ("7", "atom 12"):
        page.get_by_label("Search").fill(query)
        expect(page.locator(".list tbody td:first-child")).to_have_text([query.split()[-1]])
        page.get_by_label("Search").press("Enter")
        expect(page.locator(".panel h3")).to_have_text(f"Atom {query.split()[-1]}")


def test_a_list_is_one_tab_stop(browser, url):
    page = browser(url)
    second = page.locator(".list tbody td:first-child").nth(1).inner_text()
    page.get_by_label("Sort by").focus()
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".panel h3")).to_have_text(second)
    expect(page.locator(".panel h3")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.locator(".list .chosen a")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_label("Sort by")).to_be_focused()


def test_on_a_phone_what_is_opened_comes_into_view(browser, url):
    page = browser(url, **PHONE)
    title = page.locator(".panel h3")
    expect(title).not_to_be_in_viewport()
    page.locator(".verdicts").first.get_by_text(LONG).click()
    expect(title).to_be_in_viewport()
    expect(title).to_be_focused()
    page.locator(".panel a").last.click()
    expect(title).to_contain_text("Atom")
    expect(title).to_be_in_viewport()
    expect(browser(page.url, **PHONE).locator(".panel h3")).to_be_in_viewport()


@pytest.mark.parametrize("width", [390, 1100])
def test_long_names_break_no_columns(browser, url, width):
    page = browser(url, viewport={"width": width, "height": 700})
    for tab in ("Concepts", "Atoms"):
        page.get_by_role("button", name=tab).click()
        expect(page.get_by_role("button", name=tab)).to_have_attribute("aria-pressed", "true")
        boxes = page.locator(
            "html, .verdicts, .list, .panel, .list :is(td, th), .verdicts :is(td, th)"
        )
        spilling = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)"
        assert boxes.evaluate_all(spilling) == []


def test_the_dark_theme_follows_the_reader(browser, url):
    def brightness(scheme):
        colours = "e => [getComputedStyle(e).color, getComputedStyle(e).backgroundColor]"
        found = browser(url, color_scheme=scheme).locator("body").evaluate(colours)
        return [sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in found]

    (ink, paper), (chalk, slate) = brightness("light"), brightness("dark")
    assert max(ink, slate) < 60 and min(paper, chalk) > 200
