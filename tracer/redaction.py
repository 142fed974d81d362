"""Keeps passwords, tokens and keys out of recordings and messages.

A recording holds the command that was launched, and people attach recordings to bug reports. A
secret is recognised by the name of its option or variable, by its place in a URL or an HTTP
header, or by a well-known prefix. One that is passed under an innocent name cannot be told apart.
"""

import re
from collections.abc import Iterable

HIDDEN = "***"

# The name ends in one of these words, so --api-key and HF_TOKEN match, and --max-tokens does not.
_SECRET_NAME = r"""
    [\w.-]{0,64}?
    (?: (?<![a-z]) (?:keys?|pass|pwd|auth|creds|cookie)
      | (?:api|access|secret|private|license)keys?
      | token | passw(?:or)?d | passphrase | secrets? | credentials? )
"""
# A quote that is never closed hides the rest of the text.
_VALUE = r"""(?: "[^"]*"? | '[^']*'? | [^\s"']+ )+"""
_FLAGS = re.VERBOSE | re.IGNORECASE
# Every secret has one of these near it. Most commands have none, and then start sooner, because
# the patterns below are never compiled.
_HINTS = ("key", "pass", "pwd", "auth", "cred", "cookie", "token", "secret", "hf_", "ghp_", "sk-")

_SECRET_OPTION = rf"-{_SECRET_NAME}"
_SECRET_ASSIGNMENT = rf"{_SECRET_NAME}="
# Each of these keeps its first group, and hides the rest of what it matches.
_SECRETS_IN_TEXT = (
    rf"(?<![\w.-]) ({_SECRET_NAME}=) {_VALUE}",
    rf"(?<![^\s\"']) (-{_SECRET_NAME} [ \t]+) (?!--) {_VALUE}",
    rf"""(["']{_SECRET_NAME}["'] \s*:\s* ["']) [^"']*""",
    r"""((?:authorization|api-key): \s* (?:(?:bearer|basic)\s+)?) [^\s"']+""",
    r"(?<![\w/.-]) (hf_|ghp_|sk-) (?:[a-z]+-){0,3} [a-z0-9]{20} [\w-]*",
)


def without_secrets(text: str) -> str:
    """Hide the user and password of any URL in `text`. They may themselves hold an @."""
    if "@" not in text:
        return text
    return re.sub(r"\S+", _hide_url_credentials, text)


def _hide_url_credentials(word: re.Match[str]) -> str:
    scheme, _, rest = word[0].partition("://")
    if "@" not in rest:
        return word[0]
    return f"{scheme}://{HIDDEN}{rest[rest.rindex('@') :]}"


def command_without_secrets(words: Iterable[str]) -> tuple[str, ...]:
    """Return a command's words with the value of every secret option or variable hidden.

    A word may itself be a command line, as the argument of `sh -c` is.
    """
    cleaned = []
    value_is_next = False
    for word in words:
        if value_is_next and not word.startswith("--"):
            cleaned.append(HIDDEN)
        else:
            cleaned.append(_word_without_secrets(word))
        value_is_next = _has_hint(word) and bool(re.fullmatch(_SECRET_OPTION, word, _FLAGS))
    return tuple(cleaned)


def _word_without_secrets(word: str) -> str:
    if not _has_hint(word):
        return without_secrets(word)
    assignment = re.match(_SECRET_ASSIGNMENT, word, _FLAGS)
    if assignment:
        # The whole word is one value, even if it holds spaces.
        return assignment[0] + HIDDEN
    for pattern in _SECRETS_IN_TEXT:
        word = re.sub(pattern, rf"\1{HIDDEN}", word, flags=_FLAGS)
    return without_secrets(word)


def _has_hint(word: str) -> bool:
    lowered = word.lower()
    return any(hint in lowered for hint in _HINTS)
