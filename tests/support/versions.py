import pytest
from packaging.version import Version

from vllm_ssd.compat.versions import installed

since_0_36 = pytest.mark.skipif(
    Version(installed()).release < (0, 36), reason="new in vLLM 0.36"
)
