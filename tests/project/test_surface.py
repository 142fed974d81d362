import subprocess
import sys

from support import TESTS


def test_the_public_surface_is_exactly_what_is_promised():
    listed = subprocess.check_output([sys.executable, TESTS / "project/surface.py"], text=True)
    now, promised = (
        set(listed.splitlines()),
        set((TESTS / "data/surface.txt").read_text().splitlines()),
    )
    assert sorted(promised - now) == [], "these were released, and must keep working"
    assert sorted(now - promised) == [], "these are new: hide them, or add them to surface.txt"
