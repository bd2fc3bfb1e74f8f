"""A protocol's module and its entry in the table are all that the service needs to speak it."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.e2e.service import ROOT

HERE = Path(__file__).parent


def test_a_protocol_that_is_listed_in_the_table_works_everywhere(tmp_path):
    """The table is read as modules are imported, so the checks run in a process that imports an edited copy."""
    protocols = shutil.copytree(ROOT / "inference_site", tmp_path / "inference_site") / "protocols"
    shutil.copy(HERE / "notes.py", protocols)
    before, after = (protocols / "table.py").read_text().split("\nPROTOCOLS = ")
    entry = "from inference_site.protocols import notes\nGENERATION.append(notes.PROTOCOL)"
    (protocols / "table.py").write_text(f"{before}\n{entry}\nPROTOCOLS = {after}")
    script = "import inference_site, pytest; exit(pytest.main())"  # imports the copy before pytest changes sys.path
    command = [sys.executable, "-c", script, "-q", "-x", HERE / "notes_checks.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
