"""Runs a cell on several ranks, through torch's own launcher."""

from thunder_magic.launch.job import RankFailed, is_rank, run_cell

__all__ = ["RankFailed", "is_rank", "run_cell"]
