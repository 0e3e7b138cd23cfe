import os
import subprocess
import sys

CALLEE = """
from vllm_ssd.tree.compiled import compiled
STEP = {}
@compiled
def inner(x):
    return x + {}
"""
CALLER = """
from callee import STEP, compiled, inner
@compiled
def outer(x):
    return inner(x) + STEP
print(outer(0), sum(outer.stats.cache_hits.values()))
"""


def test_a_cached_function_does_not_outlive_a_change_to_what_it_imports(tmp_path):
    def result_and_cache_hits(step, added):
        (tmp_path / "callee.py").write_text(CALLEE.format(step, added))
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, tmp_path / "caller.py"]
        return subprocess.check_output(command, env=env, text=True).split()

    (tmp_path / "caller.py").write_text(CALLER)
    assert result_and_cache_hits(10, 1) == ["11", "0"]
    assert result_and_cache_hits(10, 1) == ["11", "1"]
    assert result_and_cache_hits(10, 2) == ["12", "0"]
    assert result_and_cache_hits(20, 2) == ["22", "0"]
