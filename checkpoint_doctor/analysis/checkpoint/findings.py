"""The diagnosis of a checkpoint. Each module beside this one lists its own checks."""

from ...base.findings import Finding, by_importance
from ...base.results import Inspection
from ...base.text import counted, first_sentences, format_size, listing
from . import integrity, loading, optimizer_state
from .contents import Evidence, is_partitioned
from .underflow import half_precision_moments

CHECKS = [*integrity.CHECKS, *loading.CHECKS, *optimizer_state.CHECKS]
# The verdict leads with these, where they are warnings. Any other warning gives its own first sentence.
_HEADLINES = {
    "state-underflow": "Part of its optimizer state was rounded to zero.",
    "inconsistent-state": "It was saved in the middle of an optimizer step.",
    "orphan-state": "Part of its optimizer state belongs to no parameter.",
    "duplicate-state": "It has optimizer state more than once.",
    "dtype-mismatch": "Its optimizer state has another dtype than its weights.",
    "oversized-storage": "Part of its data belongs to no tensor.",
    "needs-unpickling": "A plain torch.load refuses it.",
    "saved-on-gpu": "It was saved from a GPU.",
}


def find_problems(evidence: Evidence) -> list[Finding]:
    return by_importance([item for check in CHECKS for item in check(evidence)])


def notes(evidence: Evidence, result: Inspection) -> list[str]:
    """What the figures leave out, and what was not checked."""
    index, found = evidence.index, []
    if result.forecast:
        found.append(
            "The allocator's layout can add to these figures, and cannot be known from a file. compare-resume "
            "measures it."
        )
    if is_partitioned(index):
        found.append(
            "Its optimizer state is in flat ZeRO partitions, which only DeepSpeed can load: resume with "
            "engine.load_checkpoint(). Under ZeRO stage 3 the weights are in them too. `ckpt-doctor convert` "
            "merges the folder's float32 weights into an ordinary file."
        )
    if result.verified is None and any(half_precision_moments(index)):
        found.append("Its second moments are float16, which may have rounded them to zero. --verify checks that.")
    return found


def verdict(result: Inspection) -> str:
    errors = {item.code for item in result.findings if item.severity == "error"}
    if errors == {"non-finite"}:
        return "This checkpoint holds NaN or Inf. Do not resume from it."
    if errors == {"invalid-json"}:
        return "A JSON file of this checkpoint does not parse. Correct it before you resume."
    if errors:
        whole = [item.key for item in result.sections if item.whole and item.role in ("model", "ema", "optimizer")]
        survivors = f" Still whole: {listing(whole, 3)}." if any(whole) and "non-finite" not in errors else ""
        return f"This checkpoint is damaged. Do not resume from it.{survivors}"
    warnings = {item.code: item for item in result.findings if item.severity == "warning"}
    sentences = [headline for code, headline in _HEADLINES.items() if code in warnings]
    sentences += [f"{first_sentences(item.message)}." for code, item in warnings.items() if code not in _HEADLINES]
    if not warnings:
        sentences.append("No problem found." if result.verified else "No problem found in its index.")
    if result.tensor_count:
        sentences.append(f"It holds {format_size(result.storage_bytes)} in {counted(result.tensor_count, 'tensor')}.")
    else:
        sentences.append("It holds no tensors, so there are no weights to resume from.")
    if result.tensor_count and not warnings and not result.verified:
        sentences.append("--verify also reads the data, for NaN and wrong checksums.")
    if result.forecast and "saved-on-gpu" in warnings:
        extra = format_size(result.forecast[0].extra_allocated_bytes)
        sentences.append(
            f"Forecast: a plain torch.load whose dict stays alive costs {extra} more GPU memory than a fresh start."
        )
    return " ".join(sentences)
