"""Work for a helper process, which has to import it."""

import os
import time


def pid(model):
    return os.getpid()


def fail(model, error):
    raise error


def hang(model):
    time.sleep(600)


def die(model):
    os._exit(1)


def wait_for(model, path):
    while not path.exists():
        time.sleep(0.01)
    return time.monotonic()
