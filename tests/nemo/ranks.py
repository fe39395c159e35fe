"""Ranks that are forked with NeMo already imported, which takes longer than any test here."""

from tests import ranks
from tests.nemo import tiny

ranks._context.set_forkserver_preload(["tests.ranks", "torch._dynamo", tiny.__name__, "nemo.collections.speechlm2"])

ddp, run_ranks = ranks.ddp, ranks.run_ranks
