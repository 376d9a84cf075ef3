"""Guest agent: reads commands from the host as JSON lines, and responds when each one exits.

The agent exits when the host closes the virtio serial port, which shuts down the guest.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

running_processes = set()
response_lock = threading.Lock()


def send_response(port_fd, message):
    data = json.dumps(message).encode() + b"\n"
    with response_lock:
        while data:
            data = data[os.write(port_fd, data) :]


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def read_output(file):
    with file:
        file.seek(0)
        return file.read().decode(errors="replace")


def start_command(request):
    # Files, not pipes: a background process that inherits a pipe would delay the response.
    output_files = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
    process = subprocess.Popen(
        request["argv"],
        cwd=request["cwd"],
        env=request["env"],
        stdin=subprocess.DEVNULL,
        stdout=output_files[0],
        stderr=output_files[1],
        start_new_session=True,
    )
    running_processes.add(process)
    return process, output_files


def wait_for_command(port_fd, request, process, output_files):
    deadline = time.monotonic() + request["timeout"]
    timer = threading.Timer(request["timeout"], kill_process_group, [process])
    timer.start()
    status = process.wait()
    timed_out = status == -signal.SIGKILL and time.monotonic() >= deadline
    timer.cancel()
    stdout, stderr = map(read_output, output_files)
    response = {"status": status, "timed_out": timed_out, "stdout": stdout, "stderr": stderr}
    send_response(port_fd, {"id": request["id"], **response})


def main():
    port_fd = os.open(sys.argv[1], os.O_RDWR)
    for line in os.fdopen(port_fd, "rb"):
        request = json.loads(line)
        while request["kill_others"] and running_processes:
            kill_process_group(running_processes.pop())
        threading.Thread(
            target=wait_for_command, args=(port_fd, request, *start_command(request))
        ).start()
    os._exit(0)


main()
