import platform
import subprocess
import sys

import pytest

from support import ROOT

# In a process of its own, since the setting lasts.
SCRIPT = """
import psutil
from verl_ext.cpu.allocator import reusing_memory

before = psutil.Process().memory_info().rss
with reusing_memory():
    block = b"x" * 2**26
    del block
    print((psutil.Process().memory_info().rss - before) / 2**26)
print((psutil.Process().memory_info().rss - before) / 2**26)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_a_freed_block_is_kept_and_then_given_back():
    kept, left = map(float, subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT).split())
    assert kept > 0.9 and left < 0.1
