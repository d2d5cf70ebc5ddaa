"""The folder that `partseal phi fetch` makes: a model that tags names and places, and lists of words."""

import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from partseal.model.errors import InputError, from_extra

VARIABLE = "PARTSEAL_PHI_MODEL"
FORMAT = 1
NETWORK, TOKENIZER, WORDS = "tagger.onnx", "vocab.txt", "words.json"
_MAX_PIECES = 512


class Lexicon(NamedTuple):
    """All in lower case."""

    common: frozenset[str]  # everyday words
    dictionary: frozenset[str]
    drugs: frozenset[str]
    given: frozenset[str]
    surnames: frozenset[str]
    towns: frozenset[str]
    regions: frozenset[str]  # states and countries, which identify nobody
    state_codes: frozenset[str]


class Model:
    def __init__(self, path: Path) -> None:
        with from_extra("the phi detector", "phi"):
            import onnxruntime
            from tokenizers import BertWordPieceTokenizer
        options = onnxruntime.SessionOptions()
        # The work stays on the caller's thread, where its budget counts it.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        try:
            stored = orjson.loads((path / WORDS).read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError
            self.lexicon = Lexicon(*(frozenset(stored[name]) for name in Lexicon._fields))
            self._labels: list[str] = stored["labels"]
            self._tokenizer = BertWordPieceTokenizer(str(path / TOKENIZER), lowercase=True)
            self._tokenizer.enable_truncation(_MAX_PIECES)
            self._session: Any = onnxruntime.InferenceSession(path / NETWORK, options, ["CPUExecutionProvider"])
        except Exception:  # These libraries raise bare Exceptions.
            cause = "is damaged, or of another release" if (path / WORDS).exists() else "is not"
            raise InputError(
                f"the phi detector's model {cause} in {path}: run `partseal phi fetch`, or set {VARIABLE} to its folder"
            ) from None

    def tag(self, pieces: list[str]) -> list[dict[str, float]]:
        """Return for each piece of a sentence the probabilities of PER, LOC, ORG, MISC and O."""
        encoded = self._tokenizer.encode(pieces, is_pretokenized=True)
        scores = self._session.run(None, {"ids": [encoded.ids]})[0][0].tolist()
        found = [dict.fromkeys(self._labels, 0.0) for _ in pieces]
        for at, piece in enumerate(encoded.word_ids):
            if piece is not None and piece != encoded.word_ids[at - 1]:
                for label, score in zip(self._labels, scores[at], strict=True):
                    found[piece][label] += score
        return found


def folder() -> Path:
    if named := os.environ.get(VARIABLE):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "partseal" / "phi"


@cache
def load() -> Model:
    """Raise InputError, with the command that fixes it, if the extra or the model is missing."""
    return Model(folder())
