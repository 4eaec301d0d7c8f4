"""In CI, a test that skips for anything but a GPU or optional data fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest
def test_gpu(): pytest.skip("needs a GPU")
def test_data(): pytest.skip("needs a file in $CLPOOL_TEST_DATA")
def test_runtime(): pytest.skip("needs PoCL")
@pytest.mark.skipif(True, reason="needs nginx")
def test_program(): ...
@pytest.mark.windows
@pytest.mark.posix
def test_other_system(): ...
"""


@pytest.mark.parametrize(
    ("strict", "summary"), [("", "5 skipped, 1 deselected"), ("1", "1 failed, 2 skipped, 1 deselected, 2 errors")]
)
def test_skips(tmp_path, strict, summary):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_each.py").write_text(TESTS)
    (tmp_path / "test_import.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", "-W", "ignore"]
    environment = os.environ | {"CLPOOL_TEST_STRICT_SKIPS": strict, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary), done.stdout
