"""What memguard needs of SpeechBrain that has no public name. Importing this does not import SpeechBrain."""

#: A ``PaddedBatch`` keeps lists of its keys under this prefix, and one of them may be as long as the batch.
BOOKKEEPING_PREFIX = "_PaddedBatch__"
#: Where a ``PaddedBatch`` keeps its number of rows. It has no setter, and its constructor collates.
BATCH_SIZE_ATTRIBUTE = f"{BOOKKEEPING_PREFIX}length"
