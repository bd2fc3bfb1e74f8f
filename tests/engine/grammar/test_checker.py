import pytest

from engine import InvalidRequest, StructuredOutputsParams
from engine.grammar.checker import CheckInterrupted, GrammarChecker

ACCIDENTS = {
    "killed for memory": "import os, signal; os.kill(os.getpid(), signal.SIGKILL)",
    "out of memory": "raise MemoryError",
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_only_the_compilers_own_result_is_cached(tmp_path, monkeypatch, accident):
    good, bad = (StructuredOutputsParams(grammar=f"start: {body}") for body in ('"a"', "missing"))
    checker = GrammarChecker()
    (tmp_path / "llguidance.py").write_text(ACCIDENTS[accident])

    def check_with_the_accident(structure):
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path))
            checker.check(structure, None)

    with pytest.raises(CheckInterrupted, match="memory"):
        check_with_the_accident(good)
    checker.check(good, None)
    check_with_the_accident(good)
    for check in (lambda structure: checker.check(structure, None), check_with_the_accident):
        with pytest.raises(InvalidRequest, match="missing"):
            check(bad)
