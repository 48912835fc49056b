"""usage: terminal.py LLMBENCH   Watches an overload in tmux, disturbs the terminal, and presses Ctrl-C."""

import re
import subprocess
import sys
import tempfile
import time

SWEEP = (
    f"{sys.argv[1]} sweep --model builtin:simulated --engine '--slots 2' --rate 1/s,20/s --requests 200 --duration 15s "
    "--input-tokens 60 --output-tokens 40 --slo 'ttft.p90<500ms'"
)
PANEL = re.compile(r"in flight$|\[[=> ]{32}\]|Figures are of the last", re.MULTILINE)


def tmux(*arguments: str) -> str:
    command = ["tmux", "-u", "-f", "/dev/null", "-S", f"{scratch}/socket", *arguments]
    return subprocess.check_output(command, text=True)


def screen_with(pattern: str) -> str:
    """All that the terminal holds, scrolled off or not, once it shows `pattern`."""
    give_up = time.monotonic() + 120
    while not re.search(pattern, screen := tmux("capture-pane", "-p", "-S", "-"), re.DOTALL):
        assert time.monotonic() < give_up, f"no {pattern} in\n{screen}"
        time.sleep(0.2)
    return screen


with tempfile.TemporaryDirectory() as scratch:
    # So few rows that the panel has to scroll the screen.
    tmux("new-session", "-d", "-x", "80", "-y", "16", "-c", scratch, "env -u CI PS1='$ ' sh")
    try:
        tmux("send-keys", f"{SWEEP}; echo exit $?", "Enter")
        screen = screen_with(r"/\d+ ok.*\(2 of 2\).*TTFT +p50 [2-9]\.\d\d s")
        print(screen)
        for part in ["without a first token", "2 running", "MISSED ttft.p90<500ms", "left", "█"]:
            assert part in screen, part
        assert screen.count("Figures are of the last") == 1

        tmux("send-keys", "Enter")
        tmux("resize-window", "-x", "50")
        time.sleep(1.2)
        tmux("resize-window", "-x", "80")
        time.sleep(1.2)
        tmux("send-keys", "C-c")
        screen = screen_with(r"exit 130\n")
        assert "Saved in" in screen and not PANEL.search(screen), screen
        assert tmux("display-message", "-p", "#{cursor_flag}#{alternate_on}#{wrap_flag}") == "101\n"
    finally:
        tmux("kill-server")
print("the live view showed the overload, and left nothing behind")
