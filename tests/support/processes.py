"""Runs a module as a program, where a test needs other devices than this process has."""

import os
import pathlib
import socket
import subprocess
import sys


def on_eight_devices(module, *arguments):
    """What it printed, with eight CPU devices."""
    return _run([[module, *arguments]], devices=8)[0]


def in_two_processes(module, *arguments):
    """What each printed. They have two CPU devices each, and get ADDRESS and INDEX first."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return _run([[module, address, str(index), *arguments] for index in range(2)], devices=2)


def _run(commands, devices):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=pathlib.Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    try:
        printed = [process.communicate(timeout=280)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(printed)
    return printed
