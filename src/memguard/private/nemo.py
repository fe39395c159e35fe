"""What memguard needs of NeMo that NeMo does not declare. Importing this does not import NeMo."""


def is_broadcasting(loader: object) -> bool:
    """Whether it is a ``BroadcastingDataLoader`` that sends its batches to ranks which have no sampler."""
    return "_is_source" in getattr(loader, "__dict__", {})
