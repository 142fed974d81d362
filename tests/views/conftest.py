import pytest

from support import need_program


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = need_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-sandbox"])


@pytest.fixture
def open_html(browser, tmp_path):
    """Open some HTML from a file. It must raise no error, and fetch nothing."""
    pages, trouble = [], []

    def open_html(html, *, scripts=True):
        path = tmp_path / f"page{len(pages)}.html"
        path.write_text(html, "utf-8")
        page = browser.new_page(
            viewport={"width": 1280, "height": 900}, java_script_enabled=scripts
        )
        pages.append(page)
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda sent: sent.url == path.as_uri() or trouble.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield open_html
    for page in pages:
        page.close()
    assert trouble == []
