"""The page at /, in headless Chromium."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from cgan_data.images.transforms import to_pixels
from cgan_serve import Sampler
from tests.support.networks import get_max_pixel_difference
from tests.support.pairs import make_box_dataset, save_images
from tests.support.serving import decode_image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page(permissions=["clipboard-read", "clipboard-write"]) as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def test_page_samples_downloads_and_copies_curl_command(page, server, tmp_path):
    sampler, urls = Sampler(server.floats), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    page.get_by_label("Model").select_option("floats")
    page.get_by_label("../..").uncheck()
    page.get_by_label("Images per column").fill("2")
    page.get_by_label("Seed").fill(str(2**64 - 1))
    page.get_by_label("Truncation").fill("0.8")
    page.get_by_role("button", name="Sample").click()
    expect(page.locator("#summary")).to_have_text(f"4 images, seed {2**64 - 1}")
    expect(page.locator("#captions span")).to_have_text(["<b>x</b>", "Café, 'a'/b"])
    expect(page.locator("#grid")).to_have_js_property("naturalWidth", 32)
    assert page.locator("b").count() == 0

    with page.expect_download() as download:
        page.get_by_text("Download PNG").click()
    grid = decode_image(Path(download.value.path()).read_bytes())
    expected = to_pixels(sampler.sample([0, 1, 0, 1], seed=2**64 - 1, truncation=0.8))
    assert get_max_pixel_difference(grid, expected.reshape(2, 2, 16, 16, 3).swapaxes(1, 2).reshape(32, 32, 3)) <= 1

    page.get_by_text("Copy the curl command").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    subprocess.run(page.evaluate("navigator.clipboard.readText()"), shell=True, cwd=tmp_path, check=True)
    assert get_max_pixel_difference(decode_image((tmp_path / "grid.png").read_bytes()), grid) <= 1
    assert all(url.removeprefix("blob:").startswith(server.url) for url in urls)

    page.get_by_label("Seed").fill(str(2**64))
    page.get_by_role("button", name="Sample").click()
    expect(page.get_by_role("alert")).to_contain_text("seed")


def test_page_prompts_for_api_key_and_never_displays_it(page, serve):
    page.goto(serve(env={"CGAN_API_KEY": "s3cret"}).url)
    for key, selector, text in (("wrong", "#error", "wrong"), ("s3cret", "#curl", "$CGAN_API_KEY")):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator(selector)).to_contain_text(text)
    assert "s3cret" not in page.content()


def test_page_accepts_files_or_vector_for_paired_model(page, server, paired, tmp_path):
    masks = make_box_dataset(2)[1]["mask"]
    page.goto(server.url)
    page.get_by_label("Model").select_option("mask")
    expect(page.get_by_label("Classes").first).to_be_hidden()
    page.get_by_label("Input files").set_input_files(sorted(save_images(tmp_path / "masks", masks).iterdir()))
    page.get_by_label("Images per column").fill("1")
    page.get_by_label("Seed").fill("7")
    page.get_by_role("button", name="Sample").click()
    expect(page.locator("#captions span")).to_have_text(["000.png", "001.png"])
    subprocess.run(page.locator("#curl").text_content(), shell=True, check=True, cwd=tmp_path)
    expected = np.hstack(Sampler(paired["mask"]).sample(inputs=masks, seed=7))
    assert get_max_pixel_difference(decode_image((tmp_path / "grid.png").read_bytes()), expected) <= 1
    page.get_by_label("Model").select_option("vector")
    expect(page.locator("#captions span")).to_have_text(["vector"])
