"""Launches on the CUDA stand-in. Each kernel is named after the line that launches it."""

import ctypes
import os
import sys
import threading

cuda = ctypes.CDLL(os.environ["STANDIN_DRIVER"])
ctypes.CDLL(os.environ["STANDIN_CUPTI"])


def launch():
    caller = sys._getframe(1)
    code = caller.f_code
    name = f"{code.co_name} ({os.path.basename(code.co_filename)}:{caller.f_lineno})"
    cuda.standin_kernel(name.encode(), 7, 1000 + len(name), 1, 1)


def forward():
    launch()
    launch()


def backward():
    launch()


def through_c(_):
    launch()


def batches():
    while True:
        yield launch()


def worker():
    for _ in range(100):
        backward()


def generate(number):
    """Each function dies before the next is made, which then tends to take its address."""
    scope = {"launch": launch}
    exec(compile("def generated():\n    launch()", f"<made>.{number}", "exec"), scope)
    scope.pop("generated")()


def run_modules(number):
    """These differ only in the middle of their file's name, or in their line."""
    exec(compile("launch()", f"some_{number % 10}_benchmark.py", "exec"))
    exec("\n" * (number % 7) + "launch()")


def main():
    forward()
    thread = threading.Thread(target=worker)
    thread.start()
    loader = batches()
    for number in range(50):
        forward()
        next(loader)
        list(map(through_c, [0]))
        generate(number)
        run_modules(number)
    thread.join()
    cuda.standin_synchronize()


main()
