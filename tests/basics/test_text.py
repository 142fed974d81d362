import pytest

from tracer import text
from tracer.redaction import command_without_secrets

S = 10**9


@pytest.mark.parametrize(
    ("ns", "spelled"),
    [
        (None, "?"),
        (12_500_000, "12.5 ms"),
        (738 * S, "738 s"),
        (1852 * S, "30.9 min"),
        (3600 * S, "1 h"),
        (86_399 * S, "1 d"),
        (604_800 * S, "7 d"),
    ],
)
def test_durations_are_spelled_in_the_unit_that_suits_them(ns, spelled):
    assert text.format_duration(ns) == spelled
    if ns is not None:
        assert text.parse_duration(spelled) == pytest.approx(ns, rel=0.005)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90", 90),
        ("10sec", 10),
        ("1h30m", 5400),
        ("1 h 30 min", 5400),
        (" 2 Hours ", 7200),
        ("1week", 604_800),
        ("604,800 s", 604_800),
        ("1.5\N{NO-BREAK SPACE}s", 1.5),
        ("250\N{GREEK SMALL LETTER MU}s", 0.00025),
    ],
)
def test_durations_as_people_type_them(typed, seconds):
    assert text.parse_duration(typed) == round(seconds * S)


@pytest.mark.parametrize("typed", ["", " ", "s", "1h30", "30m1h", "1,5s", "0,500s", "-1s", "1e3"])
def test_an_ambiguous_duration_is_refused(typed):
    with pytest.raises(ValueError, match="is not a duration"):
        text.parse_duration(typed)


def test_shares():
    parts = [None, 0, 0.0001, 0.085, 0.5, 3]
    assert list(map(text.format_share, parts)) == ["?", "0%", "<0.1%", "8.5%", "50%", "100%"]
    assert text.format_share(1, 0) == "?"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("vllm|--api-key|s3|model", "vllm|--api-key|***|model"),
        ("app|--api_key=s3 x|--apiKey|s3", "app|--api_key=***|--apiKey|***"),
        ("env|HF_TOKEN=s3|PGPASSWORD=s3|app", "env|HF_TOKEN=***|PGPASSWORD=***|app"),
        ("sh|-c|app --token 's3 x' -n 2", "sh|-c|app --token *** -n 2"),
        ("sh|-c|cd x; MY_SECRET=s3 app", "sh|-c|cd x; MY_SECRET=*** app"),
        ('app|{"api_key": "s3", "n": 2}', 'app|{"api_key": "***", "n": 2}'),
        ("curl|-H|Authorization: Bearer s3", "curl|-H|Authorization: Bearer ***"),
        ("app|https://me:s3@hub/x|hub/y?token=s3", "app|https://***@hub/x|hub/y?token=***"),
        ("app|hf_" + "s3" * 17, "app|hf_***"),
        ("app|--use-auth-token|--fast", "app|--use-auth-token|--fast"),
        ("app|--max-tokens|9|--tokenizer|t|--monkey|m|--bypass|b", None),
    ],
)
def test_secrets_in_a_command_are_hidden(given, kept):
    assert "|".join(command_without_secrets(given.split("|"))) == (kept or given)
