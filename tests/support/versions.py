import pytest
from packaging.version import Version

from vllm_ssd.compat.versions import installed

IS_0_35 = Version(installed()).release < (0, 36)
since_0_36 = pytest.mark.skipif(IS_0_35, reason="new in vLLM 0.36")
