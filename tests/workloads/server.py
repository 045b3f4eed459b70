"""server.py spawn|fork WORKERS REQUESTS: shaped like an LLM server.

Each worker serves every request in three steps of several launches each, on a thread that starts
late, and idles between requests.
"""

import multiprocessing
import os
import sys
import threading
import time

from iterations import await_cue

STEPS_PER_REQUEST = 3
LAUNCHES_PER_STEP = 4


def launch_graph():
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass


class Engine:
    def step(self):
        launches = 0
        while launches < LAUNCHES_PER_STEP:
            launch_graph()
            launches += 1

    def tokens(self):
        for _ in range(STEPS_PER_REQUEST):
            before = time.monotonic_ns()
            self.step()
            yield f"call {os.getpid()} {before} {time.monotonic_ns()}\n"

    def serve(self, requests):
        while requests.recv():
            os.write(1, "".join(self.tokens()).encode())


def work(requests):
    requests.send("up")
    requests.recv()
    thread = threading.Thread(target=Engine().serve, args=[requests])
    thread.start()
    thread.join()


def main():
    context = multiprocessing.get_context(sys.argv[1])
    if sys.argv[1] == "fork":
        await_cue()
    pipes = [context.Pipe() for _ in range(int(sys.argv[2]))]
    for ours, theirs in pipes:
        context.Process(target=work, args=[theirs]).start()
        ours.recv()
    if sys.argv[1] == "spawn":
        await_cue()
    for message in ["start"] + ["request"] * int(sys.argv[3]) + [None]:
        for ours, _ in pipes:
            ours.send(message)
        time.sleep(0.03)


if __name__ == "__main__":
    main()
