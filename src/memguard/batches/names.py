"""What the name of a field says about it."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

#: The keys, indices and attribute names that lead from a batch to one of its fields.
Path = tuple[Any, ...]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SYNONYMS = {"length": "len", "feature": "feat", "padding": "pad", "padded": "pad", "attn": "attention", "n": "num"}
_ABOUT_PADDING = frozenset({"len", "num", "mask", "attention", "pad", "key"})
_COUNTED = frozenset({"frame", "sample", "token"})
_AUDIO = frozenset({"audio", "wav", "wave", "waveform", "sig", "signal", "speech", "source", "value", "sample"})
_FEATURES = frozenset({"feat", "fbank", "mel", "mfcc", "spec", "spectrogram"})
_TARGETS = frozenset({"label", "target", "tgt", "y"})
_CLASSES = frozenset({"label", "class", "target", "speaker", "spk", "lang", "language", "id", "idx", "index", "start"})
_OWNERS = frozenset({"id", "utt", "utterance", "cut", "sample", "example", "audio", "recording", "segment"})


@dataclass(frozen=True)
class Name:
    """The words of a field's path, in lower case and in the singular."""

    words: frozenset[str]
    #: The words that say which data is meant: ``audio`` for ``audio``, ``audio_lens`` and ``audio_mask`` alike.
    stem: frozenset[str]
    is_length: bool
    is_mask: bool
    #: Masks, positions and token types lie along another field and have no length of their own.
    is_companion: bool
    is_audio: bool
    is_input: bool
    is_target: bool
    is_class: bool
    is_text: bool
    is_id: bool


@lru_cache(maxsize=4096)
def name_of(path: Path) -> Name:
    parts = [_words(key) for key in path if isinstance(key, str)]
    words, own = frozenset().union(*parts), parts[-1] if parts else frozenset()
    is_length = "len" in own or ("num" in own and bool(own & _COUNTED))
    return Name(
        words=words,
        stem=words - _ABOUT_PADDING,
        is_length=is_length,
        is_mask="mask" in own,
        is_companion=bool(own & {"mask", "position"}) or own >= {"token", "type"},
        is_audio=bool(own & _AUDIO),
        is_input=bool(own & (_AUDIO | _FEATURES | {"input", "src", "x"})) and "decoder" not in own,
        is_target=bool(own & _TARGETS),
        is_class=bool(own & _CLASSES) and not is_length and "size" not in own and isinstance(path[-1], str),
        is_text=bool(own & {"text", "transcript", "transcription", "sentence", "wrd"}),
        is_id=bool(own & {"id", "uttid", "uid", "key", "utt"}) and own <= _OWNERS | {"uttid", "uid", "key"},
    )


def _words(key: str) -> frozenset[str]:
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(key)):
        singular = word[:-1] if len(word) > 1 and word.endswith("s") and not word.endswith("ss") else word
        if joined := re.fullmatch(r"(.|seq|feat|wav)(len)|(n)(token|sentence|frame|sample)", singular):
            words += filter(None, joined.groups())
        else:
            words.append(singular)
    return frozenset(_SYNONYMS.get(word, word) for word in words)


def format_path(path: Path) -> str:
    """``path`` for a message."""
    return "batch" + "".join(f"[{key!r}]" for key in path)
