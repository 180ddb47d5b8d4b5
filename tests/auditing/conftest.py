import shutil

import pytest


@pytest.fixture
def browser():
    """Opens a page in Chromium, offline. Any script error, dialog or request fails the test."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    trouble = []

    def opened(url, **options):
        page = launched.new_page(offline=True, **options)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("request", lambda r: r.url == url.partition("#")[0] or trouble.append(r.url))
        page.goto(url)
        return page

    with sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium)
        yield opened
        launched.close()
    assert not trouble
