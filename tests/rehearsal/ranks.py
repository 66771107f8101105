"""Tensor parallelism in one process."""

import types

import torch


class Waiting(Exception):
    """A rank has reached a collective whose result is not known yet."""


class Group:
    """A process group in one process. Ranks take turns, and replay the collectives that are complete."""

    is_first_rank = is_last_rank = True
    cpu_group = device_communicator = None
    device = torch.device("cpu")

    def __init__(self, size=1, rank=0, results=()):
        self.world_size, self.rank_in_group, self.rank, self.ranks = size, rank, rank, list(range(size))
        self.results = iter(results)
        self.device_group = types.SimpleNamespace(size=lambda: size, rank=lambda: rank)

    def exchange(self, tensor, combine):
        if self.world_size == 1:
            return tensor
        if (result := next(self.results, None)) is None:
            raise Waiting(tensor, combine)
        return result.clone()

    def all_reduce(self, tensor):
        return self.exchange(tensor, sum)

    def all_gather(self, tensor, dim=-1):
        return self.exchange(tensor, lambda parts: torch.cat(parts, dim))

    def gather(self, tensor, dst=0, dim=-1):
        return self.all_gather(tensor, dim)


def become_rank(size, rank, results=()):
    from vllm.distributed import parallel_state

    for name in ("_WORLD", "_TP", "_ETP", "_EP"):
        setattr(parallel_state, name, Group(size, rank, results))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, Group())
