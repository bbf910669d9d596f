"""Prints each kind of comparison as a table of its prompts, with a summary below."""

from collections.abc import Iterable, Sequence

from loradock.client import (
    AdapterVersion,
    Comparison,
    Difference,
    LabelComparison,
    RewardComparison,
    ScoreComparison,
    TokenComparison,
    TokenDifference,
    VectorComparison,
)
from loradock_cli.prompt_files import prompt_text
from loradock_cli.terminal import console, counted, label_list, say, text

_PIPE_WIDTH = 120
_MAX_LISTED = 10  # tokens in a cell, or labels in a remark


def print_comparison(comparison: Comparison | ScoreComparison) -> None:
    match comparison:
        case Comparison():
            _print_answers(comparison)
        case LabelComparison():
            _print_labels(comparison)
        case TokenComparison():
            _print_tokens(comparison)
        case RewardComparison():
            _print_rewards(comparison)
        case VectorComparison():
            _print_vectors(comparison)


def _print_answers(comparison: Comparison) -> None:
    rows = ((one.first.text, one.second.text, _verdict(one)) for one in comparison.differences)
    _print_sides(comparison, rows, prompt_ratio=2, side_ratio=3)
    summary = f"{comparison.identical} of {counted(len(comparison.differences), 'answer')} identical"
    summary += f"; on average {comparison.similarity:.0%} of the words shared"
    if comparison.logprob_gap is not None:
        summary += f", and a log-probability gap of {comparison.logprob_gap:.3f} a token"
    say(f"{summary}.", bold=True)


def _verdict(difference: Difference) -> str:
    lines = ["identical"]
    if not difference.identical:
        lines = [f"from token {difference.shared_tokens + 1}", f"{difference.similarity:.0%} of words shared"]
    if difference.logprob_gap is not None:
        lines.append(f"gap {difference.logprob_gap:.3f}")
    return "\n".join(lines)


def _print_labels(comparison: LabelComparison) -> None:
    rows = []
    for one in comparison.differences:
        gap = "" if one.probability_gap is None else f", gap {one.probability_gap:.3f}"
        rows.append((label_list(one.first), label_list(one.second), ("same" if one.identical else "differs") + gap))
    _print_sides(comparison, rows)
    summary = f"{comparison.identical:,} of {counted(len(rows), 'prompt')} labelled alike ({comparison.agreement:.1%})"
    if comparison.probability_gap is not None:
        summary += f"; on average a probability gap of {comparison.probability_gap:.3f}"
    say(f"{summary}.", bold=True)
    _say_unshared(comparison.unshared_labels)


def _print_tokens(comparison: TokenComparison) -> None:
    _print_sides(comparison, map(_token_cells, comparison.differences), prompt_ratio=3)
    summary = f"{comparison.identical:,} of {counted(len(comparison.differences), 'prompt')} labelled alike"
    if comparison.agreement is not None:
        summary += f"; {comparison.agreement:.1%} of {counted(comparison.compared_tokens, 'token')} agree"
    if left_out := sum(one.agreement is None for one in comparison.differences):
        summary += f"; {left_out:,} not compared, because the two versions' tokens differ"
    say(f"{summary}.", bold=True)
    _say_unshared(comparison.unshared_labels)


def _token_cells(difference: TokenDifference) -> tuple[str, str, str]:
    """Lists the first tokens on which the two disagree, with each version's labels."""
    if difference.agreement is None:
        return "", "", "different tokens"
    tokens = zip(difference.token_texts, difference.first, difference.second, strict=True)
    changed = [(token, one, other) for token, one, other in tokens if one != other]
    more = "\n…" * (len(changed) > _MAX_LISTED)
    first = "\n".join(f"{token!r} {label_list(labels)}" for token, labels, _ in changed[:_MAX_LISTED])
    second = "\n".join(f"{token!r} {label_list(labels)}" for token, _, labels in changed[:_MAX_LISTED])
    return first + more, second + more, f"{len(changed):,} of {counted(len(difference.first), 'token')}"


def _say_unshared(labels: Sequence[str]) -> None:
    if labels:
        listed = label_list(labels[:_MAX_LISTED]) + ", …" * (len(labels) > _MAX_LISTED)
        say(f"Labels are matched by name, and only one of the two versions has these: {listed}.")


def _print_rewards(comparison: RewardComparison) -> None:
    rows = ((f"{one.first:.4f}", f"{one.second:.4f}", f"{one.shift:+.4f}") for one in comparison.differences)
    _print_sides(comparison, rows)
    summary = f"On average the score shifts by {comparison.shift:+.4f}, or {comparison.absolute_shift:.4f} in size"
    if comparison.rank_correlation is not None:
        summary += f"; the rank correlation is {comparison.rank_correlation:.3f}"
    say(f"{summary}.", bold=True)


def _print_vectors(comparison: VectorComparison) -> None:
    first, second = _title(comparison.first), _title(comparison.second)
    one_width, other_width = comparison.widths
    if one_width != other_width:
        return say(
            f"There is no cosine: {first} has {one_width:,} dimensions, and {second} {other_width:,}.", bold=True
        )
    rows = (
        (prompt_text(one.prompt), "undefined" if one.cosine is None else f"{one.cosine:.4f}")
        for one in comparison.differences
    )
    _print_grid([("Prompt", 2), (f"Cosine of {first} and {second}", 1)], rows)
    if comparison.cosine is not None:
        say(
            f"The cosine is {comparison.cosine:.4f} on average, and {comparison.lowest_cosine:.4f} at least.", bold=True
        )


def _print_sides(
    comparison: Comparison | ScoreComparison, rows: Iterable[Sequence[str]], prompt_ratio: int = 5, side_ratio: int = 2
) -> None:
    """Prints each prompt beside its row, which holds the two versions' results and their difference."""
    sides = [(_title(version), side_ratio) for version in (comparison.first, comparison.second)]
    prompts = (prompt_text(one.prompt) for one in comparison.differences)
    _print_grid(
        [("Prompt", prompt_ratio), *sides, ("Difference", 2)],
        ((prompt, *row) for prompt, row in zip(prompts, rows, strict=True)),
    )


def _print_grid(columns: Sequence[tuple[str, int]], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table as wide as the screen. Each column has a title and its part of the width."""
    from rich.table import Table

    screen = console()
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    grid = Table(show_lines=True, expand=True, header_style="bold")
    for title, ratio in columns:
        grid.add_column(text(title), ratio=ratio, overflow="fold")
    for row in rows:
        grid.add_row(*map(text, row))
    screen.print(grid)


def _title(version: AdapterVersion | None) -> str:
    return f"{version.name}@{version.version}" if version else "base model"
