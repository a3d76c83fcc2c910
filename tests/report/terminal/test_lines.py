from nnxprof.report.terminal.lines import Text, plain, styled


def test_a_style_is_the_labels_or_else_the_whole_lines(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    lines = [Text("[red]head", "bold"), Text(), Text("slow", "yellow", "Warning: ")]

    assert plain(lines) == "[red]head\n\nWarning: slow"
    assert styled(lines) == "\x1b[1m[red]head\x1b[0m\n\n\x1b[33mWarning: \x1b[0mslow"
