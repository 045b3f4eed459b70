"""A FastAPI server whose slowest requests are much slower than the rest, with a client to load it.

python slow_server.py serve [--fixed] [--loop asyncio|uvloop]
python slow_server.py load --seconds 10
"""

import argparse
import asyncio
import http.client
import itertools
import threading
import time

import uvicorn
from fastapi import FastAPI

app = FastAPI()
vocabulary = {}
is_fixed = False


def load_vocabulary():
    return {f"token{number}": number for number in range(400_000)}


def tokenize(text, number):
    global vocabulary
    if not vocabulary or number % 100 == 99 and not is_fixed:
        vocabulary = load_vocabulary()
    return [vocabulary.get(word, 0) for word in text.split()]


def score(tokens):
    return sum(token * weight for token in tokens for weight in range(20_000))


@app.get("/predict/{number}")
def predict(number: int):
    return score(tokenize("token1 token2 token3", number))


@app.get("/features")
async def features():
    await asyncio.sleep(0.01)
    return [1, 2, 3]


def client(port, numbers, end):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while time.monotonic() < end:
        for path in "/features", f"/predict/{next(numbers)}":
            connection.request("GET", path)
            connection.getresponse().read()
        time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["serve", "load"])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--loop", default="auto")
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    if options.what == "serve":
        is_fixed = options.fixed
        tokenize("", 0)
        uvicorn.run(app, port=options.port, loop=options.loop, log_level="warning")
    else:
        arguments = options.port, itertools.count(), time.monotonic() + options.seconds
        for _ in range(2):
            threading.Thread(target=client, args=arguments).start()
