"""How many spoken matches a filter leaves audible: `python -m benchmarks.speech`. It needs espeak-ng.

Each recording has a sentence, a secret and another sentence, spoken apart and then joined, so the secret's place is
known. It remains if over a tenth of its sound is left. An argument gives the number of recordings for each row.
"""

import random
import subprocess
import sys
import time
import wave
from io import BytesIO

import numpy

from partseal.content.documents.inspection import Scope
from partseal.content.rules import ContentRules, FilterRule
from partseal.model.part import Part

RATE = 22_050
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb-x-rp+m3")
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = ("diabetes", "bankruptcy", "pregnant", "project falcon")


def spoken(text, voice="en-us", speed=150):
    said = subprocess.run(
        ["espeak-ng", "-v", voice, "-s", str(speed), "--stdout", text], capture_output=True, check=True
    )
    return samples_of(said.stdout)


def samples_of(recording):
    with wave.open(BytesIO(recording)) as file:
        return numpy.frombuffer(file.readframes(1 << 26), "int16")


def as_wav(*channels):
    with wave.open(out := BytesIO(), "wb") as file:
        file.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        file.writeframes(numpy.stack(channels, axis=1).tobytes())
    return out.getvalue()


def loudness(samples):
    return float(numpy.square(samples, dtype=float).sum())


def _said(digits, *groups):
    words = iter(DIGITS[int(each)] for each in digits)
    return ", ".join(" ".join(next(words) for _ in range(count)) for count in groups)


def _ssn(dice):
    return _said(f"{dice.randint(100, 665)}{dice.randint(10, 99)}{dice.randint(1000, 9999)}", 3, 2, 4)


def _card(dice):
    digits = f"4{dice.randrange(10**14):014}"
    total = sum(sum(divmod(int(each) * (2 - at % 2), 10)) for at, each in enumerate(digits))
    return _said(f"{digits}{-total % 10}", 4, 4, 4, 4)


def _phone(dice):
    return _said(f"{dice.randint(201, 989)}555{dice.randint(100, 199):04}", 3, 3, 4)


def _email(dice):
    return f"{dice.choice(('sales', 'office', 'support', 'billing'))} at example dot {dice.choice(('com', 'org'))}"


def main(count=2):
    rule = FilterRule(words=WORDS, detectors=("us-ssn", "credit-card", "phone", "email"))
    rules, dice = ContentRules({"voice": rule}, scopes={"voice": Scope(("audio/*",))}), random.Random(3)
    rules.filter(Part("raw", as_wav(spoken("Hello.")), "audio/wav"), ("voice",))
    print("| spoken | recordings | remain | blocked | of the other speech, silenced |\n" + "| --- " * 5 + "|")
    took = length = 0
    for name, before, secret in (
        ("a Social Security number", "My social security number is", _ssn),
        ("the same, unannounced", "Please write this down.", _ssn),
        ("a card number", "I would like to pay with", _card),
        ("a phone number", "You can reach me on", _phone),
        ("an e-mail address", "You can write to", _email),
        ("a listed word", "The letter from last week says", lambda dice: dice.choice(WORDS)),
    ):
        remain = blocked = 0
        lost = []
        for index in range(int(count)):
            voice, speed = VOICES[index % len(VOICES)], dice.randint(140, 175)
            pieces = [spoken(each, voice, speed) for each in (before, secret(dice), "Thank you for your help today.")]
            pieces = [numpy.trim_zeros(each) for each in pieces]
            gap = numpy.zeros(RATE // 8, "int16")
            sound = numpy.concatenate([pieces[0], gap, pieces[1], gap, pieces[2]])
            place = slice(len(pieces[0]), len(sound) - len(pieces[2]))
            start = time.monotonic()
            filtered = rules.filter(Part("raw", as_wav(sound), "audio/wav"), ("voice",))
            took, length = took + time.monotonic() - start, length + len(sound) / RATE
            after = samples_of(filtered.part.content)
            blocked += filtered.blocked
            remain += not filtered.blocked and loudness(after[place]) > loudness(sound[place]) / 10
            lost.append(1 - (loudness(after) - loudness(after[place])) / (loudness(sound) - loudness(sound[place])))
        print(f"| {name} | {count} | {remain} | {blocked} | {numpy.mean(lost):.0%} |", flush=True)
    print(f"\n{took / length:.2f} seconds for each second of sound")


if __name__ == "__main__":
    main(*sys.argv[1:])
