"""Gives each rank its own part of a checkpoint, before any section is matched to an object."""

from ..live.ranks import RankGroup
from ..live.targets import Target, buffer_names, parameter_names
from .job import Job
from .ranks.agreement import check_ranks_agree
from .ranks.fsdp1 import refuse_one_ranks_shards, use_flat_shards
from .ranks.own_state import use_saved_rank_state
from .ranks.torch_folders import drop_other_stages, regroup_flat_optimizers, use_own_copies
from .ranks.zero import use_local_optimizers


def use_own_ranks_state(job: Job, targets: list[Target], ranks: RankGroup) -> None:
    """Rewrites the job's index, and replaces a wrapper among the targets by the object that holds its state."""
    job.parameter_names, job.buffer_names = parameter_names(targets), buffer_names(targets)
    check_ranks_agree(job, targets, ranks)
    use_saved_rank_state(job, targets, ranks)
    use_own_copies(job, targets, ranks)
    refuse_one_ranks_shards(job, targets, ranks)
    use_flat_shards(job, targets)
    # The ranks meet in here. So one that has failed by now is not waited for in FSDP1's collective state_dict().
    elsewhere = drop_other_stages(job, targets, ranks)
    regroup_flat_optimizers(job, targets, elsewhere)
    use_local_optimizers(job, targets)
