"""``memory_limit``: a size, or the name of a GPU."""

import re

from memguard.units import GIB, KIB, parse_bytes

#: What CUDA reports for each GPU, which is a little under the figure in its name.
GPUS = {
    "v100-16gb": int(15.77 * GIB),
    "v100-32gb": int(31.75 * GIB),
    "h100-80gb": int(79.1 * GIB),
}


def parse_limit(value: object) -> int:
    if isinstance(value, str):
        name = re.sub(r"[\s_-]+", "", value.lower()).replace("gib", "gb")
        for gpu, size_bytes in GPUS.items():
            if gpu.replace("-", "") == name:
                return size_bytes
    size = parse_bytes(value)
    if size is not None and size >= 4 * KIB:
        return size
    guess = f' That is {size} bytes: did you mean "{size}GiB"?' if size else ""
    raise ValueError(
        f'memory_limit={value!r} is not accepted.{guess} Give a size such as "24GiB", or one of: {", ".join(GPUS)}.'
    )
