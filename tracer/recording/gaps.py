"""The old home of what is now in `tracer.records.loss` and `tracer.records.roles`."""

from tracer.records.batch import Batch
from tracer.records.loss import Ledger as Gaps
from tracer.records.roles import URGENT

in_pieces = Batch.pieces_within

__all__ = ["URGENT", "Gaps", "in_pieces"]
