"""What a recorded run shows about its evaluations."""

from collections.abc import Iterator

from ...base.findings import Finding, finding
from ...base.results import Rank
from ...base.text import MIB, capitalised, format_size
from ...recording.events import Step
from ...recording.memory_events import EvaluationBatches, UnusedGraphs
from ...recording.reader import Process
from ..processes import evaluation_reserved, highest, noticeable_bytes

# Times the training peak. Evaluation often has a larger batch, so that alone must go further to be a warning.
_NOTABLE, _FAR_BY_PILING_UP, _FAR_BY_ONE_BATCH = 1.1, 1.25, 2
_LEAST_COSTLY_BYTES = 32 * MIB


def _largest_graphs(process: Process) -> UnusedGraphs | None:
    graphs = max(process.all(UnusedGraphs), key=lambda graphs: graphs.graph_bytes, default=None)
    return graphs if graphs and graphs.graph_bytes >= noticeable_bytes(process) else None


def evaluation_keeps_graph(process: Process, rank: Rank) -> Iterator[Finding]:
    graphs = _largest_graphs(process)
    if graphs is None:
        return
    training, evaluation = rank.peak_allocated_bytes or 0, rank.evaluation_peak_bytes or 0
    what = "Evaluation" if graphs.in_eval_mode else "A loop of forward passes"
    sentences = [
        f"{what} at {graphs.location} runs with gradients on, and no backward pass follows: each batch builds an "
        f"autograd graph of {format_size(graphs.graph_bytes)} for nothing."
    ]
    if graphs.description:
        sentences.append(f"{capitalised(graphs.description)} keeps it alive during the next batch.")
    if graphs.in_eval_mode and evaluation > training > 0:
        sentences.append(f"Evaluation peaks at {format_size(evaluation)}, and training at {format_size(training)}.")
    sets_the_peak = graphs.in_eval_mode and evaluation > _NOTABLE * training and 10 * graphs.graph_bytes > MIB
    yield finding(
        "evaluation-keeps-graph",
        " ".join(sentences),
        "Wrap it in `with torch.no_grad():`. model.eval() does not turn gradients off.",
        graphs.graph_bytes,
        graphs.location,
        graphs.holder,
        harmless=not sets_the_peak and graphs.graph_bytes < max(MIB, training / 10),
    )


def evaluation_peak(process: Process, rank: Rank) -> Iterator[Finding]:
    training, evaluation = rank.peak_allocated_bytes, rank.evaluation_peak_bytes
    seen = process.all(EvaluationBatches)
    pile = max((batches for batches in seen if batches.holder), key=lambda batches: batches.bytes, default=None)
    if pile:
        # What has piled up may stay through the steps that follow, and is no part of training.
        first = min(batches.step for batches in seen if batches.holder)
        training = highest(step.peak_allocated_bytes for step in process.all(Step) if step.step <= first) or training
    if not training or not evaluation or evaluation < max(_NOTABLE * training, training + MIB):
        return
    excess = evaluation - training
    opening = (
        f"Evaluation peaks at {format_size(evaluation)}, {evaluation / training:.1f} times training's "
        f"{format_size(training)}"
    )
    graphs = _largest_graphs(process)
    if graphs and graphs.in_eval_mode and (pile is None or pile.holder == graphs.holder):
        return
    # The last search may have come halfway through, and joining the results doubles them.
    if pile and 8 * pile.bytes > excess:
        yield finding(
            "evaluation-peak",
            f"{opening}, because {pile.description} piles up {format_size(pile.bytes_a_batch)} a batch. It held "
            f"{format_size(pile.bytes)} after {pile.batches:,} batches.{_reserved(process, evaluation)}",
            _keep_less(process, pile),
            excess,
            pile.stored_at or pile.location,
            pile.holder,
            harmless=excess < _LEAST_COSTLY_BYTES or evaluation < _FAR_BY_PILING_UP * training,
        )
        return
    shapes = [batches.batch_shape for batches in seen if batches.batch_shape]
    larger = ""
    if shapes and rank.batch_size and (size := max(shape[0] for shape in shapes)) > rank.batch_size:
        larger = f" Its batch is {size:,}, and training's is {rank.batch_size:,}."
    yield finding(
        "evaluation-peak",
        f"{opening}.{larger}{_reserved(process, evaluation)}",
        "Evaluate in smaller batches, and reduce each batch's results before the next.",
        excess,
        seen[-1].location if seen else None,
        harmless=excess < _LEAST_COSTLY_BYTES or evaluation < _FAR_BY_ONE_BATCH * training,
    )


def _reserved(process: Process, allocated: int) -> str:
    """Results that are joined anew at each batch leave blocks that are too small for the next."""
    reserved = evaluation_reserved(process) or 0
    return f" The allocator had reserved {format_size(reserved)} by then." if reserved > 2 * allocated else ""


def _keep_less(process: Process, pile: EvaluationBatches) -> str:
    advice = "Reduce each batch's results to what the metric needs, or move them to the host."
    if "transformers" in process.setup.environment and (pile.holder or "").startswith(("all_", "preds_host")):
        return (
            f"{advice} With the Trainer, pass preprocess_logits_for_metrics to reduce the logits, or set "
            "eval_accumulation_steps to move them."
        )
    return advice


CHECKS = [evaluation_keeps_graph, evaluation_peak]
