"""A program that runs tools in a temporary folder, and leaves neither behind.

It stops when its standard input ends. The system closes that pipe however the process that started
it ends, so that process needs no signal handler. `jobs.run` writes the request into the file that
is the standard output, and the reply replaces it. For a quick start this imports little, and
nothing of lorawave.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading

Reply = tuple[int, int, bytes, dict[str, bytes]]
"""How many commands succeeded, the last one's exit status and log, and the files."""

_stopped = threading.Event()
_tools: list[subprocess.Popen[bytes]] = []


def _stop(*_: object) -> None:
    _stopped.set()
    for tool in _tools:
        tool.kill()


def _watch() -> None:
    os.read(0, 1)
    _stop()


def _run(command: list[str], folder: str) -> tuple[int, bytes]:
    # IREE would hand the folder's path to a shell, unquoted.
    environment = os.environ | dict.fromkeys(("TMPDIR", "TMP"), os.curdir)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env=environment,
    ) as tool:
        _tools.append(tool)
        if _stopped.is_set():
            tool.kill()
        log = tool.communicate()[0]  # Until a linker, which shares the pipe, has ended too.
    return tool.returncode, log


def _work(
    parent: str, commands: list[list[str]], files: dict[str, bytes], wanted: tuple[str, ...]
) -> Reply:
    with tempfile.TemporaryDirectory(prefix="lorawave-", dir=parent) as folder:
        for name in list(files):
            with open(os.path.join(folder, name), "wb") as output:
                output.write(files.pop(name))
        passed, status, log = 0, 0, b""
        for command in commands:
            status, log = _run(command, folder)
            if status:
                break
            passed += 1
        found = {}
        for name in os.listdir(folder):
            if name.endswith(wanted):
                with open(os.path.join(folder, name), "rb") as file:
                    found[name] = file.read()
    return passed, status, log, found


def main() -> None:
    """Once stopped, it gives an empty reply. The exit status is that of the system's error."""
    signal.signal(signal.SIGTERM, _stop)
    threading.Thread(target=_watch, daemon=True).start()
    with open(1, "r+b") as file:
        file.seek(0)
        request = pickle.load(file)
        file.seek(0)
        file.truncate()
        reply = _work(*request)
        if not _stopped.is_set():
            pickle.dump(reply, file)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(error.errno)
