import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program)
        yield launched
        launched.close()


@pytest.fixture
def browser(chromium):
    """Opens a page, offline. Any script error, dialog or request fails the test."""
    pages, trouble = [], []

    def opened(url, **options):
        pages.append(page := chromium.new_page(offline=True, **options))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("request", lambda r: r.url == url.partition("#")[0] or trouble.append(r.url))
        page.goto(url)
        return page

    yield opened
    for page in pages:
        page.close()
    assert not trouble
