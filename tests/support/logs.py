"""Driver lines in, records out, through the parser that every command uses."""

from support import RIGS
from tracer.kfd.pairing import Pairers
from tracer.recording.parser import Parser

CAPTURES = RIGS / "kfd-vm" / "captures"
S = 10**9


def parse(*chunks, spans=False, page_size=4096):
    """The records, and the parser that made them."""
    parser, pairers = Parser("input", page_size=page_size), Pairers()
    batches = [batch for chunk in chunks for batch in parser.feed(chunk)] + list(parser.finish())
    if spans:
        batches = [paired for batch in batches for paired in pairers.feed(batch)]
    return [record for batch in batches for record in batch], parser


def decode(text, **options):
    """The records, which must be the same whether the bytes come whole or one at a time."""
    data = text if isinstance(text, bytes) else text.encode()
    records, _ = parse(data, **options)
    assert parse(*(data[i : i + 1] for i in range(len(data))), **options)[0] == records
    return records
