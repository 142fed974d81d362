"""Make docs/images/perfetto.png: a simulated job, exported and shown in the real UI."""

import subprocess
import sys
import tempfile
from pathlib import Path

import ui

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support import ROOT, cli
from support.exports import training_job
from support.recordings import write_batches


def select_a_kernel(page):
    """The UI draws the flows of the slice that is selected."""
    page.evaluate("""async () => {
        const found = await app.trace.engine.query(
            "select id from slice where name = 'attention_forward' order by ts limit 1 offset 2");
        app.trace.selection.selectSqlEvent("slice", Number(found.firstRow({id: 0}).id));
    }""")
    page.wait_for_selector("text=Preceding Flows")
    page.keyboard.press("q")  # folds the panel of details away


with tempfile.TemporaryDirectory() as scratch:
    recording, trace, shot = (Path(scratch, name) for name in ("a.msgpack", "a.pftrace", "a.png"))
    write_batches(recording, training_job())
    cli("export", recording, "-o", trace)
    ui.screenshot(trace, shot, width=1280, height=690, prepare=select_a_kernel)
    subprocess.run(
        ["pngquant", "-f", "-o", ROOT / "docs/images/perfetto.png", "64", shot], check=True
    )
