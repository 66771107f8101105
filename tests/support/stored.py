"""Comparing a file that was opened and saved again with the one that a release stored."""


def holds_all_of(saved, stored):
    """Whether every stored value is still there. A newer version of the format may add keys."""
    if isinstance(stored, dict):
        return all(key in saved and holds_all_of(saved[key], stored[key]) for key in stored.keys() - {"format_version"})
    if isinstance(stored, list):
        return len(saved) == len(stored) and all(map(holds_all_of, saved, stored))
    return saved == stored
