"""The rows of the benchmark's Markdown table."""


def show(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def show_speedup(name: str, against: str, seconds: float, other_seconds: float, note: str = "") -> None:
    show(name, against, f"{other_seconds / seconds:.2f}x", f"{seconds:.3g} s against {other_seconds:.3g} s{note}")
