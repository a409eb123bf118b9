"""Measures the HTML report of an audit with 5,000 sites and 100 steps, in headless Chromium."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import gradaudit

SITES, STEPS = 5000, 100


def train(run: gradaudit.Run) -> None:
    for step in range(STEPS):
        values = torch.randn(SITES, 16)
        if not run.is_reference:
            values *= 1 + 1e-6 * torch.rand(SITES, 1, generator=torch.Generator().manual_seed(step))
            values[3500:] *= 1.01 if step >= 60 else 1
        with run.step():
            for number, value in enumerate(values):
                run.probe(value, f"model.decoder.layers.{number}.self_attn.q_proj")


def main() -> None:
    report = gradaudit.audit(train, backend="eager", device="cpu", tolerance={"relative": 1e-4})
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder) / "report.html"
        report.write(path)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        seconds = []
        for _ in range(5):
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(path.as_uri())
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            seconds.append(time.perf_counter() - start)
            page.close()
        print(f"{report.coverage['sites']} sites, {report.coverage['steps']} steps:", end=" ")
        print(f"{path.stat().st_size / 1e6:.1f} MB, painted in {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
