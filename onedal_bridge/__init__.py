"""The only package that imports daal4py. Importing it does not load daal4py."""

from onedal_bridge.availability import is_dispatching_to_onedal_enabled, limit_threads
from onedal_bridge.bootstrap import get_stream_offsets, replay_bootstrap
from onedal_bridge.trees import MAX_BINS, MAX_CLASSES, compute_impurity, grow_probe_tree, grow_trees

__all__ = [
    "MAX_BINS",
    "MAX_CLASSES",
    "compute_impurity",
    "get_stream_offsets",
    "grow_probe_tree",
    "grow_trees",
    "is_dispatching_to_onedal_enabled",
    "limit_threads",
    "replay_bootstrap",
]
