"""Makes a checkpoint look as if the first release had written it."""

import json

import safetensors.numpy


def as_first_release(checkpoint, **changes):
    """Remove the keys that later releases added to `extra`, and apply the `changes` to it."""
    with safetensors.safe_open(checkpoint, "np") as file:
        metadata = file.metadata()
    extra = json.loads(metadata["cudnnwrap.extra"]) | changes
    del extra["checksum_is_whole"]
    for name in ("depth", "splits") if "options" in extra else ():
        del extra["options"][name]
    metadata["cudnnwrap.extra"] = json.dumps(extra)
    safetensors.numpy.save_file(safetensors.numpy.load_file(checkpoint), checkpoint, metadata)
