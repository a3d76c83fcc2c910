"""Makes a recording fit to commit: small, and with nothing in it about the machine."""

import gzip
import re

from nnxprof.processing.xplane.schema import XSpace

# For `jax_hlo_source_file_canonicalization_regex`. A library's file keeps its path from
# "site-packages" on, and any other only its name.
FOLDERS = r"^.*/(?=site-packages/)|^/.*/"

_MACHINE_PATH = re.compile(rb"/(home|root|opt|tmp|usr|work|Users)/[\w.-]+/")


def fit_to_commit(xplane):
    """The gzipped trace, without the host's name and the programs that did not run."""
    return gzip.compress(scrubbed(xplane), mtime=0)


def scrubbed(xplane, host="host"):
    space = XSpace.FromString(xplane)
    space.hostnames[:] = [host]
    events = [plane for plane in space.planes if plane.name != "/host:metadata"]
    ran = {number for plane in events for number in _program_ids(plane)}
    for plane in space.planes:
        if plane.name == "/host:metadata":
            entries = [x for x in plane.event_metadata if _id_in(x.value.name) in ran]
            del plane.event_metadata[:]
            plane.event_metadata.extend(entries)
    return check_for_paths(space.SerializeToString())


def check_for_paths(data):
    if path := _MACHINE_PATH.search(data):
        raise ValueError(f"The data holds a path of this machine: {path[0].decode()}")
    return data


def _id_in(program_name):
    return int(program_name.rpartition("(")[2].rstrip(")")) % 2**64


def _program_ids(plane):
    keys = {entry.key for entry in plane.stat_metadata if entry.value.name == "program_id"}
    holders = [x.value for x in plane.event_metadata] + [e for x in plane.lines for e in x.events]
    return {
        (stat.int64_value or stat.uint64_value) % 2**64
        for holder in holders
        for stat in holder.stats
        if stat.metadata_id in keys
    }
