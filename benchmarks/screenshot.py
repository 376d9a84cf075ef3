"""Generates docs/report.png from ten identical emulator runs, then three with a higher delay.

python -m benchmarks.screenshot

The host should be otherwise idle.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from playwright.sync_api import FloatRect, sync_playwright

from benchmarks.programs import RUNNER

SCREENSHOT_PATH = Path(__file__).parents[1] / "docs/report.png"
DELAYS = ["50us"] * 10 + ["56us"] * 3
SCENARIO = """\
pattern: stream
op: [write, read]
size: 512..32KiB x4
emulator: {rate: 3Gbit/s}
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        Path(directory, "bandwidth.yaml").write_text(SCENARIO)
        command = [*RUNNER, "bandwidth.yaml", "--history", "history"]
        for delay in DELAYS:
            options = ["--set", f"emulator.delay={delay}", "-o", "report.html"]
            subprocess.run([*command, *options], cwd=directory, stdout=subprocess.DEVNULL)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 2000})
        page.goto(Path(directory, "report.html").as_uri())
        page.wait_for_selector("figure:last-child .trace", state="attached")
        height = page.locator("#environment").evaluate("element => element.offsetTop")
        page.screenshot(path=SCREENSHOT_PATH, clip=FloatRect(x=0, y=0, width=1280, height=height))


if __name__ == "__main__":
    main()
