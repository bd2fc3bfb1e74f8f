import sys

from engine.host.progress import ProgressBar


def count_to(total, **options):
    with ProgressBar(total=total, desc="rows", mininterval=0, miniters=1, **options) as bar:
        for _ in range(total):
            bar.update()
            bar.set_postfix_str("0 failed")


def test_a_file_gets_ten_whole_lines_however_often_the_bar_changes(capsys):
    count_to(2000)
    written = capsys.readouterr().err
    assert [line.split()[2] for line in written.splitlines()] == [f"{n}/2000" for n in range(200, 2001, 200)]
    assert "\r" not in written


def test_a_terminal_gets_a_bar_that_is_redrawn(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    count_to(50)
    written = capsys.readouterr().err
    assert written.count("\r") >= 50 and written.count("\n") == 1


def test_a_disabled_bar_writes_nothing(capsys):
    count_to(50, disable=True)
    assert capsys.readouterr().err == ""
