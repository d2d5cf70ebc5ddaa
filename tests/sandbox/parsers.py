"""Functions for the sandbox to run. They are imported there, so this module must not import pytest."""

import os
import re
import time

from partseal.model.errors import Denied

SEEN = []


def echo(*arguments):
    return arguments


def remember(value):
    SEEN.append(value)
    return SEEN


def environment():
    return dict(os.environ)


def misbehave(how):
    match how:
        case "sleep":
            time.sleep(600)
        case "hoard":
            return len(bytearray(2 << 30))
        case "crash":
            os.abort()
        case "raise":
            raise ValueError("536-90-4399")
        case "refuse":
            raise Denied("parser.no", "it is encrypted")
        case "tag":
            return re.compile("a+")
    return None
