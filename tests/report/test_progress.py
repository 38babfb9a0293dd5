import io
import os
import termios

from harness.progress import ProgressDisplay

PHASES = ["whisper-tiny: native, 6 clips, 12 probes", "whisper-tiny: exporting"]


def run_phases(stream):
    display = ProgressDisplay(stream)
    for label in PHASES:
        for done in range(20):
            display(label, done, 19)
    display.close()


def test_a_log_gets_one_line_for_each_phase():
    log = io.StringIO()
    run_phases(log)
    assert log.getvalue().splitlines() == PHASES


def test_a_terminal_gets_a_bar_that_leaves_no_line_behind():
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 100))
    with os.fdopen(reader, "rb", buffering=0) as screen, os.fdopen(writer, "w") as terminal:
        run_phases(terminal)
        print("end", file=terminal, flush=True)
        shown = screen.readline().decode()
    assert all(f"{label}   0%|" in shown for label in PHASES)
    assert shown.endswith("end\r\n")
    assert "/19" not in shown
