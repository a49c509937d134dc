"""Printing results as Markdown. `rows` maps a case's name to each contender's milliseconds."""

from statistics import geometric_mean


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles):
    """Starts a table whose first column names the rows, and whose others hold numbers."""
    print()
    print_row("", *titles)
    print_row("---", *["--:"] * len(titles))


def ratios(rows, label, peers):
    """For each row that has all of `peers`, the time of `label` over that of the fastest."""
    return {
        name: times[label] / min(times[peer] for peer in peers)
        for name, times in rows.items()
        if set(peers) <= set(times)
    }


def print_times(rows, compared):
    """Prints the times, each with its ratio in brackets, and the ratios' geometric means.

    `compared` maps the label of each of our contenders to the peers that it is divided by.
    """
    labels = list(max(rows.values(), key=len))
    shares = {label: ratios(rows, label, peers) for label, peers in compared.items() if peers}

    def cell(name, label):
        if label not in rows[name]:
            return ""
        ratio = shares.get(label, {}).get(name)
        return f"{rows[name][label]:.1f}" + (f" ({ratio:.2f})" if ratio else "")

    print_header(*labels)
    for name in rows:
        print_row(name, *(cell(name, label) for label in labels))
    # All the means are over the same rows: those that have every contender.
    full = [name for name, times in rows.items() if len(times) == len(labels)]
    means = {
        label: f"{geometric_mean(of_row[name] for name in full):.2f}"
        for label, of_row in shares.items()
        if of_row
    }
    print_row("geometric mean", *(means.get(label, "") for label in labels))
