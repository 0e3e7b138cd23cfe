"""The diffs in `patches/` fit the installed vLLM."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

PATCHES = sorted((Path(__file__).parents[2] / "patches").glob("*.patch"))


def test_the_patches_apply_together(tmp_path):
    packages = Path(find_spec("vllm").origin).parents[1]
    diffs = "".join(patch.read_text() for patch in PATCHES)
    changed = set(re.findall(r"^\+\+\+ b/(.*)", diffs, re.M))
    for name in changed:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(packages / name, tmp_path / name)
    for patch in PATCHES:
        subprocess.run(["git", "apply", patch], cwd=tmp_path, check=True)
    assert changed
    for name in changed:
        patched = (tmp_path / name).read_text()
        assert patched != (packages / name).read_text()
        compile(patched, name, "exec")
