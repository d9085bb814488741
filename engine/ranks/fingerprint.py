"""What a replica's bits depend on that only its own machines can tell."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from engine.checkpoint.files import ModelFiles, fetch_weights
from engine.plan import Plan
from engine.protocol import ReplicaFingerprint
from engine.ranks.rank import Rank


def replica_fingerprint(plan: Plan, rank: Rank) -> ReplicaFingerprint:
    """Every rank must call this. One rank on each machine reads the weights."""
    peers = rank.peers
    reads = peers.exchange(peers.host).index(peers.host) == peers.rank
    arithmetic = f"{rank.kernels.arithmetic} with torch {torch.__version__}"
    digests, arithmetics = zip(*peers.exchange((_weights_digest(plan) if reads else "", arithmetic)), strict=True)
    return ReplicaFingerprint(frozenset(filter(None, digests)), arithmetics)


def _weights_digest(plan: Plan) -> str:
    """Empty where the plan already fixes the weights, as a hub's commit does."""
    spec, config = plan.target, plan.config
    if config.load_format == "dummy" or not ModelFiles(spec.source, spec.revision, config.download_dir).is_folder:
        return ""
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(_file_digest, fetch_weights(spec, config.download_dir)))).hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
